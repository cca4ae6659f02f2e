#pragma once

// Codes as a stream of bits. With b the format's bits, code i of the row-major order takes bits
// i * b to i * b + b - 1, lowest first, and bit k is bit k % 8 of byte k / 8. So the first of two
// 4-bit codes is the low half of its byte. Signed integers are two's complement, and zeros fill the
// last byte.
//
// `codes` are as QuantizeFunctor writes them. `bytes` has PackedSize elements and lies apart.

#include <cstdint>

#include "fakequant/context.h"
#include "fakequant/export.h"
#include "fakequant/format.h"
#include "fakequant/tensor.h"

namespace fakequant {

inline int64_t PackedSize(int64_t count, const Format& format) {
  return (count * format.bits() + 7) / 8;
}

// A code that is too wide, or past the end of a code book, throws on the CPU. A GPU, where checking
// would wait for the device, keeps its low bits.
template <typename Context>
struct FAKEQUANT_API PackFunctor {
  void operator()(const Context& context, const TensorView<const void>& codes, const Format& format,
                  const TensorView<uint8_t>& bytes) const;
};

template <typename Context>
struct FAKEQUANT_API UnpackFunctor {
  void operator()(const Context& context, const TensorView<const uint8_t>& bytes,
                  const Format& format, const TensorView<void>& codes) const;
};

}  // namespace fakequant

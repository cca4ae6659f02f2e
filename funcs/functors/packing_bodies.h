#pragma once

// The bodies of the functors in fakequant/packing.h, for any backend: see funcs/functors/run.h.

#include <algorithm>
#include <type_traits>

#include "fakequant/packing.h"
#include "funcs/functors/run.h"

namespace fakequant {
namespace FAKEQUANT_BACKEND {

// The codes of one call. They fill whole bytes at any width.
constexpr int64_t kPackedPiece = 128;

template <typename Code>
FQ_INLINE void PackRun(const Code* __restrict codes, int count, int bits, uint8_t* __restrict to) {
  const uint64_t mask = (uint64_t{1} << bits) - 1;
  uint64_t held = 0;
  int filled = 0;
  for (int i = 0; i < count; ++i) {
    held |= (codes[i] & mask) << filled;
    for (filled += bits; filled >= 8; filled -= 8, held >>= 8) *to++ = static_cast<uint8_t>(held);
  }
  if (filled > 0) *to = static_cast<uint8_t>(held);
}

// `sign` is the bit to extend, or 0.
template <typename Code>
FQ_INLINE void UnpackRun(const uint8_t* __restrict from, int count, int bits, Code sign,
                         Code* __restrict codes) {
  const uint64_t mask = (uint64_t{1} << bits) - 1;
  uint64_t held = 0;
  int filled = 0;
  for (int i = 0; i < count; ++i, filled -= bits, held >>= bits) {
    for (; filled < bits; filled += 8) held |= uint64_t{*from++} << filled;
    codes[i] = static_cast<Code>((static_cast<Code>(held & mask) ^ sign) - sign);
  }
}

template <bool kPacks, typename Code>
struct MoveBits {
  std::conditional_t<kPacks, const Code, Code>* codes;
  std::conditional_t<kPacks, uint8_t, const uint8_t>* bytes;
  int64_t count;
  int bits;
  Code sign;

  FQ_INLINE void operator()(int64_t piece) const {
    const int64_t first = piece * kPackedPiece;
    const auto length = static_cast<int>(Min(int64_t{kPackedPiece}, count - first));
    const bool whole = sizeof(Code) == 1 && length == kPackedPiece;
    // The usual widths go a byte at a time, in loops that the compiler turns into vectors.
    if (whole && bits == 4) {
      for (int i = 0; i < kPackedPiece / 2; ++i) Run(first / 2 + i, first + 2 * int64_t{i}, 2, 4);
    } else if (whole && bits == 8) {
      for (int i = 0; i < kPackedPiece; ++i) Run(first + i, first + i, 1, 8);
    } else {
      Run(first / 8 * bits, first, length, bits);
    }
  }

  FQ_INLINE void Run(int64_t byte, int64_t code, int length, int width) const {
    if constexpr (kPacks) {
      PackRun(codes + code, length, width, bytes + byte);
    } else {
      UnpackRun(bytes + byte, length, width, sign, codes + code);
    }
  }
};

// Adding `sign` brings every code of a signed format to 0 or above.
template <typename Code>
void CheckCodes(const Code* codes, int64_t count, Code sign, const Format& format) {
  Code largest = 0;
  for (int64_t i = 0; i < count; ++i)
    largest = std::max(largest, static_cast<Code>(codes[i] + sign));
  const uint64_t limit =
      format.is_code_book() ? format.values().size() : uint64_t{1} << format.bits();
  if (largest >= limit) Fail("codes holds a code that ", format, " lacks");
}

template <bool kPacks, typename Context, typename Codes, typename Byte>
void RunPacking(const Context& context, const TensorView<Codes>& codes, const Format& format,
                const TensorView<Byte>& bytes) {
  const int64_t count = TileChannels(codes.shape, std::nullopt).size;
  CheckShape("bytes", bytes.shape, {PackedSize(count, format)});
  if (Overlap(CheckData("codes", codes), count * format.code_size(), CheckData("bytes", bytes),
              bytes.size())) {
    Fail("bytes overlaps codes; they must lie apart");
  }
  if (count == 0) return;
  const auto run = [&](auto zero) {
    using Code = decltype(zero);
    const bool extends = format.is_integer() && format.is_signed();
    const auto sign = static_cast<Code>(extends ? 1 << (format.bits() - 1) : 0);
    using Move = MoveBits<kPacks, Code>;
    const Move move = {static_cast<decltype(Move::codes)>(codes.data), bytes.data, count,
                       format.bits(), sign};
    if (kPacks && kOnHost<Context>) CheckCodes<Code>(move.codes, count, sign, format);
    ForEachPiece(context, CeilDivide(count, kPackedPiece), count, move);
  };
  if (format.code_size() == 1) return run(uint8_t{});
  format.code_size() == 2 ? run(uint16_t{}) : run(uint32_t{});
}

}  // namespace FAKEQUANT_BACKEND

template <typename Context>
void PackFunctor<Context>::operator()(const Context& context, const TensorView<const void>& codes,
                                      const Format& format,
                                      const TensorView<uint8_t>& bytes) const {
  FAKEQUANT_BACKEND::RunPacking<true>(context, codes, format, bytes);
}

template <typename Context>
void UnpackFunctor<Context>::operator()(const Context& context,
                                        const TensorView<const uint8_t>& bytes,
                                        const Format& format, const TensorView<void>& codes) const {
  FAKEQUANT_BACKEND::RunPacking<false>(context, codes, format, bytes);
}

}  // namespace fakequant

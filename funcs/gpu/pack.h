#pragma once

// A slot's elements as they lie in memory, and their conversion to and from the arithmetic's type.

#include <cstdint>
#include <type_traits>

#include "funcs/gpu/platform.h"

namespace fakequant::FAKEQUANT_BACKEND {

// The alignment makes a copy one instruction. Whole words keep two 16-bit elements in a register.
template <typename Element, int kCount>
struct Pack {
  static constexpr size_t kBytes = sizeof(Element) * kCount;
  using Unit =
      std::conditional_t<kBytes == 1, uint8_t, std::conditional_t<kBytes == 2, uint16_t, uint32_t>>;

  struct Elements {
    Element at[kCount];
  };

  static FQ_DEVICE Pack Of(const Elements& elements) { return BitCast<Pack>(elements); }
  FQ_DEVICE Elements elements() const { return BitCast<Elements>(*this); }

  static FQ_DEVICE Pack Load(const void* tensor, int64_t at) {
    return *reinterpret_cast<const Pack*>(static_cast<const Element*>(tensor) + at);
  }
  FQ_DEVICE void Store(void* tensor, int64_t at) const {
#if defined(__CUDA_ARCH__) && !defined(FAKEQUANT_USE_HIP)
    // nvcc splits some plain stores into words.
    if constexpr (kBytes == kVectorBytes) {
      asm volatile("st.global.v4.b32 [%0], {%1, %2, %3, %4};"
                   :
                   : "l"(__cvta_generic_to_global(static_cast<Element*>(tensor) + at)),
                     "r"(units[0]), "r"(units[1]), "r"(units[2]), "r"(units[3])
                   : "memory");
      return;
    }
#endif
    *reinterpret_cast<Pack*>(static_cast<Element*>(tensor) + at) = *this;
  }

  alignas(kBytes < kVectorBytes ? kBytes : kVectorBytes) Unit units[kBytes / sizeof(Unit)];
};

template <typename T, int kCount>
FQ_DEVICE void Widen(const Pack<T, kCount>& pack, ScaleType<T>* values) {
  if constexpr (sizeof(T) == 2 && kCount > 1) {
    FQ_EACH(i, kCount) {
      const uint32_t bits = pack.units[i / 2] >> (i % 2 * 16);
      values[i] = std::is_same_v<T, bfloat16> ? FromBfloat16<float>(bits)
                                              : Widen(float16{static_cast<uint16_t>(bits)});
    }
  } else {
    const auto elements = pack.elements();
    FQ_EACH(i, kCount) {
      if constexpr (std::is_same_v<T, bfloat16>) {
        values[i] = FromBfloat16<float>(elements.at[i].bits);
      } else if constexpr (std::is_same_v<T, float16>) {
        values[i] = Widen(elements.at[i]);
      } else {
        values[i] = elements.at[i];
      }
    }
  }
}

template <typename T, int kCount>
FQ_DEVICE Pack<T, kCount> Narrow(const ScaleType<T>* values) {
  if constexpr (sizeof(T) > 2) {
    typename Pack<T, kCount>::Elements elements;
    FQ_EACH(i, kCount) elements.at[i] = values[i];
    return Pack<T, kCount>::Of(elements);
  } else if constexpr (kCount == 1) {
    return BitCast<Pack<T, 1>>(static_cast<uint16_t>(NarrowPair(T{}, values[0], 0)));
  } else {
    uint32_t pairs[kCount / 2];
    FQ_EACH(i, kCount / 2) pairs[i] = NarrowPair(T{}, values[i + i], values[i + i + 1]);
    return BitCast<Pack<T, kCount>>(pairs);
  }
}

}  // namespace fakequant::FAKEQUANT_BACKEND

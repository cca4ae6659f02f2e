#pragma once

#include <cstdint>
#include <optional>
#include <type_traits>
#include <utility>
#include <vector>

#include "fakequant/detail/float16.h"
#include "fakequant/export.h"

namespace fakequant {

// Storage for the two 16-bit dtypes. Their arithmetic is done in float: static_cast<float> goes
// there and FromFloat comes back, on the host and on a GPU.
struct FAKEQUANT_API float16 {
  uint16_t bits;
  FQ_INLINE explicit operator float() const { return FAKEQUANT_BACKEND::FromFloat16(bits); }
};
struct FAKEQUANT_API bfloat16 {
  uint16_t bits;
  FQ_INLINE explicit operator float() const { return FAKEQUANT_BACKEND::FromBfloat16<float>(bits); }
};

// The type of the arithmetic, the scales and the observer state for tensors of T.
template <typename T>
using ScaleType = std::conditional_t<std::is_same_v<T, double>, double, float>;

// To nearest, with ties to even. What is too large becomes infinite, and NaN stays NaN.
template <typename T>
FQ_INLINE T FromFloat(ScaleType<T> value) {
  if constexpr (std::is_same_v<T, float16>) {
    return {FAKEQUANT_BACKEND::ToFloat16(value)};
  } else if constexpr (std::is_same_v<T, bfloat16>) {
    return {static_cast<uint16_t>(FAKEQUANT_BACKEND::ToBfloat16(value))};
  } else {
    return static_cast<T>(value);
  }
}

using Shape = std::vector<int64_t>;

inline int64_t ElementCount(const Shape& shape) {
  int64_t count = 1;
  for (const int64_t length : shape) count *= length;
  return count;
}

// A dense row-major tensor in the memory of some context's device. It owns nothing.
template <typename T>
struct TensorView {
  T* data = nullptr;
  Shape shape;

  TensorView() = default;
  TensorView(T* values, Shape lengths) : data(values), shape(std::move(lengths)) {}

  template <typename U, typename = std::enable_if_t<std::is_same_v<const U, T>>>
  TensorView(const TensorView<U>& other)  // NOLINT(google-explicit-constructor): adds const
      : data(other.data), shape(other.shape) {}

  int64_t size() const { return ElementCount(shape); }
};

template <typename T>
using OptionalView = std::optional<TensorView<T>>;

}  // namespace fakequant

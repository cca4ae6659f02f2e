#pragma once

#include <cstdint>
#include <optional>
#include <type_traits>
#include <utility>
#include <vector>

#include "fakequant/export.h"

namespace fakequant {

// Storage for the two 16-bit dtypes. Their arithmetic is done in float.
struct FAKEQUANT_API float16 {
  uint16_t bits;
};
struct FAKEQUANT_API bfloat16 {
  uint16_t bits;
};

// The type of the arithmetic, the scales and the observer state for tensors of T.
template <typename T>
using ScaleType = std::conditional_t<std::is_same_v<T, double>, double, float>;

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

#pragma once

// Paddle's arithmetic for one value, inline, on the host and in CUDA and HIP kernels.

#include <cmath>
#include <optional>
#include <type_traits>

#include "fakequant/detail/level.h"
#include "fakequant/export.h"
#include "fakequant/format.h"
#include "fakequant/tensor.h"

namespace fakequant {

struct LevelOptions {
  // Any integer or float format whose max is at most 65535.
  Format format = Format::Int(8);
  // 0: ties to even, then clamp to the format. 1: clip x to the range, then ties away from zero.
  // Float formats always behave as 0.
  int round_type = 1;
  // Replaces an integer format's limits with [-qmax - 1, qmax]. From 1 to 65535.
  std::optional<int> qmax;
  // Beside qmax, replaces the lower limit. From -65536 to 0.
  std::optional<int> qmin = std::nullopt;
};

namespace internal {

// W is ScaleType<T>, which GCC and Clang would write differently into the symbol.
template <typename T, typename W>
FAKEQUANT_API LevelPlan<W> PlanLevel(W range, const LevelOptions& options);

}  // namespace internal

// The level of one value, with the bits of ClipAndFakeQuantFunctor. T is float16, bfloat16, float
// or double. Hand it to a kernel or a loop by value, so that its constants stay in registers.
template <typename T>
class QuantTensorFunctor {
  using W = ScaleType<T>;

 public:
  // On the host. Refuses what ClipAndFakeQuantFunctor would.
  QuantTensorFunctor(W range, const LevelOptions& options)
      : plan_(internal::PlanLevel<T>(range, options)) {}

  // As Paddle's, on any device and with no checks: ties go to even, and levels are clamped to
  // [-qmax - 1, qmax]. A qmax of 448 means float8_e4m3fn, and 57344 float8_e5m2.
  // It is a template so that `(range, {})` cannot pick it.
  template <
      typename Q, typename R,
      typename = std::enable_if_t<std::is_constructible_v<W, Q> && std::is_constructible_v<W, R>>>
  FQ_INLINE QuantTensorFunctor(Q qmax, R inverse_range)
      : plan_(FAKEQUANT_BACKEND::PlanForQmax(static_cast<W>(qmax), static_cast<W>(inverse_range))) {
  }

  FQ_INLINE T operator()(T x) const {
    return FromFloat<T>(FAKEQUANT_BACKEND::LevelOf(static_cast<W>(x), plan_));
  }

 private:
  internal::LevelPlan<W> plan_;
};

// So that Paddle's `QuantTensorFunctor(qmax, inverse_range)` deduces T here too.
template <typename T>
QuantTensorFunctor(T, T) -> QuantTensorFunctor<T>;

// 1 / range, or 1 / (range + 1e-6) for a range of at most 1e-30. For a 16-bit T it is a float, as
// in the tensor functors.
template <typename T>
FQ_INLINE ScaleType<T> inverse(T range) {
  const auto wide = static_cast<ScaleType<T>>(range);
  return FAKEQUANT_BACKEND::Reciprocal(FAKEQUANT_BACKEND::InvertibleRange(wide));
}

template <typename T>
FQ_INLINE T roundWithTiesToEven(T x) {
  return FromFloat<T>(std::rint(static_cast<ScaleType<T>>(x)));
}

// Orders by magnitude, as for std::max_element or thrust::max_element.
template <typename T>
struct Compare {
  FQ_INLINE bool operator()(T a, T b) const {
    return std::fabs(static_cast<ScaleType<T>>(a)) < std::fabs(static_cast<ScaleType<T>>(b));
  }
};

}  // namespace fakequant

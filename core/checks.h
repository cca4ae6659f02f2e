#pragma once

// Argument checks that schemes and functors share.

#include <cstdint>

#include "core/text.h"
#include "fakequant/format.h"
#include "fakequant/tensor.h"

namespace fakequant::internal {

// Safe for any positive divisor, however large.
constexpr int64_t CeilDivide(int64_t count, int64_t divisor) {
  return count == 0 ? 0 : (count - 1) / divisor + 1;
}

inline size_t ResolveAxis(int axis, const Shape& shape) {
  const int rank = static_cast<int>(shape.size());
  if (rank == 0) Fail("axis ", axis, " does not exist: x has no axes");
  if (axis < -rank || axis >= rank) {
    Fail("axis must be from ", -rank, " to ", rank - 1, " for x of shape ", ShapeText(shape),
         ", got ", axis);
  }
  return axis < 0 ? axis + rank : axis;
}

// Where one value is expected, any shape with one element will do.
inline void CheckShape(const char* name, const Shape& given, const Shape& expected) {
  if (expected.empty() ? ElementCount(given) != 1 : given != expected) {
    Fail(name, " must have ", expected.empty() ? "one element" : "shape " + ShapeText(expected),
         ", got shape ", ShapeText(given));
  }
}

// Only an empty tensor may have no data. Returns the data.
template <typename T>
T* CheckData(const char* name, const TensorView<T>& view) {
  if (view.data == nullptr && view.size() != 0) {
    Fail(name, " has shape ", ShapeText(view.shape), ", but its data is null");
  }
  return view.data;
}

// Null if the view is absent.
template <typename T>
T* CheckData(const char* name, const OptionalView<T>& view) {
  return view ? CheckData(name, *view) : nullptr;
}

inline void CheckHoldsValues(const Format& format) {
  if (format.is_scale_only()) Fail("format ", format.name(), " is only for scale_format");
}

// Above this, max * (1 / range) could overflow.
constexpr int kLargestPaddleLevel = 65535;

inline void CheckFitsPaddle(const Format& format) {
  if (format.is_code_book()) {
    Fail("Paddle's arithmetic needs an integer or float format, got the code book ", format.name());
  }
  if (format.max() > kLargestPaddleLevel) {
    Fail("Paddle's arithmetic needs a format whose max is at most ", kLargestPaddleLevel, ", got ",
         format.name(), " with max ", format.max());
  }
}

}  // namespace fakequant::internal

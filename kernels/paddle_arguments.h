#pragma once

// What the Paddle operators share: named checks, and scratch for one call.

#include <cstdint>
#include <limits>
#include <optional>

#include "core/text.h"
#include "fakequant/paddle_functors.h"
#include "kernels/buffer.h"

namespace fakequant::kernels {

// Makes an observer skip a batch that has no finite value.
inline constexpr AbsMaxOptions kNanIfNone{std::numeric_limits<double>::quiet_NaN()};

template <typename Number>
void CheckBetween(const char* name, Number value, Number low, Number high) {
  if (value >= low && value <= high) return;
  internal::Fail(name, " must be from ", low, " to ", high, ", got ", value);
}

// The length of axis `axis` of x.
inline int64_t ChannelCount(const char* name, int axis, const Shape& shape) {
  const int rank = static_cast<int>(shape.size());
  if (rank == 0) internal::Fail(name, " must be an axis of x, got ", axis, ", but x has none");
  CheckBetween(name, axis, -rank, rank - 1);
  return shape[axis < 0 ? axis + rank : axis];
}

// A tensor of `count` values in a row. One value may have any shape, such as () or (1,).
template <typename T>
TensorView<T> Row(const char* name, const std::optional<Buffer>& buffer, int64_t count) {
  const Shape shape{count};
  if (!buffer) {
    internal::Fail(name, " must be a tensor of shape ", internal::ShapeText(shape), ", got None");
  }
  const TensorView<T> view = View<T>(name, *buffer);
  if (count == 1 ? view.size() != 1 : view.shape != shape) {
    internal::Fail(name, " must have shape ", internal::ShapeText(shape), ", got ",
                   internal::ShapeText(view.shape));
  }
  return {view.data, shape};
}

// A row on the context's device that lives as long as this object.
template <typename S>
struct ScratchRow {
  template <typename Context>
  ScratchRow(const Context& context, int64_t count)
      : memory(context.Allocate(count * sizeof(S))), view(static_cast<S*>(memory.get()), {count}) {}

  Scratch memory;
  TensorView<S> view;
};

// The abs-max of the tensor, or of each index along `axis`.
template <typename Context, typename T>
void FindAbsMax(const Context& context, const TensorView<const T>& x, std::optional<int> axis,
                const TensorView<ScaleType<T>>& abs_max, const AbsMaxOptions& options) {
  if (axis) {
    Call<FindChannelAbsMaxFunctor, T>(context, x, *axis, abs_max, options);
  } else {
    Call<FindAbsMaxFunctor, T>(context, x, abs_max, options);
  }
}

}  // namespace fakequant::kernels

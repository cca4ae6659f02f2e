#pragma once

#include <optional>

#include "fakequant/context.h"
#include "fakequant/export.h"
#include "fakequant/tensor.h"

namespace fakequant {

// The exact percentile, above 0 and at most 100, of x's finite magnitudes: the least one that this
// share of them does not exceed, or 0 if there is none. `out` has one element or, with an axis, one
// for each index along it.
//
// A GPU sorts all of x, in several times its memory, and its library may wait for the device. Keep
// this functor out of a training step and of a captured graph.
template <typename Context, typename T>
struct FAKEQUANT_API AbsPercentileFunctor {
  void operator()(const Context& context, const TensorView<const T>& x, std::optional<int> axis,
                  double percentile, const TensorView<ScaleType<T>>& out) const;
};

}  // namespace fakequant

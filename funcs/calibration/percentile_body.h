#pragma once

// The body of AbsPercentileFunctor. Include it after declaring, in the backend's namespace:
//
//   Select<T>(context, x, tiling, percentile, out)
//       x is (tiling.rows, tiling.groups, tiling.tile_cols). It has channels, but may be empty.

#include "core/checks.h"
#include "core/float_environment.h"
#include "fakequant/percentile.h"
#include "funcs/calibration/rank.h"
#include "funcs/plan/plan.h"
#include "funcs/plan/tiling.h"

namespace fakequant {

template <typename Context, typename T>
void AbsPercentileFunctor<Context, T>::operator()(const Context& context,
                                                  const TensorView<const T>& x,
                                                  std::optional<int> axis, double percentile,
                                                  const TensorView<ScaleType<T>>& out) const {
  using namespace FAKEQUANT_BACKEND;  // NOLINT(google-build-using-namespace)
  const DefaultFloatEnvironment environment;
  CheckPercentile(percentile);
  const Tiling tiling = TileChannels(x.shape, axis);
  CheckShape("out", out.shape, RangeShape(x.shape, axis));
  CheckData("x", x);
  CheckData("out", out);
  if (tiling.groups > 0) Select(context, x.data, tiling, percentile, out.data);
}

}  // namespace fakequant

#define FAKEQUANT_INSTANTIATE_PERCENTILE(Context)          \
  template struct AbsPercentileFunctor<Context, float16>;  \
  template struct AbsPercentileFunctor<Context, bfloat16>; \
  template struct AbsPercentileFunctor<Context, float>;    \
  template struct AbsPercentileFunctor<Context, double>

#include "kernels/calibration.h"

#include "fakequant/percentile.h"

namespace fakequant::kernels {

void Histogram(const Device& device, const Buffer& x, const Calibration& calibration,
               const Buffer& histograms) {
  Dispatch(device, "x", x.dtype, [&](const auto& context, auto type) {
    using T = decltype(type);
    Call<HistogramFunctor, T>(context, View<const T>("x", x), calibration,
                              View<int64_t>("histograms", histograms));
  });
}

void AbsPercentile(const Device& device, const Buffer& x, std::optional<int> axis,
                   double percentile, const Buffer& out) {
  Dispatch(device, "x", x.dtype, [&](const auto& context, auto type) {
    using T = decltype(type);
    Call<AbsPercentileFunctor, T>(context, View<const T>("x", x), axis, percentile,
                                  View<ScaleType<T>>("out", out));
  });
}

}  // namespace fakequant::kernels

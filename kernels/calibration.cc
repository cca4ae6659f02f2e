#include "kernels/calibration.h"

namespace fakequant::kernels {

void Histogram(const Device& device, const Buffer& x, const Calibration& calibration,
               const Buffer& histograms) {
  Dispatch(device, "x", x.dtype, [&](const auto& context, auto type) {
    using T = decltype(type);
    Call<HistogramFunctor, T>(context, View<const T>("x", x), calibration,
                              View<int64_t>("histograms", histograms));
  });
}

}  // namespace fakequant::kernels

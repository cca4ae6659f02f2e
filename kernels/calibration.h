#pragma once

// The functors of fakequant/calibration.h and fakequant/percentile.h, on buffers.

#include "fakequant/calibration.h"
#include "kernels/buffer.h"

namespace fakequant::kernels {

FAKEQUANT_API void Histogram(const Device& device, const Buffer& x, const Calibration& calibration,
                             const Buffer& histograms);

FAKEQUANT_API void AbsPercentile(const Device& device, const Buffer& x, std::optional<int> axis,
                                 double percentile, const Buffer& out);

}  // namespace fakequant::kernels

#pragma once

// The functors of fakequant/calibration.h, on buffers.

#include "fakequant/calibration.h"
#include "kernels/buffer.h"

namespace fakequant::kernels {

FAKEQUANT_API void Histogram(const Device& device, const Buffer& x, const Calibration& calibration,
                             const Buffer& histograms);

}  // namespace fakequant::kernels

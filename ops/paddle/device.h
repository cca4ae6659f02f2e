#pragma once

#include "kernels/buffer.h"

namespace paddle {
class Tensor;
}

namespace fakequant::plugin {

// The context that runs work where this tensor is. A tensor is never moved to suit a backend.
kernels::Device DeviceOf(const paddle::Tensor& tensor);

}  // namespace fakequant::plugin

#pragma once

#include "kernels/buffer.h"

namespace paddle {
class Tensor;
}

namespace fakequant::plugin {

// The context that runs work where this tensor is. A tensor is never moved to suit a backend.
kernels::Device DeviceOf(const paddle::Tensor& tensor);

// The tensor or, if it is in pinned memory as a GPU DataLoader's batches are, a copy on the current
// GPU. Paddle's own operators do the same.
paddle::Tensor Unpinned(const paddle::Tensor& tensor);

}  // namespace fakequant::plugin

#pragma once

// Where an operator runs, and its memory there.

#include <memory>

#include "kernels/buffer.h"
#include "paddle/phi/api/include/tensor.h"

namespace fakequant::plugin {

// A tensor's place or, if it is in pinned memory as a GPU DataLoader's batches are, the thread's
// current GPU. Paddle's own operators do the same.
phi::Place PlaceToRun(const paddle::Tensor& tensor);

// Makes a GPU the thread's current one while the result lives. Paddle's copies and casts run there.
[[nodiscard]] std::shared_ptr<void> MakeCurrent(const phi::Place& place);

kernels::Device DeviceAt(const phi::Place& place);

paddle::Tensor Allocate(const Shape& shape, phi::DataType dtype, const phi::Place& place);

}  // namespace fakequant::plugin

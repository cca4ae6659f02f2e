#pragma once

// Where an operator runs, and its memory there.

#include "fakequant/paddle.h"
#include "kernels/buffer.h"

namespace fakequant::plugin {

using pd::CheckReadable;
using pd::MakeCurrent;

kernels::Device DeviceAt(const phi::Place& place);

// As pd::Empty, but a large tensor on the CPU gets huge pages.
paddle::Tensor Allocate(const Shape& shape, phi::DataType dtype, const phi::Place& place);

}  // namespace fakequant::plugin

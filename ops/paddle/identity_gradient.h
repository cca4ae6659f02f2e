#pragma once

#include "paddle/phi/api/include/tensor.h"

namespace fakequant::plugin {

// Makes autograd pass the gradient of `out` to x. `model` is an output of a registered operator
// with that gradient, and the new node is a copy of its node, so the backward pass is the same.
void RecordIdentityGradient(const paddle::Tensor& model, const paddle::Tensor& x,
                            paddle::Tensor& out);

}  // namespace fakequant::plugin

#pragma once

#include <string>
#include <vector>

#include "ops/paddle/operator.h"
#include "paddle/phi/api/include/tensor.h"

namespace fakequant::plugin {

// OutputDType, in Paddle's terms.
phi::DataType PaddleDType(OutputKind kind, phi::DataType input, const Options& options);

// A tensor on the CPU, float32 or float64, that holds `value` everywhere.
paddle::Tensor Filled(const Shape& shape, phi::DataType dtype, double value);

// Allocates the outputs and runs the body. An absent input is a tensor that is not defined.
std::vector<paddle::Tensor> Execute(const Operator& op, const std::vector<paddle::Tensor>& inputs,
                                    const std::string& options);

}  // namespace fakequant::plugin

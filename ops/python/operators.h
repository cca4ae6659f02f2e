#pragma once

#include <nanobind/nanobind.h>

namespace fakequant::python {

// Adds cast, fake_quantize, clipped_gradient, quantize and dequantize to the module.
void BindOperators(nanobind::module_& module);

void BindCalibration(nanobind::module_& module);
// Adds measure_error and count_on_grid.
void BindMeasures(nanobind::module_& module);

}  // namespace fakequant::python

#pragma once

#include <nanobind/nanobind.h>

namespace fakequant::python {

void BindOperators(nanobind::module_& module);
void BindCalibration(nanobind::module_& module);
void BindIntegerLayers(nanobind::module_& module);
void BindOptimize(nanobind::module_& module);
void BindMeasures(nanobind::module_& module);

}  // namespace fakequant::python

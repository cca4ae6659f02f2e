// The error measures and histograms behind `analyze`.

#include <nanobind/stl/vector.h>

#include "kernels/measure.h"
#include "ops/python/arrays.h"
#include "ops/python/operators.h"

namespace fakequant::python {
namespace {

auto MeasureError(const Input& x, const Scheme& scheme, const Output& scratch) {
  const Place at(x);
  const Buffer values = at.View("x", x), spare = at.View("scratch", scratch);
  const nb::gil_scoped_release release;
  const kernels::ErrorSums sums = kernels::MeasureError(values, scheme, spare);
  return std::make_tuple(sums.log_signal, sums.log_noise, sums.finite, sums.clipped, sums.flushed);
}

auto CountOnGrid(const Input& x, const Scheme& scheme, const ScaleArrays<Input>& scales, double low,
                 double high, int count, bool logarithmic) {
  const Place at(x);
  const Buffer values = at.View("x", x);
  const kernels::ScaleBuffers used = at.Scales(scales);
  const nb::gil_scoped_release release;
  return kernels::CountOnGrid(values, scheme, used, {low, high, count, logarithmic});
}

}  // namespace

void BindMeasures(nb::module_& module) {
  module.def("measure_error", MeasureError);
  module.def("count_on_grid", CountOnGrid);
}

}  // namespace fakequant::python

// What fakequant.Calibrator and fakequant.abs_percentile are made of.

#include "kernels/calibration.h"

#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "ops/python/arrays.h"
#include "ops/python/operators.h"

namespace fakequant::python {
namespace {

// In CalibrationMethod's order.
const std::vector<std::string> kMethods = {"abs_max", "percentile", "mse", "kl"};

Calibration MakeCalibration(const Scheme& scheme, std::string_view method,
                            std::optional<double> percentile) {
  const int index = internal::IndexOfName("method", method, kMethods);
  Calibration calibration = {scheme, static_cast<CalibrationMethod>(index)};
  if (percentile && calibration.method != CalibrationMethod::kPercentile) {
    internal::Fail("percentile is for method 'percentile', got method '", kMethods[index], "'");
  }
  calibration.percentile = percentile.value_or(calibration.percentile);
  calibration.Check();
  return calibration;
}

void Histogram(const Input& x, const Calibration& calibration, const Output& histograms,
               const Queue& queue) {
  const Place at(x);
  RunWithoutGil(kernels::Histogram, at.Device(queue), at.View("x", x), calibration,
                at.View("histograms", histograms));
}

void AbsPercentile(const Input& x, std::optional<int> axis, double percentile, const Output& out,
                   const Queue& queue) {
  const Place at(x);
  RunWithoutGil(kernels::AbsPercentile, at.Device(queue), at.View("x", x), axis, percentile,
                at.View("out", out));
}

void Merge(const Calibration& calibration, const HostArray<const int64_t>& from,
           const HostArray<int64_t>& into) {
  RunWithoutGil(MergeHistograms, calibration, ViewOf(from), ViewOf(into));
}

bool Search(const Calibration& calibration, const HostArray<const int64_t>& histograms,
            const HostArray<double>& low, const HostArray<double>& high) {
  const nb::gil_scoped_release release;
  return SearchHistograms(calibration, ViewOf(histograms), ViewOf(low), ViewOf(high));
}

}  // namespace

void BindCalibration(nb::module_& module) {
  const auto exact = nb::arg().noconvert();
  nb::class_<Calibration>(module, "Calibration")
      .def_static("make", &MakeCalibration, nb::arg(), nb::arg(), nb::arg().none())
      .def_prop_ro("method",
                   [](const Calibration& self) { return kMethods[static_cast<int>(self.method)]; })
      .def_ro("percentile", &Calibration::percentile)
      .def("histogram_shape", &Calibration::HistogramShape)
      .def("merge", &Merge, exact, exact)
      .def("search", &Search, exact, exact, exact);
  Define(module, "histogram", Histogram);
  module.def("abs_percentile", &AbsPercentile, exact, nb::arg().none(), exact, exact,
             nb::arg().none());
}

}  // namespace fakequant::python

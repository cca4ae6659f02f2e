// fakequant._core: formats, schemes, observers and settings. Public classes wrap these.

#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "core/float_environment.h"
#include "core/names.h"
#include "fakequant/fakequant.h"
#include "kernels/general.h"
#include "kernels/observers.h"
#include "ops/python/operators.h"

namespace fakequant::python {
namespace {

namespace nb = nanobind;
using internal::NameOf;

template <typename Enum>
std::optional<std::string> OptionalName(std::optional<Enum> value) {
  if (!value) return std::nullopt;
  return NameOf(*value);
}

// nanobind would refuse a lone surrogate as the wrong type, with no word of the cause.
std::string Utf8(const nb::str& text) {
  const auto bytes = nb::cast<nb::bytes>(text.attr("encode")("utf-8", "surrogatepass"));
  return {bytes.c_str(), bytes.size()};
}

nb::dict FloatInfoFields(const Format& format) {
  const FloatInfo info = Finfo(format);
  nb::dict fields;
  fields["nexp"] = info.nexp;
  fields["iexp"] = info.iexp;
  fields["nmant"] = info.nmant;
  fields["machep"] = info.machep;
  fields["negep"] = info.negep;
  fields["maxexp"] = info.maxexp;
  fields["minexp"] = info.minexp;
  fields["precision"] = info.precision;
  fields["eps"] = info.eps;
  fields["epsneg"] = info.epsneg;
  fields["resolution"] = info.resolution;
  fields["tiny"] = info.tiny;
  fields["smallest_normal"] = info.smallest_normal;
  fields["smallest_subnormal"] = info.smallest_subnormal;
  return fields;
}

void BindFormat(nb::module_& module) {
  nb::class_<Format>(module, "Format")
      .def_static("names", &Format::Names)
      .def_static("parse", [](const nb::str& text) { return Format::Parse(Utf8(text)); })
      .def_static("integer", &Format::Int)
      .def_static("floating",
                  [](int exponent_bits, int mantissa_bits, std::optional<int> bias,
                     const nb::str& specials) {
                    return Format::Float(exponent_bits, mantissa_bits, bias,
                                         ParseSpecials(Utf8(specials)));
                  })
      .def_static("code_book",
                  [](const std::vector<double>& values) {
                    const internal::DefaultFloatEnvironment environment;
                    return Format::CodeBook({values.begin(), values.end()});
                  })
      .def_prop_ro("name", &Format::name)
      .def_prop_ro("is_float", &Format::is_float)
      .def_prop_ro("is_code_book", &Format::is_code_book)
      .def_prop_ro("values", &Format::values)
      .def("packed_size", [](const Format& self, int64_t count) { return PackedSize(count, self); })
      .def_prop_ro("is_integer", &Format::is_integer)
      .def_prop_ro("is_signed", &Format::is_signed)
      .def_prop_ro("is_narrow", &Format::is_narrow)
      .def_prop_ro("bits", &Format::bits)
      .def_prop_ro("exponent_bits", &Format::exponent_bits)
      .def_prop_ro("mantissa_bits", &Format::mantissa_bits)
      .def_prop_ro("bias", &Format::bias)
      .def_prop_ro("specials", [](const Format& self) { return NameOf(self.specials()); })
      .def_prop_ro("max", &Format::max)
      .def_prop_ro("min", &Format::min)
      .def_prop_ro("code_dtype",
                   [](const Format& self) { return kernels::Name(kernels::CodeDType(self)); })
      .def("float_info", &FloatInfoFields);
  module.def("rounding_name",
             [](const nb::str& text) { return NameOf(ParseRounding(Utf8(text))); });
  module.def("solve_uniform", [](double low, double high, const Format& format) {
    const UniformGrid grid = SolveUniform(low, high, format);
    return std::make_pair(grid.scale, grid.zero_point);
  });
}

nb::object AxisOf(const Scheme& scheme) {
  if (scheme.axis_role == AxisRole::kIndex) return nb::cast(scheme.axis);
  return nb::cast(NameOf(scheme.axis_role));
}

void BindScheme(nb::module_& module) {
  nb::class_<Scheme>(module, "Scheme")
      .def_static("parse", [](const nb::str& text) { return Scheme::Parse(Utf8(text)); })
      .def_static("names", &Scheme::Names)
      .def_prop_ro("text", &Scheme::ToString)
      .def_prop_ro("has_tensor_scale", &Scheme::has_tensor_scale)
      .def_prop_ro("has_negative_scales", &Scheme::has_negative_scales)
      .def_prop_ro("has_zero_scales", &Scheme::has_zero_scales)
      .def_prop_ro("range_level", &Scheme::RangeLevel)
      .def_ro("format", &Scheme::format)
      .def_prop_ro("axis", &AxisOf)
      .def_ro("block", &Scheme::block)
      .def_ro("symmetric", &Scheme::symmetric)
      .def_prop_ro("rounding", [](const Scheme& self) { return NameOf(self.rounding); })
      .def_prop_ro("scale_format", [](const Scheme& self) { return NameOf(self.scale_format); })
      .def_prop_ro("scale_rule",
                   [](const Scheme& self) { return OptionalName(self.EffectiveRule()); })
      .def_prop_ro("arithmetic", [](const Scheme& self) { return OptionalName(self.arithmetic); })
      .def("scale_shape", &Scheme::ScaleShape);
}

void BindObservers(nb::module_& module) {
  nb::dict observers;
  for (const internal::ObserverInfo& each : internal::kObservers) {
    observers[each.name] = each.has_window;
  }
  module.attr("OBSERVERS") = observers;
  module.attr("DEFAULT_MOVING_RATE") = internal::kDefaultMovingRate;
  module.def("starting_count",
             [](const std::string& text) { return kernels::ParseObserver(text).StartingCount(); });
  module.attr("NOTHING_PENDING") = internal::kNothingPending;
}

template <typename Platform>
std::pair<bool, int> Status() {
  const GPUStatus status = QueryGPU<Platform>();
  return {status.built, status.device_count};
}

void BindSettings(nb::module_& module) {
  module.def("in_default_float_environment", [](nb::handle function, const nb::args& arguments) {
    const internal::DefaultFloatEnvironment environment;
    return function(*arguments);
  });
  module.def("set_num_threads", &SetNumThreads);
  module.def("get_num_threads", &GetNumThreads);
  module.def("isa", [] { return CPUContext().isa(); });
  module.def("supported_isas", &CPUContext::SupportedIsas);
  module.def("cuda_status", &Status<CUDA>);
  module.def("hip_status", &Status<HIP>);
}

void TranslateInvalidType(const std::exception_ptr& error, void* /*payload*/) {
  try {
    std::rethrow_exception(error);
  } catch (const InvalidType& invalid) {
    PyErr_SetString(PyExc_TypeError, invalid.what());
  }
}

}  // namespace
}  // namespace fakequant::python

NB_MODULE(_core, module) {            // NOLINT(performance-unnecessary-value-param)
  using namespace fakequant::python;  // NOLINT(google-build-using-namespace)
  // Parsed formats and schemes stay in caches until the interpreter exits.
  nanobind::set_leak_warnings(false);
  nanobind::register_exception_translator(TranslateInvalidType);
  BindFormat(module);
  BindScheme(module);
  BindObservers(module);
  BindSettings(module);
  BindOperators(module);
  BindCalibration(module);
  BindIntegerLayers(module);
  BindOptimize(module);
  BindMeasures(module);
}

// What evaluates and exports a model that has a target.

#include "fakequant/integer_layers.h"

#include "ops/python/arrays.h"
#include "ops/python/operators.h"

namespace fakequant::python {
namespace {

using GridFields = std::tuple<float, int, int, int>;

CodeGrid GridOf(const GridFields& fields) {
  const auto [scale, zero_point, low, high] = fields;
  return {scale, zero_point, low, high};
}

void FoldLayer(const HostArray<const double>& factor, const HostArray<const double>& bias,
               float input_scale, const HostArray<int8_t>& codes, const HostArray<float>& scales,
               const HostArray<int32_t>& bias_codes) {
  RunWithoutGil(FoldIntoLayer, ViewOf(factor), ViewOf(bias), input_scale,
                IntegerLayer{ViewOf(codes), ViewOf(scales), ViewOf(bias_codes)});
}

void Requantize(const HostArray<const int32_t>& sums, int axis,
                const HostArray<const int32_t>& bias, const HostArray<const float>& scales,
                float input_scale, const std::optional<GridFields>& grid,
                const HostArray<float>& out) {
  const nb::gil_scoped_release release;
  RequantizeFunctor<CPUContext>()(CPUContext(), ViewOf(sums), axis, ViewOf(bias), ViewOf(scales),
                                  input_scale, grid ? std::optional(GridOf(*grid)) : std::nullopt,
                                  ViewOf(out));
}

}  // namespace

void BindIntegerLayers(nb::module_& module) {
  const auto exact = nb::arg().noconvert();
  module.def("fold_into_layer", &FoldLayer, exact, exact, nb::arg(), exact, exact, exact);
  module.def("requantize", &Requantize, exact, nb::arg(), exact, exact, nb::arg(), nb::arg().none(),
             exact);
  module.def("add_is_exact", [](const GridFields& a, const GridFields& b, const GridFields& sum) {
    return AddIsExact(GridOf(a), GridOf(b), GridOf(sum));
  });
  module.def("mean_is_exact", [](const GridFields& x, int64_t count, const GridFields& mean) {
    return MeanIsExact(GridOf(x), count, GridOf(mean));
  });
}

}  // namespace fakequant::python

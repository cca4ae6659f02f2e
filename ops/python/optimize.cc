// What `optimize` runs on weights, and the rotation.

#include "fakequant/optimize.h"

#include "ops/python/arrays.h"
#include "ops/python/operators.h"

namespace fakequant::python {
namespace {

using Floats = HostArray<const float>;

template <typename T>
Scales<T> ScalesOf(const ScaleArrays<HostArray<T>>& arrays) {
  const auto view = [](const auto& array) {
    return array ? OptionalView<T>(ViewOf(*array)) : std::nullopt;
  };
  return std::apply([&](const auto&... each) { return Scales<T>{view(each)...}; }, arrays);
}

void SearchScales(const Floats& weight, const Floats& importance, const Scheme& scheme,
                  const ScaleArrays<HostArray<float>>& scales) {
  RunWithoutGil(ScaleSearchFunctor(), CPUContext(), ViewOf(weight), ViewOf(importance), scheme,
                ScalesOf(scales));
}

void Gptq(const Floats& weight, const HostArray<const int64_t>& order, const Floats& gains,
          const Scheme& scheme, const ScaleArrays<Floats>& scales, const HostArray<float>& out) {
  RunWithoutGil(GptqFunctor(), CPUContext(), ViewOf(weight), Feedback{ViewOf(order), ViewOf(gains)},
                scheme, ScalesOf(scales), ViewOf(out));
}

void Hadamard(const Floats& x, int axis, int64_t block, const HostArray<float>& out) {
  RunWithoutGil(HadamardFunctor(), CPUContext(), ViewOf(x), axis, block, ViewOf(out));
}

void RoundRotated(const Floats& x, int64_t block, const Scheme& scheme,
                  const HostArray<float>& out) {
  RunWithoutGil(RotatedFakeQuantizeFunctor(), CPUContext(), ViewOf(x), block, scheme, ViewOf(out));
}

}  // namespace

void BindOptimize(nb::module_& module) {
  const auto exact = nb::arg().noconvert();
  module.def("search_scales", &SearchScales, exact, exact, exact, exact);
  module.def("gptq", &Gptq, exact, exact, exact, exact, exact, exact);
  module.def("hadamard", &Hadamard, exact, exact, exact, exact);
  module.def("round_rotated", &RoundRotated, exact, exact, exact, exact);
}

}  // namespace fakequant::python

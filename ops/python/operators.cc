// The general operators on any framework's dense arrays, with no copy.

#include "ops/python/operators.h"

#include <nanobind/stl/vector.h>

#include <algorithm>
#include <numeric>

#include "core/fingerprint.h"
#include "core/huge_pages.h"
#include "kernels/permute.h"
#include "ops/python/arrays.h"
#include "ops/python/given_scales.h"

namespace fakequant::python {
namespace {

void Cast(const Input& x, const Format& format, std::string_view rounding, bool saturate,
          const Random& random, const Output& out, const Queue& queue) {
  const Place at(x);
  RunWithoutGil(kernels::Cast, at.Device(queue), at.View("x", x), format,
                CastOptions{ParseRounding(rounding), saturate, at.Draws(random)},
                at.View("out", out));
}

void FakeQuantize(const Input& x, const Scheme& scheme, const nb::tuple& given,
                  const Random& random, bool keep_non_finite, const Output& out,
                  const std::optional<Output>& mask, const Queue& queue) {
  const Place at(x);
  RunWithoutGil(kernels::FakeQuantize, at.Device(queue), at.View("x", x), scheme,
                GivenScales(x, scheme, given).buffers(), at.Draws(random), keep_non_finite,
                at.View("out", out), at.View("mask", mask));
}

void MaskedGradient(const Input& out_grad, const Input& mask, const Output& x_grad,
                    const Queue& queue) {
  const Place at(out_grad);
  RunWithoutGil(kernels::MaskedGradient, at.Device(queue), at.View("out_grad", out_grad),
                at.View("mask", mask), at.View("x_grad", x_grad));
}

void ClippedGradient(const Input& x, const Input& out_grad, const Scheme& scheme,
                     const nb::tuple& given, const Random& random, const Output& x_grad,
                     const Queue& queue) {
  const Place at(x);
  RunWithoutGil(kernels::ClippedGradient, at.Device(queue), at.View("x", x),
                at.View("out_grad", out_grad), scheme, GivenScales(x, scheme, given).buffers(),
                at.Draws(random), at.View("x_grad", x_grad));
}

void LearnedGradient(const Input& x, const Input& out_grad, const Scheme& scheme,
                     const ScaleArrays<Input>& given, const Random& random, bool clipped,
                     const Output& x_grad, const ScaleArrays<Output>& scale_grads,
                     const Queue& queue) {
  const Place at(x);
  RunWithoutGil(kernels::LearnedGradient, at.Device(queue), at.View("x", x),
                at.View("out_grad", out_grad), scheme, at.Scales(given), at.Draws(random),
                clipped ? Estimator::kClipped : Estimator::kIdentity, at.View("x_grad", x_grad),
                at.Scales(scale_grads));
}

void Quantize(const Input& x, const Scheme& scheme, const ScaleArrays<Input>& given,
              const Random& random, const Output& codes, const ScaleArrays<Output>& used,
              const Queue& queue) {
  const Place at(x);
  RunWithoutGil(kernels::Quantize, at.Device(queue), at.View("x", x), scheme, at.Scales(given),
                at.Draws(random), at.View("codes", codes), at.Scales(used));
}

void Dequantize(const Input& codes, const Scheme& scheme, const ScaleArrays<Input>& scales,
                const Output& out, const Queue& queue) {
  const Place at(codes);
  RunWithoutGil(kernels::Dequantize, at.Device(queue), at.View("codes", codes), scheme,
                at.Scales(scales), at.View("out", out));
}

void Pack(const Input& codes, const Format& format, const Output& bytes, const Queue& queue) {
  const Place at(codes);
  RunWithoutGil(kernels::Pack, at.Device(queue), at.View("codes", codes), format,
                at.View("bytes", bytes));
}

void Unpack(const Input& bytes, const Format& format, const Output& codes, const Queue& queue) {
  const Place at(bytes);
  RunWithoutGil(kernels::Unpack, at.Device(queue), at.View("bytes", bytes), format,
                at.View("codes", codes));
}

void Observe(const Input& x, const Scheme& scheme, std::string_view observer, std::string_view mode,
             const StateArrays& state, const Output& first, const Output& zero_point,
             const std::optional<Output>& sample, const Queue& queue) {
  const Place at(x);
  RunWithoutGil(kernels::Observe, at.Device(queue), at.View("x", x), scheme,
                kernels::ParseObserver(observer), kernels::ParseObserverMode(mode), at.State(state),
                at.View("scales", first), at.View("zero_point", zero_point),
                at.View("sample", sample));
}

void Recall(const Input& x, const Scheme& scheme, std::string_view observer,
            const StateArrays& state, const Output& out, const std::optional<Output>& mask,
            const Queue& queue) {
  const Place at(x);
  RunWithoutGil(kernels::Recall, at.Device(queue), at.View("x", x), scheme,
                kernels::ParseObserver(observer), at.State(state), at.View("out", out),
                at.View("mask", mask));
}

void Fold(const Input& extremes, std::string_view observer, const StateArrays& state,
          const Queue& queue) {
  const Place at(extremes);
  RunWithoutGil(kernels::Fold, at.Device(queue), at.View("extremes", extremes),
                kernels::ParseObserver(observer), at.State(state));
}

void Permute(const Input& source, const std::vector<int>& order, const Output& target) {
  const Place at(source);
  const Buffer from = at.View("source", source);
  const Buffer to = at.View("target", target);
  std::vector<int> axes(source.ndim());
  std::iota(axes.begin(), axes.end(), 0);
  const bool fits = at.on_host() && source.itemsize() <= 8 && source.dtype() == target.dtype() &&
                    source.size() == target.size() &&
                    std::is_permutation(axes.begin(), axes.end(), order.begin(), order.end());
  if (!fits) internal::Fail("permute takes two like tensors on the host, and each axis once");
  RunWithoutGil(kernels::Permute, from.data, from.shape, order, static_cast<int>(source.itemsize()),
                to.data);
}

}  // namespace

void BindOperators(nb::module_& module) {
  Define(module, "cast", Cast);
  Define(module, "fake_quantize", FakeQuantize);
  Define(module, "clipped_gradient", ClippedGradient);
  Define(module, "masked_gradient", MaskedGradient);
  Define(module, "learned_gradient", LearnedGradient);
  Define(module, "quantize", Quantize);
  Define(module, "dequantize", Dequantize);
  Define(module, "pack", Pack);
  Define(module, "unpack", Unpack);
  Define(module, "observe", Observe);
  Define(module, "recall", Recall);
  Define(module, "fold", Fold);
  module.def("permute", Permute, nb::arg().noconvert(), nb::arg(), nb::arg().noconvert());
  module.def("advise_huge_pages",
             [](const Output& fresh) { internal::AdviseHugePages(fresh.data(), fresh.nbytes()); });
  module.def("fingerprint", [](const Input& x) {
    if (x.device_type() != nb::device::cpu::value) internal::Fail("x must be on the host");
    return internal::Fingerprint(x.data(), x.nbytes());
  });
  module.def("scales_fit", GivenScales::Fit);
}

}  // namespace fakequant::python

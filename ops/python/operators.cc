// The general operators on anything that DLPack or the buffer protocol can lend, with no copy.

#include "ops/python/operators.h"

#include <nanobind/stl/vector.h>

#include <algorithm>
#include <numeric>

#include "core/fingerprint.h"
#include "core/huge_pages.h"
#include "kernels/permute.h"
#include "ops/python/arrays.h"
#include "ops/python/host_scales.h"

namespace fakequant::python {
namespace {

// Scales that were lent or, for x on the host, are still numbers.
class GivenScales {
 public:
  GivenScales(const Input& x, const Scheme& scheme, const nb::tuple& values) {
    const Place at(x);
    if (at.on_host() && host_.Read(values, ReadNumPy, scheme, at.Values("x", x))) {
      buffers_ = host_.buffers();
    } else {
      lent_ = nb::cast<ScaleArrays<Input>>(values, /*convert=*/false);
      buffers_ = at.Scales(lent_);
    }
  }

  const kernels::ScaleBuffers& buffers() const { return buffers_; }

 private:
  HostScales host_;
  ScaleArrays<Input> lent_;
  kernels::ScaleBuffers buffers_;
};

void Cast(const Input& x, const Format& format, std::string_view rounding, bool saturate,
          const Random& random, const Output& out, const Queue& queue) {
  const Place at(x);
  RunWithoutGil(kernels::Cast, at.Device(queue), at.Values("x", x), format,
                CastOptions{ParseRounding(rounding), saturate, at.Draws(random)},
                at.Values("out", out));
}

void FakeQuantize(const Input& x, const Scheme& scheme, const nb::tuple& given,
                  const Random& random, bool keep_non_finite, const Output& out,
                  const Queue& queue) {
  const Place at(x);
  RunWithoutGil(kernels::FakeQuantize, at.Device(queue), at.Values("x", x), scheme,
                GivenScales(x, scheme, given).buffers(), at.Draws(random), keep_non_finite,
                at.Values("out", out));
}

void ClippedGradient(const Input& x, const Input& out_grad, const Scheme& scheme,
                     const nb::tuple& given, const Random& random, const Output& x_grad,
                     const Queue& queue) {
  const Place at(x);
  RunWithoutGil(kernels::ClippedGradient, at.Device(queue), at.Values("x", x),
                at.Values("out_grad", out_grad), scheme, GivenScales(x, scheme, given).buffers(),
                at.Draws(random), at.Values("x_grad", x_grad));
}

void LearnedGradient(const Input& x, const Input& out_grad, const Scheme& scheme,
                     const ScaleArrays<Input>& given, const Random& random, bool clipped,
                     const Output& x_grad, const ScaleArrays<Output>& scale_grads,
                     const Queue& queue) {
  const Place at(x);
  RunWithoutGil(kernels::LearnedGradient, at.Device(queue), at.Values("x", x),
                at.Values("out_grad", out_grad), scheme, at.Scales(given), at.Draws(random),
                clipped ? Estimator::kClipped : Estimator::kIdentity, at.Values("x_grad", x_grad),
                at.Scales(scale_grads));
}

void Quantize(const Input& x, const Scheme& scheme, const ScaleArrays<Input>& given,
              const Random& random, const Output& codes, const ScaleArrays<Output>& used,
              const Queue& queue) {
  const Place at(x);
  RunWithoutGil(kernels::Quantize, at.Device(queue), at.Values("x", x), scheme, at.Scales(given),
                at.Draws(random), at.Plain("codes", codes), at.Scales(used));
}

void Dequantize(const Input& codes, const Scheme& scheme, const ScaleArrays<Input>& scales,
                const Output& out, const Queue& queue) {
  const Place at(codes);
  RunWithoutGil(kernels::Dequantize, at.Device(queue), at.Plain("codes", codes), scheme,
                at.Scales(scales), at.Values("out", out));
}

void Observe(const Input& x, const Scheme& scheme, std::string_view observer, std::string_view mode,
             const StateArrays& state, const Output& first, const Output& zero_point,
             const Queue& queue) {
  const Place at(x);
  RunWithoutGil(kernels::Observe, at.Device(queue), at.Values("x", x), scheme,
                kernels::ParseObserver(observer), kernels::ParseObserverMode(mode), at.State(state),
                at.Plain("scales", first), at.Plain("zero_point", zero_point));
}

void Fold(const Input& extremes, std::string_view observer, const StateArrays& state,
          const Queue& queue) {
  const Place at(extremes);
  RunWithoutGil(kernels::Fold, at.Device(queue), at.Plain("extremes", extremes),
                kernels::ParseObserver(observer), at.State(state));
}

// From the fields of a Random. Nothing if the seed is a tensor.
std::optional<Randomness> HostDraws(const nb::tuple& random) {
  if (random.size() != std::tuple_size_v<Random> || !random[1].is_none()) return std::nullopt;
  return Randomness{nb::cast<uint64_t>(random[0]), nullptr, nb::cast<uint64_t>(random[2]),
                    nb::cast<int>(random[3])};
}

// The two below take a call's arrays as they are. They return false, having done nothing, if one
// needs a copy, a conversion or an error message from Python.

template <ArrayReader kRead>
bool TryCast(nb::handle x, const Format& format, std::string_view rounding, bool saturate,
             const nb::tuple& random, nb::handle out) {
  const auto source = kRead(x);
  const auto target = kRead(out);
  const auto draws = HostDraws(random);
  if (!source || !target || !target->is_writable || !draws) return false;
  RunWithoutGil(kernels::Cast, CPUContext(), source->buffer, format,
                CastOptions{ParseRounding(rounding), saturate, *draws}, target->buffer);
  return true;
}

template <ArrayReader kRead>
bool TryFakeQuantize(nb::handle x, const Scheme& scheme, const nb::tuple& given,
                     const nb::tuple& random, nb::handle out) {
  const auto source = kRead(x);
  const auto target = kRead(out);
  const auto draws = HostDraws(random);
  if (!source || !target || !target->is_writable || !draws) return false;
  HostScales scales;
  if (!scales.Read(given, kRead, scheme, source->buffer)) return false;
  RunWithoutGil(kernels::FakeQuantize, CPUContext(), source->buffer, scheme, scales.buffers(),
                *draws, /*keep_non_finite=*/false, target->buffer);
  return true;
}

void Permute(const Input& source, const std::vector<int>& order, const Output& target) {
  const Place at(source);
  const Buffer from = at.Plain("source", source);
  const Buffer to = at.Plain("target", target);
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
  Define(module, "learned_gradient", LearnedGradient);
  Define(module, "quantize", Quantize);
  Define(module, "dequantize", Dequantize);
  Define(module, "observe", Observe);
  Define(module, "fold", Fold);
  module.def("permute", Permute, nb::arg().noconvert(), nb::arg(), nb::arg().noconvert());
  module.def("advise_huge_pages",
             [](const Output& fresh) { internal::AdviseHugePages(fresh.data(), fresh.nbytes()); });
  module.def("fingerprint", [](const Input& x) {
    if (x.device_type() != nb::device::cpu::value) internal::Fail("x must be on the host");
    return internal::Fingerprint(x.data(), x.nbytes());
  });
  module.def("try_cast_array", TryCast<ReadNumPy>);
  module.def("try_cast_tensor", TryCast<ReadTensor>);
  module.def("try_fake_quantize_array", TryFakeQuantize<ReadNumPy>);
  module.def("try_fake_quantize_tensor", TryFakeQuantize<ReadTensor>);
}

}  // namespace fakequant::python

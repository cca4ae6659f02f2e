// The general operators on anything that DLPack or the buffer protocol can lend, with no copy.

#include "ops/python/operators.h"

#include "ops/python/arrays.h"

namespace fakequant::python {
namespace {

void Cast(const Input& x, const Format& format, std::string_view rounding, bool saturate,
          const Random& random, const Output& out, const Queue& queue) {
  const Place at(x);
  RunWithoutGil(kernels::Cast, at.Device(queue), at.Values("x", x), format,
                CastOptions{ParseRounding(rounding), saturate, at.Draws(random)},
                at.Values("out", out));
}

void FakeQuantize(const Input& x, const Scheme& scheme, const ScaleArrays<Input>& given,
                  const Random& random, bool keep_non_finite, const Output& out,
                  const Queue& queue) {
  const Place at(x);
  RunWithoutGil(kernels::FakeQuantize, at.Device(queue), at.Values("x", x), scheme,
                at.Scales(given), at.Draws(random), keep_non_finite, at.Values("out", out));
}

void ClippedGradient(const Input& x, const Input& out_grad, const Scheme& scheme,
                     const ScaleArrays<Input>& given, const Random& random, const Output& x_grad,
                     const Queue& queue) {
  const Place at(x);
  RunWithoutGil(kernels::ClippedGradient, at.Device(queue), at.Values("x", x),
                at.Values("out_grad", out_grad), scheme, at.Scales(given), at.Draws(random),
                at.Values("x_grad", x_grad));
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
}

}  // namespace fakequant::python

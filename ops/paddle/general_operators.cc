// The operators behind fakequant's own functions and layers.

#include "kernels/general.h"
#include "kernels/observers.h"
#include "kernels/paddle_arguments.h"
#include "ops/paddle/operator.h"

namespace fakequant::plugin {
namespace {

// Four inputs in a row: scale, range, zero_point and tensor_scale.
kernels::ScaleBuffers Scales(const Invocation& call, size_t first) {
  return {call.optional_input(first), call.optional_input(first + 1),
          call.optional_input(first + 2), call.optional_input(first + 3)};
}

// A copy of x that is empty in a saved graph. A length, unlike a value, is known without waiting
// for a GPU.
void UnlessSaved(Invocation& call) {
  if (!call.options().is_test) call.Copy(0, 0);
}

bool IsWithheld(const std::optional<kernels::Buffer>& input) {
  return input && ElementCount(input->shape) == 0;
}

Randomness Random(const Invocation& call, size_t seed_input) {
  Randomness random = call.options().random;
  if (const auto seed = call.optional_input(seed_input); seed && !IsWithheld(seed)) {
    random.device_seed =
        reinterpret_cast<const uint64_t*>(kernels::Row<const int64_t>("seed", seed, 1).data);
  }
  return random;
}

// Without its seed, a layer rounds as it does in evaluation.
Scheme SchemeOf(const Invocation& call, size_t seed_input) {
  Scheme scheme = call.options().scheme;
  if (IsWithheld(call.optional_input(seed_input))) scheme.rounding = Rounding::kNearestEven;
  return scheme;
}

// With `into`, the result goes to the second input, and the others come one later.
template <bool into>
void Cast(Invocation& call) {
  const Options& options = call.options();
  if (!options.format) internal::Fail("format is required");
  kernels::Cast(call.device(), call.input(0), *options.format,
                {options.rounding, options.saturate, Random(call, into ? 2 : 1)},
                into ? call.input(1) : call.output(0));
}

template <bool into>
void FakeQuantize(Invocation& call) {
  const size_t scales = into ? 2 : 1;
  kernels::FakeQuantize(call.device(), call.input(0), SchemeOf(call, scales + 4),
                        Scales(call, scales), Random(call, scales + 4), /*keep_non_finite=*/false,
                        into ? call.input(1) : call.output(0), std::nullopt);
}

void FakeQuantizeMasked(Invocation& call) {
  kernels::FakeQuantize(call.device(), call.input(0), call.options().scheme, Scales(call, 1),
                        Random(call, 5), /*keep_non_finite=*/false, call.output(0), call.output(1));
}

void MaskedGradient(Invocation& call) {
  kernels::MaskedGradient(call.device(), call.input(0), call.input(1), call.output(0));
}

void ClippedGradient(Invocation& call) {
  kernels::ClippedGradient(call.device(), call.input(1), call.input(0), SchemeOf(call, 6),
                           Scales(call, 2), Random(call, 6), call.output(0));
}

// The scale or range, and what follows it among a learned operator's inputs.
template <bool asymmetric>
kernels::ScaleBuffers LearnedScales(const Invocation& call,
                                    const std::optional<kernels::Buffer>& first,
                                    const std::optional<kernels::Buffer>& second) {
  if (!first) internal::Fail("scale must be a tensor that holds data, got none");
  kernels::ScaleBuffers scales;
  (call.options().by_range ? scales.range : scales.scale) = first;
  (asymmetric ? scales.zero_point : scales.tensor_scale) = second;
  return scales;
}

template <bool asymmetric>
void FakeQuantizeLearned(Invocation& call) {
  kernels::FakeQuantize(
      call.device(), call.input(0), SchemeOf(call, 3),
      LearnedScales<asymmetric>(call, call.optional_input(1), call.optional_input(2)),
      Random(call, 3), /*keep_non_finite=*/false, call.output(0), std::nullopt);
}

template <bool asymmetric>
void LearnedGradient(Invocation& call) {
  const auto zero_point_grad = asymmetric ? std::optional(call.output(2)) : std::nullopt;
  kernels::LearnedGradient(
      call.device(), call.input(1), call.input(0), SchemeOf(call, 4),
      LearnedScales<asymmetric>(call, call.optional_input(2), call.optional_input(3)),
      Random(call, 4), call.options().estimator, call.output(0),
      LearnedScales<asymmetric>(call, call.output(1), zero_point_grad));
}

void QuantizeGradient(Invocation& call) {
  kernels::FakeQuantize(call.device(), call.input(0), call.options().scheme, Scales(call, 1),
                        Random(call, 5), /*keep_non_finite=*/true, call.output(0), std::nullopt);
}

void Quantize(Invocation& call) {
  const Scheme& scheme = call.options().scheme;
  const kernels::ScaleBuffers given = Scales(call, 1);
  kernels::ScaleBuffers used;
  (scheme.arithmetic == Arithmetic::kPaddle ? used.range : used.scale) = call.output(1);
  if (!scheme.symmetric) used.zero_point = call.output(2);
  if (scheme.has_tensor_scale() && (!given.scale || given.tensor_scale)) {
    used.tensor_scale = call.output(3);
  }
  kernels::Quantize(call.device(), call.input(0), scheme, given, Random(call, 5), call.output(0),
                    used);
}

void Dequantize(Invocation& call) {
  kernels::Dequantize(call.device(), call.input(0), call.options().scheme, Scales(call, 1),
                      call.output(0));
}

kernels::StateBuffers State(const Invocation& call) {
  return {call.input(1), call.input(2), call.input(3), call.input(4), call.optional_input(5)};
}

template <bool only_saved>
void Observe(Invocation& call) {
  const Options& options = call.options();
  const bool is_saved = only_saved || IsWithheld(call.optional_input(6));
  const auto mode = is_saved ? kernels::ObserverMode::kEvaluate : options.mode;
  kernels::Observe(call.device(), call.input(0), options.scheme, options.observer, mode,
                   State(call), call.output(0), call.output(1), std::nullopt);
}

void ObserveSampled(Invocation& call) {
  const Options& options = call.options();
  // The host has a better hash.
  const bool samples = !std::holds_alternative<CPUContext>(call.device());
  kernels::Observe(call.device(), call.input(0), options.scheme, options.observer, options.mode,
                   State(call), call.output(0), call.output(1),
                   samples ? std::optional(call.output(2)) : std::nullopt);
}

std::optional<kernels::Buffer> MaskIfClipped(const Invocation& call, size_t output) {
  if (call.options().estimator != Estimator::kClipped) return std::nullopt;
  return call.output(output);
}

void ObserveAndRound(Invocation& call) {
  ObserveSampled(call);
  const Scheme& scheme = call.options().scheme;
  kernels::ScaleBuffers given;
  (scheme.has_tensor_scale() ? given.tensor_scale
   : scheme.symmetric        ? given.range
                             : given.scale) = call.output(0);
  if (!scheme.symmetric) given.zero_point = call.output(1);
  kernels::FakeQuantize(call.device(), call.input(0), scheme, given, {}, /*keep_non_finite=*/false,
                        call.output(3), MaskIfClipped(call, 4));
}

void Recall(Invocation& call) {
  kernels::Recall(call.device(), call.input(0), call.options().scheme, call.options().observer,
                  State(call), call.output(0), MaskIfClipped(call, 1));
}

void Fold(Invocation& call) {
  kernels::Fold(call.device(), call.input(0), call.options().observer, State(call));
}

}  // namespace

std::vector<Operator> GeneralOperators() {
  const Output out{"out", OutputKind::kLikeInput};
  const std::vector<std::string> inputs = {"x",          "scale",        "range",
                                           "zero_point", "tensor_scale", "seed"};
  return {
      {"cast", {"x", "seed"}, {out}, Cast<false>, kIdentityGradient},
      // Two operators, so that the identity estimator keeps nothing alive for the backward pass.
      {"fake_quantize", inputs, {out}, FakeQuantize<false>, kIdentityGradient},
      {"fake_quantize_clipped",
       inputs,
       {out},
       FakeQuantize<false>,
       Gradient{ClippedGradient, Saved::kAll}},
      // Two again, because an input that gets a gradient cannot be optional.
      {"fake_quantize_learned",
       {"x", "scale", "tensor_scale", "seed"},
       {out},
       FakeQuantizeLearned<false>,
       Gradient{LearnedGradient<false>, Saved::kAll, /*learned_inputs=*/1}},
      {"fake_quantize_learned_asymmetric",
       {"x", "scale", "zero_point", "seed"},
       {out},
       FakeQuantizeLearned<true>,
       Gradient{LearnedGradient<true>, Saved::kAll, /*learned_inputs=*/2}},
      // Paddle would take any name with "_grad" in it for that of a gradient operator.
      {"quantize_backward",
       inputs,
       {out},
       kIdentityGradient.body,
       Gradient{QuantizeGradient, Saved::kAllButFirst}},
      {"quantize",
       inputs,
       {{"codes", OutputKind::kCodes},
        {"out_scale", OutputKind::kScale},
        {"out_zero_point", OutputKind::kZeroPoint},
        {"out_tensor_scale", OutputKind::kTensorScale}},
       Quantize},
      {"dequantize",
       {"codes", "scale", "range", "zero_point", "tensor_scale"},
       {{"out", OutputKind::kValues}},
       Dequantize},
      {"track",
       {"x", "range", "count", "history", "pending", "share", "unless_saved"},
       {{"observed", OutputKind::kObserved}, {"out_zero_point", OutputKind::kZeroPoint}},
       Observe</*only_saved=*/false>,
       std::nullopt,
       /*updated_inputs=*/5},
      {"unless_saved",
       {"x"},
       {{"out", OutputKind::kUnlessTest}},
       UnlessSaved,
       std::nullopt,
       /*updated_inputs=*/0,
       /*has_is_test=*/true},
      // In models that were saved with version 1 of the state.
      {"observe",
       {"x", "range", "count", "history", "pending"},
       {{"observed", OutputKind::kObserved}, {"out_zero_point", OutputKind::kZeroPoint}},
       Observe</*only_saved=*/true>,
       std::nullopt,
       /*updated_inputs=*/4},
  };
}

std::vector<Operator> EagerOnlyOperators() {
  const Output out{"out", OutputKind::kLikeInput};
  const Output mask{"mask", OutputKind::kMask};
  const Output observed{"observed", OutputKind::kObserved};
  const Output zero_point{"out_zero_point", OutputKind::kZeroPoint};
  const Output sample{"sample", OutputKind::kSample};
  const std::vector<std::string> with_state = {"x",       "range",   "count",
                                               "history", "pending", "share"};
  return {
      {"fake_quantize_masked",
       {"x", "scale", "range", "zero_point", "tensor_scale", "seed"},
       {out, mask},
       FakeQuantizeMasked},
      {"masked_gradient", {"out_grad", "mask"}, {out}, MaskedGradient},
      {"track_sampled",
       with_state,
       {observed, zero_point, sample},
       ObserveSampled,
       std::nullopt,
       /*updated_inputs=*/5},
      {"track_and_round",
       with_state,
       {observed, zero_point, sample, out, mask},
       ObserveAndRound,
       std::nullopt,
       /*updated_inputs=*/5},
      {"recall", with_state, {out, mask}, Recall, std::nullopt, /*updated_inputs=*/5},
      {"fold",
       {"extremes", "range", "count", "history", "pending", "share"},
       {},
       Fold,
       std::nullopt,
       /*updated_inputs=*/5},
      {"cast_into", {"x", "out", "seed"}, {}, Cast<true>, std::nullopt, /*updated_inputs=*/1},
      {"fake_quantize_into",
       {"x", "out", "scale", "range", "zero_point", "tensor_scale", "seed"},
       {},
       FakeQuantize<true>,
       std::nullopt,
       /*updated_inputs=*/1},
  };
}

}  // namespace fakequant::plugin

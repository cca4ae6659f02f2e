#pragma once

// From a group's extremes, or the caller's arrays, to the numbers that quantize its elements.
// Here each lane of V is one group.

#include "fakequant/detail/lane.h"
#include "fakequant/detail/level.h"
#include "fakequant/detail/round.h"
#include "funcs/math/keys.h"
#include "funcs/math/uniform.h"
#include "funcs/plan/job.h"

namespace fakequant::FAKEQUANT_BACKEND {

template <typename V>
struct Step {
  // What x is divided or multiplied by.
  V to_level;
  // The scale, or the range under Paddle's arithmetic.
  V to_value;
  V zero_point;
};

template <typename V>
FQ_INLINE V NanIfBad(V value, const Given<ScalarOf<V>>& given) {
  value = NanUnless(value <= given.most, NanUnless(value >= given.least, value));
  return given.whole ? NanUnless(Lane<V>::Floor(value) == value, value) : value;
}

template <typename V>
FQ_INLINE V NanIfBadScale(V scale, const Given<ScalarOf<V>>& given) {
  if (!given.or_zero) return NanIfBad(scale, given);
  const V checked = NanIfBad(given.either_sign ? Abs(scale) : scale, given);
  return scale == 0 ? scale : NanUnless(!IsNan(checked), scale);
}

// The first test is for a compiler that knows the answer to it.
template <typename W>
FQ_INLINE bool HasTwoLevels(const ScalePlan<W>& plan) {
  return plan.inverts_in_two_steps || plan.tensor_scale.data != nullptr;
}

template <typename V>
FQ_INLINE V IntoScaleFormat(V scale, const ScalePlan<ScalarOf<V>>& plan) {
  return ClampTo(plan.narrow ? RoundFloat(scale, plan.grid) : scale, plan.grid.low, plan.grid.high);
}

// The scale that takes a group's range, or its farthest value, to the level that the plan has for
// it. Where both sides reach as far, the scale is positive.
template <typename V>
FQ_INLINE V RatioScale(V below, V above, const ScalePlan<ScalarOf<V>>& plan) {
  const ScalarOf<V> farthest = plan.farthest_level;
  const V range = farthest != 0 ? Max(above, below) : above;
  const V level = Splat<V>(farthest != 0 ? Abs(farthest) : plan.range_level);
  const V ratio = Quotient(range, level);
  if (HasTwoLevels(plan)) return ratio;
  const V scale = IntoScaleFormat(ratio, plan);
  if (!plan.scale.or_zero) return scale;
  const V opposed = farthest < 0 ? above - below : farthest > 0 ? below - above : Splat<V>(0);
  return range == 0 ? Splat<V>(0) : opposed > 0 ? -scale : scale;
}

// Works on the exponent field: log2 would put 1023.99994 in the next binade.
template <typename V>
FQ_INLINE V PowerOfTwoScale(V largest, const ScalePlan<ScalarOf<V>>& plan) {
  using W = ScalarOf<V>;
  using F = Ieee<W>;
  using Keys = KeysOf<V>;
  const V basis = plan.from_ratio ? Quotient(largest, Splat<V>(plan.range_level)) : largest;
  const Keys field = BitCast<Keys>((ToBits(basis) + plan.carry) >> F::kMantissaBits);
  const Keys shifted = MaxKey(field - Key<W>{plan.max_exponent}, Keys{});
  const Keys top = Keys{} + Key<W>{2 * F::kBias};
  const V power = BitCast<V>(BitCast<BitsOf<V>>(shifted < top ? shifted : top) << F::kMantissaBits);
  const V scale = ClampTo(power, plan.grid.low, plan.grid.high);
  // The least scale is subnormal in float, where the carry would round it up.
  return plan.from_ratio ? (basis <= plan.grid.low ? Splat<V>(plan.grid.low) : scale) : scale;
}

template <typename V>
FQ_INLINE void CoverRange(V below, V above, const ScalePlan<ScalarOf<V>>& plan, Step<V>& step) {
  using L = Lane<V>;
  typename L::Doubles exact[L::kParts], steps_below[L::kParts], rounded_down[L::kParts];
  FQ_EACH(i, L::kParts) {
    const auto cover =
        SolveCover(L::ToDoubles(below, i), L::ToDoubles(above, i), plan.high - plan.low);
    exact[i] = cover.step;
    steps_below[i] = cover.steps_below;
  }
  const V nearest = L::FromDoubles(exact);
  FQ_EACH(i, L::kParts) {
    using D = typename L::Doubles;
    rounded_down[i] = L::ToDoubles(nearest, i) < exact[i] ? Splat<D>(1) : Splat<D>(0);
  }
  const V scale = L::FromDoubles(rounded_down) > 0 ? BitCast<V>(ToBits(nearest) + 1) : nearest;
  step.zero_point = plan.low + L::FromDoubles(steps_below);
  step.to_value = IntoScaleFormat(scale, plan);
}

template <typename V>
FQ_INLINE void NudgeRange(V below, V above, const ScalePlan<ScalarOf<V>>& plan, Step<V>& step) {
  using F = IeeeOf<V>;
  const ScalarOf<V> steps = plan.high - plan.low;
  const V width = above + below;
  const V scale = width <= F::kMax ? width / steps : above / steps + below / steps;
  step.to_value = IntoScaleFormat(scale, plan);
  const V steps_below = RoundEvenlySpaced(Quotient(below, step.to_value), F::kWhole);
  step.zero_point = Min(plan.low + steps_below, Splat<V>(plan.high));
}

template <typename V>
FQ_INLINE Step<V> PaddleStep(V range, const ScalePlan<ScalarOf<V>>& plan) {
  const V zero = Splat<V>(0);
  if (plan.second_range.data != nullptr) {
    return {range, Splat<V>(NanIfBad(*plan.second_range.data, plan.second_range)), zero};
  }
  const V inverse = 1 / InvertibleRange(range);
  return {plan.high * inverse, range, zero};
}

template <typename W>
FQ_INLINE W GivenTensorScale(const ScalePlan<W>& plan) {
  if (plan.tensor_scale.data == nullptr) return 0;
  return NanIfBad(*plan.tensor_scale.data, plan.tensor_scale);
}

// `scale` is the step that the group would like, and `outer`, the tensor's, takes out most of it.
template <typename V>
FQ_INLINE Step<V> TwoLevelStep(V scale, ScalarOf<V> outer, const ScalePlan<ScalarOf<V>>& plan) {
  const V inner = IntoScaleFormat(Quotient(scale, Splat<V>(outer)), plan);
  const V both = Min(outer * inner, Splat<V>(IeeeOf<V>::kMax));
  return {(1 / outer) / inner, both, Splat<V>(0)};
}

// load(array) gives this group's element of an array. The keys count only if
// plan.computed, and `low_key` only if the statistic is two-sided.
template <typename V, typename Load>
FQ_INLINE Step<V> SolveStep(const ScalePlan<ScalarOf<V>>& plan, KeysOf<V> high_key,
                            KeysOf<V> low_key, ScalarOf<V> tensor_scale, Load load) {
  using F = IeeeOf<V>;
  const V zero = Splat<V>(0);
  Step<V> step = {zero, zero, zero};
  if (plan.method == ScaleMethod::kNone) return step;

  const V below = plan.statistic.two_sided ? MagnitudeOfKey<V>(low_key, plan.statistic) : zero;
  const V above = plan.range.data != nullptr ? NanIfBad<V>(load(plan.range.data), plan.range)
                                             : MagnitudeOfKey<V>(high_key, plan.statistic);
  if (plan.scale.data != nullptr) {
    step.to_value = NanIfBadScale<V>(load(plan.scale.data), plan.scale);
    if (plan.zero_point.data != nullptr) {
      const V zero_point = NanIfBad<V>(load(plan.zero_point.data), plan.zero_point);
      step.to_value = NanUnless(!IsNan(zero_point), step.to_value);
      step.zero_point = IsNan(zero_point) ? zero : zero_point;
    }
  } else if (plan.method == ScaleMethod::kPaddle) {
    step.to_value = above;
  } else if (plan.method == ScaleMethod::kRatio) {
    step.to_value = RatioScale(below, above, plan);
  } else if (plan.method == ScaleMethod::kPowerOfTwo) {
    const V scale = PowerOfTwoScale(above, plan);
    step.to_value = NanUnless(above <= F::kMax, NanUnless(below <= F::kMax, scale));
  } else if (plan.method == ScaleMethod::kCover) {
    CoverRange(below, above, plan, step);
  } else {
    NudgeRange(below, above, plan, step);
  }

  if (plan.method == ScaleMethod::kPaddle) return PaddleStep(step.to_value, plan);
  if (HasTwoLevels(plan)) step = TwoLevelStep(step.to_value, tensor_scale, plan);
  if (plan.inverts_in_two_steps) return step;
  // Under a scale of 0 any level gives 0, but it must be a number.
  step.to_level = step.to_value;
  if (plan.scale.or_zero) step.to_level = step.to_value == 0 ? Splat<V>(1) : step.to_value;
  if (!plan.inverts) return step;
  // The least power of two, which a block of zeros gets, is subnormal and so slow to invert.
  constexpr ScalarOf<V> kLeast = F::kLeastNormal / 2;
  const auto is_least = step.to_level == kLeast;
  const V inverse = 1 / (is_least ? Splat<V>(1) : step.to_level);
  step.to_level = inverse * (is_least ? Splat<V>(1 / kLeast) : Splat<V>(1));
  return step;
}

// One group's step, for backends whose lane is a scalar.
template <typename W>
FQ_INLINE Step<W> SolveGroup(const ScalePlan<W>& plan, int64_t group, Key<W> high_key,
                             Key<W> low_key) {
  return SolveStep<W>(plan, high_key, low_key, GivenTensorScale(plan),
                      [group](const auto* array) { return array[group]; });
}

template <typename W>
FQ_INLINE void ReportGroup(const ScalePlan<W>& plan, int64_t group, const Step<W>& step) {
  if (plan.used_scale != nullptr) plan.used_scale[group] = step.to_value;
  if (plan.used_zero_point != nullptr) plan.used_zero_point[group] = step.zero_point;
}

}  // namespace fakequant::FAKEQUANT_BACKEND

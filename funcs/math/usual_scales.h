#pragma once

// The usual ways in which a group gets its scale, each as the fields of a plan that it fixes. With
// those as constants, the compiler keeps one path through SolveStep.

#include "fakequant/detail/lane.h"
#include "funcs/plan/job.h"

namespace fakequant::FAKEQUANT_BACKEND {

enum class Scaled {
  kAnyhow,
  kSimply,       // In one level and in float: as given, or by a range or the abs-max.
  kAsGiven,      // By a scale, with no zero point.
  kByRatio,      // By the abs-max.
  kByPower,      // As MX.
  kInTwoLevels,  // As NVFP4.
};

// Calls fix(field, value) for each.
template <Scaled kScaled, typename Plan, typename Fix>
FQ_INLINE void DescribeScales(Plan& plan, Fix fix) {
  if (kScaled == Scaled::kAnyhow) return;
  constexpr bool kTwoLevels = kScaled == Scaled::kInTwoLevels;
  fix(plan.statistic.two_sided, false);
  fix(plan.scale.or_zero, false);
  fix(plan.scale.whole, false);
  fix(plan.range.whole, false);
  fix(plan.tensor_scale.whole, false);
  fix(plan.second_range.data, nullptr);
  fix(plan.inverts_in_two_steps, kTwoLevels);
  fix(plan.farthest_level, 0);
  if (!kTwoLevels) fix(plan.tensor_scale.data, nullptr);
  if (kScaled == Scaled::kSimply) {
    fix(plan.statistic.sees_non_finite, false);
    fix(plan.narrow, false);
    return;
  }
  fix(plan.computed, kScaled != Scaled::kAsGiven);
  fix(plan.range.data, nullptr);
  fix(plan.zero_point.data, nullptr);
  if (kScaled == Scaled::kAsGiven) {
    fix(plan.narrow, false);
    return;
  }
  fix(plan.scale.data, nullptr);
  fix(plan.method, kScaled == Scaled::kByPower ? ScaleMethod::kPowerOfTwo : ScaleMethod::kRatio);
  fix(plan.statistic.sees_non_finite, kScaled == Scaled::kByPower);
  if (kTwoLevels) fix(plan.narrow, true);
  if (kTwoLevels) fix(plan.grid.narrow, true);
  fix(plan.grid.rounding, Rounding::kNearestEven);
}

// A `fix` that makes a description true of a copy, for the compiler to see.
struct Pin {
  template <typename Field, typename Value>
  FQ_INLINE void operator()(Field& field, Value value) const {
    field = value;
  }
};

// A `fix` that finds whether a description is true.
struct Match {
  bool& all;

  template <typename Field, typename Value>
  FQ_INLINE void operator()(const Field& field, Value value) const {
    all = all && field == value;
  }
  // Zeros differ by their sign.
  FQ_INLINE void operator()(const float& field, float value) const {
    all = all && ToBits(field) == ToBits(value);
  }
};

template <Scaled kScaled, typename W>
FQ_INLINE bool IsScaled(const ScalePlan<W>& plan) {
  bool all = true;
  DescribeScales<kScaled>(plan, Match{all});
  return all;
}

}  // namespace fakequant::FAKEQUANT_BACKEND

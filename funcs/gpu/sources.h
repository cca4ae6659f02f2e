#pragma once

// Where a kernel finds what decides a group's scale, beside the arrays of its plan.

#include "funcs/gpu/platform.h"
#include "funcs/math/quotient.h"
#include "funcs/math/scales.h"
#include "funcs/observer/observer_ops.h"

namespace fakequant::FAKEQUANT_BACKEND {

template <typename W>
struct GroupKeys {
  Key<W> high, low;
};

// Each group's keys, in the device's memory. `low` counts only if the statistic is two-sided.
template <typename W>
struct KeyArrays {
  Key<W>*high, *low;
};

template <typename W>
struct Sources {
  // Null unless an earlier pass has found them.
  KeyArrays<W> keys;
  // Its `count` is null unless the ranges are an observer's: see MapRecalled.
  Tracker tracker;
};

template <typename W>
struct Solved {
  Step<W> step;
  bool tame;
};

template <typename W>
FQ_DEVICE Solved<W> SolveWith(const ScalePlan<W>& plan, int64_t group, GroupKeys<W> keys,
                              W tensor_scale) {
  const Step<W> step = SolveStep<W>(plan, keys.high, keys.low, tensor_scale,
                                    [group](const W* array) { return array[group]; });
  const Key<W> widest = plan.statistic.two_sided ? MaxKey(keys.high, keys.low) : keys.high;
  return {step, IsTame(step, plan.computed && widest <= HighKey(W{0}, plan.statistic), plan)};
}

// A group's ranges in evaluation. One that has seen no data, against the caller's word, gives NaN.
FQ_DEVICE Extremes<float> Recall(Tracker tracker, int64_t group, bool two_sided) {
  tracker.sides = two_sided ? 2 : 1;
  return tracker.Fold(group, {}, /*stores=*/false);
}

template <typename W>
FQ_DEVICE W TensorScaleOf(const ScalePlan<W>& plan, const Tracker& tracker) {
  if (!HasTwoLevels(plan)) return 0;
  if (tracker.count == nullptr) return GivenTensorScale(plan);
  const Extremes<float> ranges = Recall(tracker, 0, /*two_sided=*/false);
  return NanUnless(ranges.any, TensorScale<W>(ranges.side[0], plan));
}

// find() gives the group's keys, if the plan needs them and they have no other source.
template <typename W, typename Find>
FQ_DEVICE Solved<W> Solve(const ScalePlan<W>& plan, const Sources<W>& sources, int64_t group,
                          Find find) {
  GroupKeys<W> keys = {};
  const Statistic statistic = plan.statistic;
  bool known = true;
  if (sources.keys.high != nullptr) {
    keys = {sources.keys.high[group], statistic.two_sided ? sources.keys.low[group] : 0};
  } else if (plan.computed) {
    keys = find();
  } else if (sources.tracker.count != nullptr) {
    const Extremes<float> ranges = Recall(sources.tracker, group, statistic.two_sided);
    keys = {HighKey<W>(ranges.side[0], statistic), HighKey<W>(ranges.side[1], statistic)};
    known = ranges.any;
  }
  Solved<W> solved = SolveWith(plan, group, keys, TensorScaleOf(plan, sources.tracker));
  solved.step.to_value = NanUnless(known, solved.step.to_value);
  return solved;
}

// For a map that must not report: see ScalePlan::marks_nan.
template <typename W>
struct ReportSolved {
  ScalePlan<W> plan;
  KeyArrays<W> keys;

  FQ_INLINE void operator()(int64_t group) const {
    const Key<W> high = plan.computed ? keys.high[group] : 0;
    const Key<W> low = plan.statistic.two_sided ? keys.low[group] : 0;
    ReportGroup(plan, group, SolveGroup(plan, group, high, low));
  }
};

}  // namespace fakequant::FAKEQUANT_BACKEND

#pragma once

// The functors behind a layer's observer. They are not installed.
//
// A group has one extreme, its abs-max, or for an asymmetric scheme two: its largest value and the
// magnitude of its most negative one. Each is at least 0, and is tracked in the same way. Under
// ScaleRule::kMean, the mean magnitude takes the place of the abs-max.

#include "fakequant/functors.h"

namespace fakequant::internal {

enum class Observer { kMovingAverage, kRunningMax, kWindow, kLearned };

// All that the front ends know of an observer. funcs/observer/observer_ops.h has its rule.
struct ObserverInfo {
  const char* name;
  // Whether its history has a row for each update in a window, and not just one.
  bool has_window;
};

// In the enum's order.
inline constexpr ObserverInfo kObservers[] = {
    {"moving_average", false},
    {"running_max", false},
    {"window", true},
    {"learned", false},
};

inline constexpr double kDefaultMovingRate = 0.9;

// An observer with its argument.
struct ObserverRule {
  Observer observer = Observer::kMovingAverage;
  // The share of a moving average's sums that outlasts an update. It is applied as a float.
  double moving_rate = kDefaultMovingRate;

  // The count of a group that starts from a calibrated range. A moving average gets the count that
  // it tends to, or the next batch would outweigh the whole calibration.
  constexpr float StartingCount() const {
    return observer == Observer::kMovingAverage ? static_cast<float>(1 / (1 - moving_rate)) : 1;
  }
};

inline constexpr float kNothingPending = -1;
// A learned range keeps this much of its start, and goes back to that if a step takes it past 0.
// With nothing left, its layer would pass no gradient that could bring it back.
inline constexpr float kLeastLearned = 0x1p-7F;

enum class ObserverMode {
  kStore,     // Folds x into the state.
  kDefer,     // Gives the scales that kStore would, and records x in `pending` alone.
  kEvaluate,  // Uses the state as it is, or x for a group that has seen no data.
};

// G is the number of groups, and E that of all their extremes.
struct ObserverState {
  // E values, 0 at first.
  TensorView<float> range;
  // G values, positive once the group has seen data: a moving average's sum of weights, the
  // number of the window's last row, or else 1.
  TensorView<float> count;
  // Rows of E values, 0 at first: a moving average's weighted sum, the window, a copy of a running
  // maximum, or where a learned range started.
  TensorView<float> history;
  // E values: the largest that kDefer has seen since the last fold, or kNothingPending.
  TensorView<float> pending;
  // G values, 0 at first and 1 once there is a range. An average of states, as an EMA of a model
  // takes, thus knows how much of it came from states with a range, and is divided by that.
  OptionalView<float> share;
};

// Writes what FakeQuantizeFunctor is then given. A scheme with two levels has one group, the
// tensor, and gets its `tensor_scale`; an asymmetric one gets `scale` and `zero_point`; any other
// gets `range`.
//
// `sample`, if it is given, receives one hash of a few of x's values, by which to know x again.
template <typename Context, typename T>
struct FAKEQUANT_API ObserveFunctor {
  void operator()(const Context& context, const TensorView<const T>& x, const Scheme& scheme,
                  const ObserverRule& rule, ObserverMode mode, const ObserverState& state,
                  const Scales<ScaleType<T>>& out, const OptionalView<int64_t>& sample) const;
};

// ObserveFunctor in kEvaluate and then FakeQuantizeFunctor, for a state whose groups have all seen
// data. On a GPU that is one launch, and a group that has seen none gives NaN.
template <typename Context, typename T>
struct FAKEQUANT_API RecallFunctor {
  void operator()(const Context& context, const TensorView<const T>& x, const Scheme& scheme,
                  const ObserverRule& rule, const ObserverState& state,
                  const QuantizeOptions<ScaleType<T>>& options, const TensorView<T>& out) const;
};

// Stores one update from `extremes`, which are laid out as `pending` is, and clears `pending`.
template <typename Context>
struct FAKEQUANT_API FoldFunctor {
  void operator()(const Context& context, const TensorView<const float>& extremes,
                  const ObserverRule& rule, const ObserverState& state) const;
};

}  // namespace fakequant::internal

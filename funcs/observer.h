#pragma once

// The functors behind a layer's observer. They are not installed.
//
// A group has one extreme, its abs-max, or for an asymmetric scheme two: its largest value and the
// magnitude of its most negative one. Each is at least 0, and is tracked in the same way.

#include "fakequant/functors.h"

namespace fakequant::internal {

enum class Observer { kMovingAverage, kRunningMax, kWindow, kLearned };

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
  // Rows of E values, 0 at first: a moving average's weighted sum, the window, or else a copy of
  // the range, so that a moving average can go on from any observer's checkpoint.
  TensorView<float> history;
  // E values: the largest that kDefer has seen since the last fold, or -1.
  TensorView<float> pending;
};

// Writes what FakeQuantizeFunctor is then given. A scheme with two levels has one group, the
// tensor, and gets its `tensor_scale`; an asymmetric one gets `scale` and `zero_point`; any other
// gets `range`.
template <typename Context, typename T>
struct FAKEQUANT_API ObserveFunctor {
  void operator()(const Context& context, const TensorView<const T>& x, const Scheme& scheme,
                  Observer observer, ObserverMode mode, const ObserverState& state,
                  const Scales<ScaleType<T>>& out) const;
};

// Stores one update from `extremes`, which are laid out as `pending` is, and clears `pending`.
template <typename Context>
struct FAKEQUANT_API FoldFunctor {
  void operator()(const Context& context, const TensorView<const float>& extremes,
                  Observer observer, const ObserverState& state) const;
};

}  // namespace fakequant::internal

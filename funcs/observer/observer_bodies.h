#pragma once

// The bodies of the functors in funcs/observer/observer.h, for any backend: see
// funcs/functors/run.h.

#include "funcs/functors/run.h"
#include "funcs/observer/observer_ops.h"

namespace fakequant {
namespace FAKEQUANT_BACKEND {

inline Tracker CheckedTracker(const ObserverRule& rule, const ObserverState& state, int64_t sides) {
  const int64_t groups = state.count.size();
  const int64_t extremes = sides * groups;
  const int64_t rows = groups > 0 ? state.history.size() / extremes : 1;
  // A float counts the window's rows.
  if (state.range.size() != extremes || state.pending.size() != extremes || rows < 1 ||
      rows > (1 << 24) || state.history.size() != rows * extremes) {
    Fail("range, pending and each row of history must have ", extremes, " elements, got shapes ",
         ShapeText(state.range.shape), ", ", ShapeText(state.pending.shape), " and ",
         ShapeText(state.history.shape));
  }
  if (state.share && state.share->size() != groups) {
    Fail("share must have ", groups, " elements, got ", state.share->size());
  }
  const auto moving_rate = static_cast<float>(rule.moving_rate);
  if (!(moving_rate >= 0 && moving_rate < 1)) {
    Fail("moving_rate must be at least 0 and less than 1, got ", rule.moving_rate);
  }
  return {rule.observer,
          moving_rate,
          groups,
          sides,
          rows,
          CheckData("range", state.range),
          CheckData("count", state.count),
          CheckData("history", state.history),
          CheckData("pending", state.pending),
          CheckData("share", state.share)};
}

// Whether the state alone gives every range. It must be in host memory.
inline bool IsSettled(const Tracker& tracker, ObserverMode mode) {
  bool settled = true;
  for (int64_t i = 0; settled && i < tracker.groups; ++i) {
    settled = mode == ObserverMode::kEvaluate ? tracker.count[i] > 0 : tracker.IsLearning(i);
  }
  return settled;
}

template <typename W>
W* Needed(const char* name, const OptionalView<W>& view, int64_t count) {
  if (!view || view->size() != count)
    Fail("the observer needs a ", name, " of ", count, " to fill");
  return CheckData(name, view);
}

}  // namespace FAKEQUANT_BACKEND

template <typename Context, typename T>
void internal::ObserveFunctor<Context, T>::operator()(const Context& context,
                                                      const TensorView<const T>& x,
                                                      const Scheme& scheme,
                                                      const ObserverRule& rule, ObserverMode mode,
                                                      const ObserverState& state,
                                                      const Scales<ScaleType<T>>& out) const {
  using namespace FAKEQUANT_BACKEND;  // NOLINT(google-build-using-namespace)
  using W = ScaleType<T>;
  const DefaultFloatEnvironment environment;
  const Job<W> job = Planner<W>::FakeQuantize({x.shape, kPrecision<T>}, scheme, {});
  const bool two_levels = scheme.has_tensor_scale();
  const Tiling tiling = two_levels ? TileChannels(x.shape, std::nullopt) : job.tiling;
  const int64_t groups = tiling.groups;
  if (state.count.size() != groups) {
    Fail("x must have the ", state.count.size(), scheme.block.empty() ? " channels" : " blocks",
         " that the observer has seen, got ", groups);
  }
  const Tracker tracker = CheckedTracker(rule, state, scheme.symmetric ? 1 : 2);
  ScalePlan<W> plan = job.scales;
  const ScratchArray<W> both_sides(context, scheme.symmetric ? 0 : 2 * groups);
  W* ranges = both_sides.data();
  if (scheme.symmetric) {
    ranges = two_levels ? Needed("tensor_scale", out.tensor_scale, 1)
                        : Needed("range", out.range, groups);
  } else {
    plan.used_scale = Needed("scale", out.scale, groups);
    plan.used_zero_point = Needed("zero_point", out.zero_point, groups);
  }
  CheckData("x", x);
  if (groups == 0) return;

  const bool measures = tiling.size > 0 && !(kOnHost<Context> && IsSettled(tracker, mode));
  // A range has no sign.
  const Statistic statistic{plan.statistic.two_sided && !two_levels && !plan.scale.either_sign,
                            false};
  const ScratchArray<Key<W>> high(context, measures ? groups : 0);
  const ScratchArray<Key<W>> low(context, measures && statistic.two_sided ? groups : 0);
  if (measures) Reduce<T>(context, x.data, tiling, statistic, high.data(), low.data());
  if (measures && plan.averages) AverageKeys(context, x.data, tiling, high.data());
  ForEach(context, groups, ObserveGroup<W>{tracker, mode, high.data(), low.data(), ranges});
  if (!scheme.symmetric) ForEach(context, groups, SolveObserved<W>{plan, ranges, ranges + groups});
  if (two_levels) ForEach(context, 1, SolveObservedTensorScale<W>{plan, ranges});
}

template <typename Context>
void internal::FoldFunctor<Context>::operator()(const Context& context,
                                                const TensorView<const float>& extremes,
                                                const ObserverRule& rule,
                                                const ObserverState& state) const {
  using namespace FAKEQUANT_BACKEND;  // NOLINT(google-build-using-namespace)
  const DefaultFloatEnvironment environment;
  const int64_t sides = state.range.size() > state.count.size() ? 2 : 1;
  const Tracker tracker = CheckedTracker(rule, state, sides);
  if (extremes.size() != state.range.size()) {
    Fail("extremes must have ", state.range.size(), " elements, got ", extremes.size());
  }
  ForEachIfAny(context, tracker.groups, FoldGroup{tracker, CheckData("extremes", extremes)});
}

}  // namespace fakequant

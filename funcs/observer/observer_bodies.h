#pragma once

// The bodies of the functors in funcs/observer/observer.h, for any backend: see
// funcs/functors/run.h.

#include "funcs/functors/functor_bodies.h"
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

inline Tracker TrackerFor(const Scheme& scheme, int64_t groups, const ObserverRule& rule,
                          const ObserverState& state) {
  if (state.count.size() != groups) {
    Fail("x must have the ", state.count.size(), scheme.block.empty() ? " channels" : " blocks",
         " that the observer has seen, got ", groups);
  }
  return CheckedTracker(rule, state, scheme.symmetric ? 1 : 2);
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
void internal::ObserveFunctor<Context, T>::operator()(
    const Context& context, const TensorView<const T>& x, const Scheme& scheme,
    const ObserverRule& rule, ObserverMode mode, const ObserverState& state,
    const Scales<ScaleType<T>>& out, const OptionalView<int64_t>& sample) const {
  using namespace FAKEQUANT_BACKEND;  // NOLINT(google-build-using-namespace)
  using W = ScaleType<T>;
  const DefaultFloatEnvironment environment;
  const Job<W> job = Planner<W>::FakeQuantize({x.shape, kPrecision<T>}, scheme, {});
  const bool two_levels = scheme.has_tensor_scale();
  const Tiling tiling = two_levels ? TileChannels(x.shape, std::nullopt) : job.tiling;
  const int64_t groups = tiling.groups;
  const Tracker tracker = TrackerFor(scheme, groups, rule, state);
  ScalePlan<W> plan = job.scales;
  W* first = nullptr;
  if (two_levels) {
    plan.tensor_scale.data = first = Needed("tensor_scale", out.tensor_scale, 1);
  } else if (scheme.symmetric) {
    first = Needed("range", out.range, groups);
  } else {
    plan.used_scale = Needed("scale", out.scale, groups);
    plan.used_zero_point = Needed("zero_point", out.zero_point, groups);
  }
  // The prime keeps the places from falling in one column.
  const Sampler sampler = {reinterpret_cast<const uint16_t*>(CheckData("x", x)), tiling.size,
                           INT32_MAX % std::max<int64_t>(tiling.size, 1), sizeof(T) / 2,
                           sample ? Needed("sample", sample, 1) : nullptr};
  if (groups == 0) return;

  const bool measures = tiling.size > 0 && !(kOnHost<Context> && IsSettled(tracker, mode));
  // A range has no sign.
  const Statistic statistic{plan.statistic.two_sided && !two_levels && !plan.scale.either_sign,
                            false};
  const ScratchArray<Key<W>> keys(context, measures ? (statistic.two_sided ? 2 : 1) * groups : 0);
  Key<W>* const high = keys.data();
  Key<W>* const low = measures && statistic.two_sided ? high + groups : nullptr;
  const ObserveGroup<W> observe = {tracker, mode, high, low, plan, first, sampler};
  if (measures && !plan.averages) {
    return ReduceThen<T>(context, x.data, tiling, statistic, high, low, observe);
  }
  if (measures) {
    Reduce<T>(context, x.data, tiling, statistic, high, low);
    AverageKeys(context, x.data, tiling, high);
  }
  ForEach(context, groups, observe);
}

template <typename Context, typename T>
void internal::RecallFunctor<Context, T>::operator()(const Context& context,
                                                     const TensorView<const T>& x,
                                                     const Scheme& scheme, const ObserverRule& rule,
                                                     const ObserverState& state,
                                                     const QuantizeOptions<ScaleType<T>>& options,
                                                     const TensorView<T>& out) const {
  using namespace FAKEQUANT_BACKEND;  // NOLINT(google-build-using-namespace)
  using W = ScaleType<T>;
  const DefaultFloatEnvironment environment;
  const bool two_levels = scheme.has_tensor_scale();
  const Shape shape = two_levels ? Shape{} : scheme.ScaleShape(x.shape);
  const int64_t groups = ElementCount(shape);
  const Tracker tracker = TrackerFor(scheme, groups, rule, state);
  const ScratchArray<W> memory(context, kOnHost<Context> ? 2 * groups : 0);
  // A GPU plans as if it had been given these, and reads the state in their place.
  W* const first = kOnHost<Context> ? memory.data() : reinterpret_cast<W*>(tracker.range);
  const TensorView<W> scales(first, shape);
  const TensorView<W> zero_point(first + (kOnHost<Context> ? groups : 0), shape);
  QuantizeOptions<W> own = options;
  own.given = {};
  (two_levels         ? own.given.tensor_scale
   : scheme.symmetric ? own.given.range
                      : own.given.scale) = scales;
  if (!scheme.symmetric) own.given.zero_point = zero_point;
  if constexpr (kOnHost<Context>) {
    ObserveFunctor<Context, T>()(context, x, scheme, rule, ObserverMode::kEvaluate, state,
                                 {scales, scales, zero_point, scales}, std::nullopt);
    FakeQuantizeFunctor<Context, T>()(context, x, scheme, own, out);
  } else {
    Job<W> job = Planner<W>::FakeQuantize({x.shape, kPrecision<T>}, scheme, own);
    job.scales.scale.data = job.scales.range.data = job.scales.zero_point.data = nullptr;
    job.scales.statistic.two_sided |= !scheme.symmetric;
    Attach<T>(context, job, x, out);
    AttachMask(job, options, x, out);
    if (job.tiling.size > 0) MapRecalled<T>(context, job, tracker);
  }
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

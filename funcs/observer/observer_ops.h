#pragma once

// What an observer does to one group: see funcs/observer/observer.h.

#include "funcs/functors/group_ops.h"
#include "funcs/observer/observer.h"

namespace fakequant::FAKEQUANT_BACKEND {

template <typename W>
struct Extremes {
  W side[2];
  // False if there was no finite value.
  bool any;
};

struct Tracker {
  Observer observer;
  float moving_rate;
  int64_t groups, sides, rows;
  float *range, *count, *history, *pending;
  // May be null.
  float* share;

  // The ranges after folding in `seen`, which are written back if `stores`.
  FQ_INLINE Extremes<float> Fold(int64_t group, const Extremes<float>& seen, bool stores) const {
    if (observer == Observer::kLearned) return Learn(group, seen, stores);
    const float last_count = count[group];
    const float next_count = !seen.any ? last_count : NextCount(last_count);
    Extremes<float> next = {{0, 0}, next_count > 0};
    // Unrolled, or a GPU would keep both arrays in memory to index them.
    FQ_EACH(side, 2) {
      if (side == sides) break;
      const int64_t i = side * groups + group;
      const float value =
          seen.any ? FoldOne(i, seen.side[side], next_count, stores) : Whole(range[i], group);
      next.side[side] = value;
      if (stores) range[i] = value;
    }
    if (stores) Finish(group, next_count, next.any);
    return next;
  }

  FQ_INLINE void Defer(int64_t group, const Extremes<float>& seen) const {
    // The CPU does not even measure x for learned ranges that have started.
    if (!seen.any || IsLearning(group)) return;
    pending[group] = Max(pending[group], seen.side[0]);
    if (sides == 2) pending[groups + group] = Max(pending[groups + group], seen.side[1]);
  }

  // A learned range waits for the first value that is not 0.
  FQ_INLINE bool IsLearning(int64_t group) const {
    return observer == Observer::kLearned && count[group] > 0 &&
           (history[group] > 0 || history[(sides - 1) * groups + group] > 0);
  }

 private:
  FQ_INLINE float Whole(float value, int64_t group) const {
    const float part = share != nullptr ? share[group] : 0;
    return value / (part > 0 ? part : 1);
  }

  FQ_INLINE void Finish(int64_t group, float next_count, bool has_range) const {
    count[group] = next_count;
    if (share != nullptr) share[group] = has_range ? 1 : 0;
  }

  FQ_INLINE float NextCount(float last) const {
    if (observer == Observer::kMovingAverage) return DecayAndAdd(last, 1.0F, moving_rate);
    // Whatever a checkpoint held, the row stays in bounds.
    const bool advances = last >= 1 && last + 1 <= static_cast<float>(rows);
    return observer == Observer::kWindow && advances ? last + 1 : 1;
  }

  FQ_INLINE float FoldOne(int64_t i, float value, float next_count, bool stores) const {
    if (observer == Observer::kRunningMax) {
      if (stores) history[i] = Max(range[i], value);
      return Max(range[i], value);
    }
    if (observer == Observer::kMovingAverage) {
      const float sum = DecayAndAdd(history[i], value, moving_rate);
      if (stores) history[i] = sum;
      return sum / next_count;
    }
    const int64_t stride = sides * groups;
    const int64_t slot = static_cast<int64_t>(next_count) - 1;
    const bool largest_leaves = history[slot * stride + i] == range[i] && value < range[i];
    if (stores) history[slot * stride + i] = value;
    if (!largest_leaves) return Max(range[i], value);
    for (int64_t row = 0; row < rows; ++row) {
      if (row != slot) value = Max(value, history[row * stride + i]);
    }
    return value;
  }

  // An optimizer may have put anything there.
  FQ_INLINE Extremes<float> Usable(const float* values, int64_t group) const {
    const auto usable = [&](int64_t i) {
      const float whole = Min(Whole(values[i], group), float{Ieee<float>::kMax});
      return whole > 0 ? whole : 0;
    };
    return {{usable(group), sides == 2 ? usable(groups + group) : 0}, true};
  }

  FQ_INLINE Extremes<float> Learn(int64_t group, const Extremes<float>& seen, bool stores) const {
    if (!seen.any && !(count[group] > 0)) return {{0, 0}, false};
    const bool starts = seen.any && !IsLearning(group);
    const Extremes<float> start = starts ? seen : Usable(history, group);
    const Extremes<float> least = {{start.side[0] * kLeastLearned, start.side[1] * kLeastLearned},
                                   true};
    Extremes<float> next = starts ? seen : Usable(range, group);
    const float width = next.side[0] + next.side[1];
    if (width < least.side[0] + least.side[1]) next = width > 0 ? least : start;
    if (!stores) return next;
    FQ_EACH(side, 2) {
      if (side == sides) break;
      range[side * groups + group] = next.side[side];
      history[side * groups + group] = start.side[side];
    }
    Finish(group, 1, start.side[0] > 0 || start.side[1] > 0);
    return next;
  }
};

// A hash of some elements of a tensor, from all over it.
struct Sampler {
  static constexpr int kPlaces = 64;

  // x as 16-bit units, `width` to an element.
  const uint16_t* units;
  int64_t size, step;
  int width;
  // May be null.
  int64_t* out;

  FQ_INLINE void operator()() const {
    if (out == nullptr) return;
    uint64_t hash = size;
    for (int unit = 0; unit < width && size > 0; ++unit) {
      int64_t at = 0;
      for (int place = 0; place < kPlaces; ++place) {
        hash = (hash ^ hash >> 32 ^ units[at * width + unit]) * 0x9E3779B97F4A7C15;
        at += at + step < size ? step : step - size;
      }
    }
    *out = static_cast<int64_t>(hash);
  }
};

template <typename W>
struct ObserveGroup {
  Tracker tracker;
  ObserverMode mode;
  // Null if x was not measured. `low_keys` is also null if the statistic has one side.
  const Key<W>*high_keys, *low_keys;
  // An asymmetric group reports through it, and any other to `out`.
  ScalePlan<W> plan;
  W* out;
  Sampler sampler;

  FQ_INLINE void operator()(int64_t group) const {
    const Extremes<W> own = Measured(group);
    const auto narrow = [](W value) {
      return static_cast<float>(Min(value, W{Ieee<float>::kMax}));
    };
    const Extremes<float> seen = {{narrow(own.side[0]), narrow(own.side[1])},
                                  own.any && mode != ObserverMode::kEvaluate};
    if (mode == ObserverMode::kDefer) tracker.Defer(group, seen);
    const Extremes<float> next = tracker.Fold(group, seen, mode == ObserverMode::kStore);
    const W above = next.any ? next.side[0] : own.side[0];
    if (tracker.sides == 2) {
      const Key<W> low = HighKey<W>(next.any ? next.side[1] : own.side[1], plan.statistic);
      ReportGroup(plan, group, SolveGroup(plan, group, HighKey(above, plan.statistic), low));
    } else {
      out[group] = plan.tensor_scale.data != nullptr ? TensorScale(above, plan) : above;
    }
    if (group == 0) sampler();
  }

  FQ_INLINE Extremes<W> Measured(int64_t group) const {
    const Key<W> high = high_keys != nullptr ? high_keys[group] : 0;
    const Key<W> low = low_keys != nullptr ? low_keys[group] : 0;
    // An unsigned symmetric scheme has two keys, but covers only the positive side.
    const W below = tracker.sides == 2 ? MagnitudeOfKey<W>(low, Statistic{}) : 0;
    return {{MagnitudeOfKey<W>(high, Statistic{}), below},
            MaxKey(high, low) >= HighKey(W{0}, Statistic{})};
  }
};

struct FoldGroup {
  Tracker tracker;
  const float* extremes;

  FQ_INLINE void operator()(int64_t group) const {
    const int64_t last = (tracker.sides - 1) * tracker.groups + group;
    const float below = tracker.sides == 2 ? extremes[last] : 0;
    tracker.Fold(group, {{extremes[group], below}, extremes[group] >= 0}, true);
    tracker.pending[group] = kNothingPending;
    tracker.pending[last] = kNothingPending;
  }
};

}  // namespace fakequant::FAKEQUANT_BACKEND

#pragma once

// Small operations on one group or channel each, which run on the device through ForEach.

#include "funcs/math/keys.h"
#include "funcs/math/scales.h"

namespace fakequant::FAKEQUANT_BACKEND {

template <typename W>
struct DecodeAbsMax {
  const Key<W>* keys;
  W if_none;
  W* out;

  FQ_INLINE void operator()(int64_t i) const {
    out[i] = keys[i] == 0 ? if_none : MagnitudeOfKey<W>(keys[i], Statistic{});
  }
};

// It takes the abs-max to the largest level times the largest block scale.
template <typename W>
FQ_INLINE W TensorScale(W abs_max, const ScalePlan<W>& plan) {
  const Word<W> bits = ToBits(Quotient(abs_max, plan.range_level * plan.grid.high));
  return Clamp(BitCast<W>((bits + plan.carry) & ~plan.carry), plan.tensor_scale.least,
               plan.tensor_scale.most);
}

// The caller's if it is given, else from the key of the tensor's abs-max, which may be null.
template <typename W>
struct FindTensorScale {
  ScalePlan<W> plan;
  const Key<W>* key;
  W* out;

  FQ_INLINE void operator()(int64_t /*i*/) const {
    const W abs_max = key != nullptr ? MagnitudeOfKey<W>(*key, Statistic{}) : 0;
    *out = plan.tensor_scale.data != nullptr ? *plan.tensor_scale.data : TensorScale(abs_max, plan);
  }
};

// The groups of an empty tensor have scales too.
template <typename W>
struct ReportEmptyGroup {
  ScalePlan<W> plan;

  FQ_INLINE void operator()(int64_t i) const { ReportGroup(plan, i, SolveGroup(plan, i, 0, 0)); }
};

// A moving average is the ratio of two such sums: of its values, and of ones.
template <typename W>
FQ_INLINE W DecayAndAdd(W sum, W value, W rate) {
  return Min(rate * sum + value, W{Ieee<W>::kMax});
}

template <typename W>
struct UpdateMovingAverage {
  const W *abs_max, *last_accum, *last_state, *last_range;
  W rate;
  W *next_accum, *next_state, *next_range;

  FQ_INLINE void operator()(int64_t i) const {
    const bool updates = !IsNan(abs_max[i]);
    const W accum = updates ? DecayAndAdd(last_accum[i], abs_max[i], rate) : last_accum[i];
    const W state = updates ? DecayAndAdd(last_state[i], W{1}, rate) : last_state[i];
    next_range[i] = !updates && last_range != nullptr ? last_range[i]
                    : state == 0                      ? 0
                                                      : accum / state;
    next_accum[i] = accum;
    next_state[i] = state;
  }
};

// Runs over every element of the window, so that it can also copy one that is not in place.
template <typename W>
struct AdvanceWindow {
  const W *abs_max, *last_window;
  const int64_t* iteration;
  int64_t slots, channels;
  W *next_window, *leaving;

  FQ_INLINE void operator()(int64_t i) const {
    // A negative iteration is refused on the CPU; elsewhere it must only stay in bounds.
    const auto slot = static_cast<int64_t>(static_cast<uint64_t>(*iteration) % slots);
    const int64_t channel = i - slot * channels;
    const bool in_slot = channel >= 0 && channel < channels;
    const W old = last_window != nullptr ? last_window[i] : 0;
    if (in_slot) leaving[channel] = old;
    next_window[i] = in_slot && !IsNan(abs_max[channel]) ? abs_max[channel] : old;
  }
};

template <typename W>
struct ChooseWindowRange {
  const W *abs_max, *last_range, *leaving;
  const Key<W>* window_keys;
  W* next_range;

  FQ_INLINE void operator()(int64_t i) const {
    const W last = last_range[i];
    const bool rescans = leaving[i] == last && abs_max[i] < last;
    next_range[i] =
        rescans ? MagnitudeOfKey<W>(window_keys[i], Statistic{}) : Max(last, abs_max[i]);
  }
};

}  // namespace fakequant::FAKEQUANT_BACKEND

#pragma once

// The two steps of a layer's observer: measure a batch, then fold the result into the state.

#include <optional>

#include "kernels/buffer.h"

namespace fakequant::kernels {

enum class Observer { kMovingAverage, kRunningMax, kWindow };

// Float32, and all zeros before the first batch. C is the number of channels, or 1.
struct ObserverState {
  // Shape {C}.
  Buffer range;
  // Shape {C}. Positive once the channel has seen a finite value.
  Buffer count;
  // The weighted sum of a moving average, shape {1, C}, or the window, shape {window_size, C}.
  // A running maximum ignores it.
  Buffer history;
};

// `abs_max` has shape {C}, and receives NaN where there is no finite value.
FAKEQUANT_API void MeasureAbsMax(const Device& device, const Buffer& x, std::optional<int> axis,
                                 const Buffer& abs_max);

// Updates `state` in place, except where abs_max is NaN. `steps` is an int64 count of the earlier
// updates, which the caller advances.
FAKEQUANT_API void Observe(const Device& device, const Buffer& abs_max, Observer observer,
                           double moving_rate, const std::optional<Buffer>& steps,
                           const ObserverState& state);

}  // namespace fakequant::kernels

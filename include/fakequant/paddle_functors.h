#pragma once

// The functors behind Paddle's fake-quantization operators. They need no Paddle.
//
// Context is CPUContext, CUDAContext or HIPContext, and T is float16, bfloat16, float or double.
// A "range" is what Paddle calls a scale: the magnitude that maps to the largest level. It is
// finite and at least 0; any other throws on the CPU, and gives NaN on a GPU. A per-tensor range
// has one element, and a per-channel one has shape {x.shape[axis]}. A negative axis counts from
// the end. `out` has x's shape, and is either x itself or apart from it.

#include <cstdint>
#include <optional>

#include "fakequant/context.h"
#include "fakequant/export.h"
#include "fakequant/format.h"
#include "fakequant/quant_tensor.h"
#include "fakequant/tensor.h"

namespace fakequant {

// Throws what the functors below would throw for these options, for callers that must know before
// they write state. `stores_levels` also requires T to hold every level.
template <typename T>
FAKEQUANT_API void CheckLevelOptions(const LevelOptions& options, bool stores_levels);

struct AbsMaxOptions {
  // The result for values of which none is finite. Pass NaN to feed the two observers below.
  double if_none = 0;
};

// The largest finite magnitude.
template <typename Context, typename T>
struct FAKEQUANT_API FindAbsMaxFunctor {
  void operator()(const Context& context, const TensorView<const T>& x,
                  const TensorView<ScaleType<T>>& abs_max, const AbsMaxOptions& options = {}) const;
};

template <typename Context, typename T>
struct FAKEQUANT_API FindChannelAbsMaxFunctor {
  void operator()(const Context& context, const TensorView<const T>& x, int axis,
                  const TensorView<ScaleType<T>>& abs_max, const AbsMaxOptions& options = {}) const;
};

// All three have one element for each channel.
template <typename S>
struct MovingAverage {
  TensorView<S> accum;
  TensorView<S> state;
  // Optional as an input, required as an output.
  OptionalView<S> range;
};

// state = rate * state + 1; accum = rate * accum + abs_max; range = accum / state.
// Where abs_max is NaN, `next` repeats `last`. Each view of `next` may be that of `last`.
template <typename Context, typename T>
struct FAKEQUANT_API FindMovingAverageAbsMaxFunctor {
  using S = ScaleType<T>;
  void operator()(const Context& context, const TensorView<const S>& abs_max,
                  const MovingAverage<const S>& last, double rate,
                  const MovingAverage<S>& next) const;
};

template <typename S>
struct RangeWindow {
  // Shape {window_size}, or {window_size, channels}. It starts as zeros. As an input it is
  // optional, and stands for zeros if absent.
  OptionalView<S> window;
  // One element for each channel.
  TensorView<S> range;
};

// Slot `iteration` mod window_size receives abs_max. The range is the larger of abs_max and the
// last range or, if the last range has just left the window, the window's maximum.
// Where abs_max is NaN, `next` repeats `last`. Each view of `next` may be that of `last`.
template <typename Context, typename T>
struct FAKEQUANT_API FindRangeAbsMaxFunctor {
  using S = ScaleType<T>;
  void operator()(const Context& context, const TensorView<const S>& abs_max,
                  const RangeWindow<const S>& last, const TensorView<const int64_t>& iteration,
                  const RangeWindow<S>& next) const;
};

// Levels, stored in T. Refuses a format whose levels T cannot hold.
template <typename Context, typename T>
struct FAKEQUANT_API ClipAndFakeQuantFunctor {
  void operator()(const Context& context, const TensorView<const T>& x,
                  const TensorView<const ScaleType<T>>& range, const LevelOptions& options,
                  const TensorView<T>& out) const;
};

// (level * range) / max.
template <typename Context, typename T>
struct FAKEQUANT_API ClipAndFakeQuantDequantFunctor {
  void operator()(const Context& context, const TensorView<const T>& x,
                  const TensorView<const ScaleType<T>>& range, const LevelOptions& options,
                  const TensorView<T>& out) const;
};

template <typename Context, typename T>
struct FAKEQUANT_API ChannelClipAndFakeQuantFunctor {
  void operator()(const Context& context, const TensorView<const T>& x,
                  const TensorView<const ScaleType<T>>& range, int axis,
                  const LevelOptions& options, const TensorView<T>& out) const;
};

template <typename Context, typename T>
struct FAKEQUANT_API ChannelClipFakeQuantDequantFunctor {
  void operator()(const Context& context, const TensorView<const T>& x,
                  const TensorView<const ScaleType<T>>& range, int axis,
                  const LevelOptions& options, const TensorView<T>& out) const;
};

struct AbsMaxQuantOptions {
  LevelOptions levels;
  // Absent for one range for the tensor.
  std::optional<int> axis;
  // If false, `out` receives levels.
  bool dequantize = true;
};

// Finds the abs-max and quantizes with it, in one trip to memory where a channel fits in cache.
template <typename Context, typename T>
struct FAKEQUANT_API AbsMaxFakeQuantFunctor {
  void operator()(const Context& context, const TensorView<const T>& x,
                  const AbsMaxQuantOptions& options, const TensorView<T>& out,
                  const TensorView<ScaleType<T>>& abs_max) const;
};

template <typename S>
struct LevelRanges {
  TensorView<const S> range;
  // Absent for one range for the tensor.
  std::optional<int> axis;
  // One more factor, for the output of a product of two quantized tensors.
  OptionalView<const S> second_range;
  // Finite and positive.
  double max_range = 127;
};

// (level * range) / max_range, or ((level * range) * second_range) / max_range.
template <typename Context, typename T>
struct FAKEQUANT_API DequantizeLevelsFunctor {
  void operator()(const Context& context, const TensorView<const T>& levels,
                  const LevelRanges<ScaleType<T>>& ranges, const TensorView<T>& out) const;
};

}  // namespace fakequant

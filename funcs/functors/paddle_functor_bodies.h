#pragma once

// The bodies of the functors in fakequant/paddle_functors.h, for any backend: see
// funcs/functors/run.h.

#include "fakequant/paddle_functors.h"
#include "funcs/functors/run.h"

namespace fakequant {
namespace FAKEQUANT_BACKEND {

template <typename T, typename Context, typename W = ScaleType<T>>
void FindAbsMax(const Context& context, const TensorView<const T>& x, std::optional<int> axis,
                const TensorView<W>& abs_max, const AbsMaxOptions& options) {
  const DefaultFloatEnvironment environment;
  const Tiling tiling = TileChannels(x.shape, axis);
  CheckShape("abs_max", abs_max.shape, RangeShape(x.shape, axis));
  CheckData("abs_max", abs_max);
  const auto keys = FindKeys(context, CheckData("x", x), tiling);
  ForEachIfAny(context, tiling.groups,
               DecodeAbsMax<W>{keys.data(), static_cast<W>(options.if_none), abs_max.data});
}

template <typename T, typename Context, typename W = ScaleType<T>>
void RunLevels(const Context& context, const TensorView<const T>& x,
               const OptionalView<const ScaleType<T>>& range, const AbsMaxQuantOptions& options,
               const TensorView<T>& out, W* used_range = nullptr) {
  const DefaultFloatEnvironment environment;
  Job<W> job = Planner<W>::Levels({x.shape, kPrecision<T>}, range, options);
  job.scales.used_scale = used_range;
  Attach<T>(context, job, x, out);
  Run<T>(context, job);
}

template <typename W>
W* PerChannel(const char* name, const TensorView<W>& view, int64_t channels) {
  if (view.size() != channels) {
    Fail(name, " must have ", channels, channels == 1 ? " element" : " elements", ", got shape ",
         ShapeText(view.shape));
  }
  return CheckData(name, view);
}

// The number of slots.
template <typename W>
int64_t CheckWindows(const RangeWindow<const W>& last, const RangeWindow<W>& next,
                     int64_t channels) {
  if (!next.window) Fail("the next state needs a window to write to");
  const Shape& shape = next.window->shape;
  if (shape.empty() || shape[0] < 1 || next.window->size() != shape[0] * channels) {
    Fail("window must have shape (window_size, ", channels,
         ") with a window_size of at least 1, got shape ", ShapeText(shape));
  }
  if (last.window) CheckShape("window", last.window->shape, shape);
  CheckData("window", last.window);
  CheckData("the next window", next.window);
  return shape[0];
}

}  // namespace FAKEQUANT_BACKEND

template <typename Context, typename T>
void FindAbsMaxFunctor<Context, T>::operator()(const Context& context, const TensorView<const T>& x,
                                               const TensorView<ScaleType<T>>& abs_max,
                                               const AbsMaxOptions& options) const {
  FAKEQUANT_BACKEND::FindAbsMax(context, x, std::nullopt, abs_max, options);
}

template <typename Context, typename T>
void FindChannelAbsMaxFunctor<Context, T>::operator()(const Context& context,
                                                      const TensorView<const T>& x, int axis,
                                                      const TensorView<ScaleType<T>>& abs_max,
                                                      const AbsMaxOptions& options) const {
  FAKEQUANT_BACKEND::FindAbsMax(context, x, axis, abs_max, options);
}

template <typename Context, typename T>
void FindMovingAverageAbsMaxFunctor<Context, T>::operator()(const Context& context,
                                                            const TensorView<const S>& abs_max,
                                                            const MovingAverage<const S>& last,
                                                            double rate,
                                                            const MovingAverage<S>& next) const {
  using namespace FAKEQUANT_BACKEND;  // NOLINT(google-build-using-namespace)
  const DefaultFloatEnvironment environment;
  if (!(rate >= 0 && rate <= 1)) Fail("moving_rate must be from 0 to 1, got ", rate);
  if (!next.range) Fail("the next state needs a range to write to");
  const int64_t count = abs_max.size();
  ForEachIfAny(
      context, count,
      UpdateMovingAverage<S>{CheckData("abs_max", abs_max), PerChannel("accum", last.accum, count),
                             PerChannel("state", last.state, count),
                             last.range ? PerChannel("range", *last.range, count) : nullptr,
                             static_cast<S>(rate), PerChannel("the next accum", next.accum, count),
                             PerChannel("the next state", next.state, count),
                             PerChannel("the next range", *next.range, count)});
}

template <typename Context, typename T>
void FindRangeAbsMaxFunctor<Context, T>::operator()(const Context& context,
                                                    const TensorView<const S>& abs_max,
                                                    const RangeWindow<const S>& last,
                                                    const TensorView<const int64_t>& iteration,
                                                    const RangeWindow<S>& next) const {
  using namespace FAKEQUANT_BACKEND;  // NOLINT(google-build-using-namespace)
  const DefaultFloatEnvironment environment;
  const int64_t channels = abs_max.size();
  const int64_t slots = CheckWindows(last, next, channels);
  const S* const last_range = PerChannel("range", last.range, channels);
  S* const next_range = PerChannel("the next range", next.range, channels);
  CheckShape("iteration", iteration.shape, {});
  CheckData("iteration", iteration);
  CheckData("abs_max", abs_max);
  if (kOnHost<Context> && *iteration.data < 0) {
    Fail("iteration must be at least 0, got ", *iteration.data);
  }
  if (channels == 0) return;

  const ScratchArray<S> leaving(context, channels);
  ForEach(context, slots * channels,
          AdvanceWindow<S>{abs_max.data, last.window ? last.window->data : nullptr, iteration.data,
                           slots, channels, next.window->data, leaving.data()});
  // Always rescanning costs less than asking a device whether it is needed.
  const auto keys = FindKeys<S>(context, next.window->data, TileChannels({slots, channels}, 1));
  ForEach(context, channels,
          ChooseWindowRange<S>{abs_max.data, last_range, leaving.data(), keys.data(), next_range});
}

template <typename Context, typename T>
void ClipAndFakeQuantFunctor<Context, T>::operator()(const Context& context,
                                                     const TensorView<const T>& x,
                                                     const TensorView<const ScaleType<T>>& range,
                                                     const LevelOptions& options,
                                                     const TensorView<T>& out) const {
  FAKEQUANT_BACKEND::RunLevels(context, x, range, {options, std::nullopt, false}, out);
}

template <typename Context, typename T>
void ClipAndFakeQuantDequantFunctor<Context, T>::operator()(
    const Context& context, const TensorView<const T>& x,
    const TensorView<const ScaleType<T>>& range, const LevelOptions& options,
    const TensorView<T>& out) const {
  FAKEQUANT_BACKEND::RunLevels(context, x, range, {options, std::nullopt, true}, out);
}

template <typename Context, typename T>
void ChannelClipAndFakeQuantFunctor<Context, T>::operator()(
    const Context& context, const TensorView<const T>& x,
    const TensorView<const ScaleType<T>>& range, int axis, const LevelOptions& options,
    const TensorView<T>& out) const {
  FAKEQUANT_BACKEND::RunLevels(context, x, range, {options, axis, false}, out);
}

template <typename Context, typename T>
void ChannelClipFakeQuantDequantFunctor<Context, T>::operator()(
    const Context& context, const TensorView<const T>& x,
    const TensorView<const ScaleType<T>>& range, int axis, const LevelOptions& options,
    const TensorView<T>& out) const {
  FAKEQUANT_BACKEND::RunLevels(context, x, range, {options, axis, true}, out);
}

template <typename Context, typename T>
void AbsMaxFakeQuantFunctor<Context, T>::operator()(const Context& context,
                                                    const TensorView<const T>& x,
                                                    const AbsMaxQuantOptions& options,
                                                    const TensorView<T>& out,
                                                    const TensorView<ScaleType<T>>& abs_max) const {
  internal::CheckShape("abs_max", abs_max.shape, internal::RangeShape(x.shape, options.axis));
  FAKEQUANT_BACKEND::RunLevels(context, x, std::nullopt, options, out,
                               internal::CheckData("abs_max", abs_max));
}

template <typename Context, typename T>
void DequantizeLevelsFunctor<Context, T>::operator()(const Context& context,
                                                     const TensorView<const T>& levels,
                                                     const LevelRanges<ScaleType<T>>& ranges,
                                                     const TensorView<T>& out) const {
  using namespace FAKEQUANT_BACKEND;  // NOLINT(google-build-using-namespace)
  const DefaultFloatEnvironment environment;
  auto job = Planner<ScaleType<T>>::DequantizeLevels({levels.shape, kPrecision<T>}, ranges);
  Attach<T>(context, job, levels, out);
  Run<T>(context, job);
}

}  // namespace fakequant

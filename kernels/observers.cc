#include "kernels/observers.h"

#include <variant>

#include "core/text.h"
#include "fakequant/paddle_functors.h"
#include "kernels/paddle_arguments.h"

namespace fakequant::kernels {

void MeasureAbsMax(const Device& device, const Buffer& x, std::optional<int> axis,
                   const Buffer& abs_max) {
  const int64_t channels = axis ? ChannelCount("axis", *axis, x.shape) : 1;
  Dispatch(device, "x", x.dtype, [&](const auto& context, auto tag) {
    using T = decltype(tag);
    FindAbsMax(context, View<const T>("x", x), axis,
               Row<ScaleType<T>>("abs_max", abs_max, channels), kNanIfNone);
  });
}

void Observe(const Device& device, const Buffer& abs_max, Observer observer, double moving_rate,
             const std::optional<Buffer>& steps, const ObserverState& state) {
  const int64_t channels = ElementCount(state.range.shape);
  if (ElementCount(abs_max.shape) != channels) {
    internal::Fail("x must have the ", channels, " channels that the observer has seen, got ",
                   ElementCount(abs_max.shape));
  }
  const auto latest = Row<const float>("abs_max", abs_max, channels);
  const auto range = Row<float>("range", state.range, channels);
  const auto count = Row<float>("count", state.count, channels);
  const auto history = View<float>("history", state.history);
  if (history.shape.size() != 2 || history.shape[0] < 1 || history.shape[1] != channels) {
    internal::Fail("history must have one or more rows of ", channels, " channels, got shape ",
                   internal::ShapeText(history.shape));
  }
  const TensorView<float> first_row(history.data, {channels});

  std::visit(
      [&](const auto& context) {
        if (observer == Observer::kMovingAverage) {
          Call<FindMovingAverageAbsMaxFunctor, float>(
              context, latest, MovingAverage<const float>{first_row, count, range}, moving_rate,
              MovingAverage<float>{first_row, count, range});
          return;
        }
        const ScratchRow<float> unused(context, channels);
        RangeWindow<const float> last{history, range};
        RangeWindow<float> next{history, range};
        if (observer == Observer::kRunningMax) {
          // With no earlier window, nothing ever leaves it.
          last.window.reset();
          next.window.emplace(unused.view.data, Shape{1, channels});
        }
        Call<FindRangeAbsMaxFunctor, float>(context, latest, last,
                                            Row<const int64_t>("steps", steps, 1), next);
        // An average at rate 0 sets `count` to 1 wherever there was a finite value. Its sum starts
        // from `range` only because that is known to be finite.
        const ScratchRow<float> mean(context, channels);
        Call<FindMovingAverageAbsMaxFunctor, float>(
            context, latest, MovingAverage<const float>{range, count, range}, 0.0,
            MovingAverage<float>{unused.view, count, mean.view});
      },
      device);
}

}  // namespace fakequant::kernels

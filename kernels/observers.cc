#include "kernels/observers.h"

#include <charconv>
#include <variant>

#include "core/float_environment.h"
#include "core/text.h"

namespace fakequant::kernels {
namespace {

internal::ObserverState Views(const StateBuffers& state) {
  return {View<float>("range", state.range), View<float>("count", state.count),
          View<float>("history", state.history), View<float>("pending", state.pending),
          View<float>("share", state.share)};
}

}  // namespace

ObserverRule ParseObserver(std::string_view text) {
  static const std::vector<std::string> names = [] {
    std::vector<std::string> all;
    for (const auto& each : internal::kObservers) all.emplace_back(each.name);
    return all;
  }();
  const size_t colon = text.find(':');
  const int index = internal::IndexOfName("observer", text.substr(0, colon), names);
  ObserverRule rule{static_cast<internal::Observer>(index)};
  if (colon == std::string_view::npos) return rule;
  // from_chars follows the rounding mode.
  const internal::DefaultFloatEnvironment environment;
  const char* end = text.data() + text.size();
  const auto [stop, error] = std::from_chars(text.data() + colon + 1, end, rule.moving_rate);
  if (error != std::errc() || stop != end) {
    internal::Fail("moving_rate must be a number, got '", text.substr(colon + 1), "'");
  }
  return rule;
}

ObserverMode ParseObserverMode(std::string_view name) {
  static const std::vector<std::string> names = {"store", "defer", "evaluate"};
  return static_cast<ObserverMode>(internal::IndexOfName("mode", name, names));
}

void Observe(const Device& device, const Buffer& x, const Scheme& scheme, const ObserverRule& rule,
             ObserverMode mode, const StateBuffers& state, const Buffer& first,
             const Buffer& zero_point, const std::optional<Buffer>& sample) {
  Dispatch(device, "x", x.dtype, [&](const auto& context, auto type) {
    using T = decltype(type);
    using S = ScaleType<T>;
    const TensorView<S> scales = View<S>("scales", first);
    Call<internal::ObserveFunctor, T>(
        context, View<const T>("x", x), scheme, rule, mode, Views(state),
        Scales<S>{scales, scales, View<S>("zero_point", zero_point), scales},
        View<int64_t>("sample", sample));
  });
}

void Recall(const Device& device, const Buffer& x, const Scheme& scheme, const ObserverRule& rule,
            const StateBuffers& state, const Buffer& out, const std::optional<Buffer>& mask) {
  Dispatch(device, "x", x.dtype, [&](const auto& context, auto type) {
    using T = decltype(type);
    QuantizeOptions<ScaleType<T>> options;
    options.mask = View<uint8_t>("mask", mask);
    Call<internal::RecallFunctor, T>(context, View<const T>("x", x), scheme, rule, Views(state),
                                     options, View<T>("out", out));
  });
}

void Fold(const Device& device, const Buffer& extremes, const ObserverRule& rule,
          const StateBuffers& state) {
  std::visit(
      [&](const auto& context) {
        internal::FoldFunctor<std::decay_t<decltype(context)>>()(
            context, View<const float>("extremes", extremes), rule, Views(state));
      },
      device);
}

}  // namespace fakequant::kernels

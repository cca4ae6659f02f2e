#include "kernels/observers.h"

#include <variant>

#include "core/text.h"

namespace fakequant::kernels {
namespace {

internal::ObserverState Views(const StateBuffers& state) {
  return {View<float>("range", state.range), View<float>("count", state.count),
          View<float>("history", state.history), View<float>("pending", state.pending),
          View<float>("share", state.share)};
}

}  // namespace

Observer ParseObserver(std::string_view name) {
  static const std::vector<std::string> names = [] {
    std::vector<std::string> all;
    for (const auto& each : internal::kObservers) all.emplace_back(each.name);
    return all;
  }();
  return static_cast<Observer>(internal::IndexOfName("observer", name, names));
}

ObserverMode ParseObserverMode(std::string_view name) {
  static const std::vector<std::string> names = {"store", "defer", "evaluate"};
  return static_cast<ObserverMode>(internal::IndexOfName("mode", name, names));
}

void Observe(const Device& device, const Buffer& x, const Scheme& scheme, Observer observer,
             ObserverMode mode, const StateBuffers& state, const Buffer& first,
             const Buffer& zero_point) {
  Dispatch(device, "x", x.dtype, [&](const auto& context, auto type) {
    using T = decltype(type);
    using S = ScaleType<T>;
    const TensorView<S> scales = View<S>("scales", first);
    Call<internal::ObserveFunctor, T>(
        context, View<const T>("x", x), scheme, observer, mode, Views(state),
        Scales<S>{scales, scales, View<S>("zero_point", zero_point), scales});
  });
}

void Fold(const Device& device, const Buffer& extremes, Observer observer,
          const StateBuffers& state) {
  std::visit(
      [&](const auto& context) {
        internal::FoldFunctor<std::decay_t<decltype(context)>>()(
            context, View<const float>("extremes", extremes), observer, Views(state));
      },
      device);
}

}  // namespace fakequant::kernels

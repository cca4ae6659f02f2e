#pragma once

// A layer's observer, as every framework calls it: see funcs/observer/observer.h.

#include <optional>
#include <string_view>

#include "funcs/observer/observer.h"
#include "kernels/general.h"

namespace fakequant::kernels {

using internal::ObserverMode;
using internal::ObserverRule;

// A name, which a moving rate may follow, as in "moving_average:0.99".
FAKEQUANT_API ObserverRule ParseObserver(std::string_view text);
FAKEQUANT_API ObserverMode ParseObserverMode(std::string_view name);

struct StateBuffers {
  Buffer range, count, history, pending;
  std::optional<Buffer> share;
};

// `first` receives the range, the scale or the tensor's scale, whichever the scheme is given.
// `zero_point` counts only if the scheme is asymmetric.
FAKEQUANT_API void Observe(const Device& device, const Buffer& x, const Scheme& scheme,
                           const ObserverRule& rule, ObserverMode mode, const StateBuffers& state,
                           const Buffer& first, const Buffer& zero_point,
                           const std::optional<Buffer>& sample);

FAKEQUANT_API void Recall(const Device& device, const Buffer& x, const Scheme& scheme,
                          const ObserverRule& rule, const StateBuffers& state, const Buffer& out,
                          const std::optional<Buffer>& mask);

FAKEQUANT_API void Fold(const Device& device, const Buffer& extremes, const ObserverRule& rule,
                        const StateBuffers& state);

}  // namespace fakequant::kernels

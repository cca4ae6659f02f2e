#pragma once

// The smallest evenly spaced grid that covers a range and holds 0. V's lanes are doubles.

#include "fakequant/detail/lane.h"

namespace fakequant::FAKEQUANT_BACKEND {

template <typename V>
struct Cover {
  V step;
  // How many of the steps lie below 0.
  V steps_below;
};

// Has the sign of a * m - b * n, exactly. Equal rounded products are settled by their errors.
template <typename V>
FQ_INLINE V CompareProducts(V a, V m, V b, V n) {
  using L = Lane<V>;
  const V left = a * m;
  const V right = b * n;
  V difference = left - right;
  if (!L::AnyAbove(left == right ? left : Splat<V>(0), Splat<V>(0))) return difference;
  for (int i = 0; i < L::kSize; ++i) {
    const double both = L::Get(left, i);
    if (both != L::Get(right, i)) continue;
    L::Set(difference, i,
           __builtin_fma(L::Get(a, i), L::Get(m, i), -both) -
               __builtin_fma(L::Get(b, i), L::Get(n, i), -both));
  }
  return difference;
}

// Covers [-below, above] with `steps` steps. Both magnitudes are finite.
template <typename V>
FQ_INLINE Cover<V> SolveCover(V below, V above, double steps) {
  // Only the ratio decides the split, so move both where no product overflows or underflows.
  const V larger = Max(below, above);
  const V factor = larger > 0x1p500    ? Splat<V>(0x1p-500)
                   : larger < 0x1p-500 ? Splat<V>(0x1p500)
                                       : Splat<V>(1);
  const V a = below * factor;
  const V b = above * factor;
  // With k steps below 0 the step is max(a / k, b / (steps - k)). The first term falls and the
  // second rises, so the best k is on one side or the other of where they cross.
  V k = ClampTo(Lane<V>::Floor(a * steps / (a + b)), 1, steps - 1);
  k = CompareProducts(a, steps - k - 1, b, k) > 0 ? k + 1 : k;
  // A side with nothing on it gets no steps.
  k = below == 0 ? Splat<V>(0) : above == 0 ? Splat<V>(steps) : k;
  return {Max(below / Max(k, Splat<V>(1)), above / Max(steps - k, Splat<V>(1))), k};
}

}  // namespace fakequant::FAKEQUANT_BACKEND

#pragma once

// The smallest evenly spaced grid that covers a range and holds 0.

#include "funcs/lane.h"

namespace fakequant::FAKEQUANT_BACKEND {

struct Cover {
  double step;
  // How many of the steps lie below 0.
  double steps_below;
};

// Whether a * m <= b * n, exactly. Equal rounded products are settled by their rounding errors.
FQ_INLINE bool ProductAtMost(double a, double m, double b, double n) {
  const double left = a * m;
  const double right = b * n;
  if (left != right) return left < right;
  return __builtin_fma(a, m, -left) <= __builtin_fma(b, n, -right);
}

// Covers [-below, above] with `steps` steps. Both magnitudes are finite.
FQ_INLINE Cover SolveCover(double below, double above, double steps) {
  if (below == 0) return {above / steps, 0};
  if (above == 0) return {below / steps, steps};
  // Only the ratio decides the split, so move both where no product overflows or underflows.
  const double larger = Max(below, above);
  const double factor = larger > 0x1p500 ? 0x1p-500 : larger < 0x1p-500 ? 0x1p500 : 1;
  const double a = below * factor;
  const double b = above * factor;
  // With k steps below 0 the step is max(a / k, b / (steps - k)). The first term falls and the
  // second rises, so the best k is on one side or the other of where they cross.
  double k = Clamp(Lane<double>::Floor(a * steps / (a + b)), 1.0, steps - 1);
  if (k < steps - 1 && !ProductAtMost(a, steps - k - 1, b, k)) k += 1;
  return {Max(below / k, above / (steps - k)), k};
}

}  // namespace fakequant::FAKEQUANT_BACKEND

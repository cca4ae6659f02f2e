#pragma once

// What a scheme does to a tensor, for the package's `analyze`. It runs on the CPU only.

#include <cstdint>
#include <vector>

#include "kernels/general.h"

namespace fakequant::kernels {

// Over the finite values of x. No result depends on the number of threads.
struct ErrorSums {
  // The natural logarithms of the sums of x^2 and of (x - y)^2, which a double may not hold.
  double log_signal, log_noise;
  int64_t finite, clipped, flushed;
};

// y is what FakeQuantize gives with computed scales and seed 0, but 0 where it gives NaN.
// `scratch` has x's dtype and shape, and lies apart from it.
FAKEQUANT_API ErrorSums MeasureError(const Buffer& x, const Scheme& scheme, const Buffer& scratch);

// Equal bins from `low` to `high`. The outer two also take what lies beyond them.
struct Bins {
  double low, high;
  int count;
  // Whether they hold log2 of the magnitude, in place of the value.
  bool logarithmic;
};

// A histogram of x / scale + zero_point, each value with its own group's, which is where the value
// lies on the format's grid. `scales` are those that Quantize wrote. Zeros are left out.
FAKEQUANT_API std::vector<int64_t> CountOnGrid(const Buffer& x, const Scheme& scheme,
                                               const ScaleBuffers& scales, const Bins& bins);

}  // namespace fakequant::kernels

#pragma once

// Choosing a scheme's ranges from sample data. NaN and inf are left out everywhere.

#include <cstdint>
#include <optional>

#include "fakequant/context.h"
#include "fakequant/export.h"
#include "fakequant/scheme.h"
#include "fakequant/tensor.h"

namespace fakequant {

enum class CalibrationMethod {
  kAbsMax,      // Or the mean magnitude, under ScaleRule::kMean.
  kPercentile,  // Of the magnitudes or, if the scheme is asymmetric, of each tail.
  kMse,         // The least squared error in the scheme's own format.
  kKl,          // The least KL divergence, for symmetric integers of up to 8 bits.
};

// A scheme with one scale for the tensor or for each channel, or with a tensor scale, and how to
// choose its ranges.
struct FAKEQUANT_API Calibration {
  Scheme scheme;
  CalibrationMethod method = CalibrationMethod::kAbsMax;
  // For kPercentile: above 0 and at most 100.
  double percentile = 99.99;

  // Throws InvalidArgument if the fields do not go together.
  void Check() const;

  // The shape of the histograms for tensors of this shape: a row for each range. They start as
  // zeros, and what the cells mean is private to this version of the library.
  Shape HistogramShape(const Shape& shape) const;
};

// Adds x to the histograms. They are the same on every context, however the data is cut or ordered.
template <typename Context, typename T>
struct FAKEQUANT_API HistogramFunctor {
  void operator()(const Context& context, const TensorView<const T>& x,
                  const Calibration& calibration, const TensorView<int64_t>& histograms) const;
};

// Adds what `from` has counted to `into`. Both are in host memory.
FAKEQUANT_API void MergeHistograms(const Calibration& calibration,
                                   const TensorView<const int64_t>& from,
                                   const TensorView<int64_t>& into);

// Writes the bounds that the method picks, low <= 0 <= high, for each row of histograms in host
// memory. A symmetric scheme's `range` is `high`. Throws if no row has seen a finite value.
// Returns whether any of the values was a double; if not, float holds the bounds' range.
FAKEQUANT_API bool SearchHistograms(const Calibration& calibration,
                                    const TensorView<const int64_t>& histograms,
                                    const TensorView<double>& low, const TensorView<double>& high);

}  // namespace fakequant

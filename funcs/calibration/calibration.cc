// What each method needs of a histogram, and the functions on histograms in host memory.

#include "fakequant/calibration.h"

#include <algorithm>
#include <optional>

#include "core/checks.h"
#include "core/float_environment.h"
#include "core/thread_pool.h"
#include "funcs/calibration/rank.h"
#include "funcs/calibration/search.h"
#include "funcs/plan/grid.h"

namespace fakequant {

using namespace internal;  // NOLINT(google-build-using-namespace)

namespace {

// Whether the method stands for what the scheme's own rule finds, and that is a mean.
bool Averages(const Calibration& calibration) {
  return calibration.method == CalibrationMethod::kAbsMax &&
         calibration.scheme.scale_rule == ScaleRule::kMean;
}

bool ClipsNegatives(const Scheme& scheme) {
  return scheme.symmetric && !scheme.format.is_signed() && !scheme.has_tensor_scale();
}

Binning BinningOf(const Calibration& calibration, const char* name, const Shape& histograms) {
  const int64_t channels = histograms.empty() ? 0 : histograms[0];
  const Binning binning = ChooseBinning(calibration, channels);
  CheckShape(name, histograms, {channels, binning.width});
  return binning;
}

Extent Search(const Calibration& calibration, const Histogram& histogram,
              const std::optional<MseSearch>& mse) {
  const Extent extremes = {histogram.extreme(1), histogram.extreme(0)};
  if (extremes.below == 0 && extremes.above == 0) return extremes;
  if (mse) return (*mse)(histogram);
  if (Averages(calibration)) return {0, SearchMean(histogram)};
  if (calibration.method == CalibrationMethod::kAbsMax) return extremes;
  if (calibration.method == CalibrationMethod::kKl) {
    return {0, SearchKl(histogram, static_cast<int>(calibration.scheme.format.max()) + 1)};
  }
  const auto tail = [&](int side) {
    return side < histogram.sides() ? SearchPercentile(histogram, side, calibration.percentile) : 0;
  };
  const Extent tails = {tail(1), tail(0)};
  // In sparse data, such as one-hot rows, even the tails are zeros, and that range would erase it.
  const bool erases = calibration.percentile > 50 && tails.below == 0 && tails.above == 0;
  return erases ? extremes : tails;
}

}  // namespace

std::optional<int> internal::ChannelAxis(const Scheme& scheme) {
  return scheme.has_tensor_scale() ? std::nullopt : scheme.axis;
}

Binning internal::ChooseBinning(const Calibration& calibration, int64_t channels) {
  calibration.Check();
  const CalibrationMethod method = calibration.method;
  // A format's two sides may differ, by a code or by the direction of rounding.
  const bool apart = !calibration.scheme.symmetric || method == CalibrationMethod::kMse;
  const Signs signs = ClipsNegatives(calibration.scheme) ? Signs::kPositive
                      : apart                            ? Signs::kApart
                                                         : Signs::kIgnored;
  const auto with = [&](int bits, int64_t octaves) {
    const int bins = static_cast<int>(octaves) << bits;
    return Binning{signs, bits, bins, kTopBinCell + (signs == Signs::kApart ? 2 : 1) * bins};
  };
  if (method == CalibrationMethod::kAbsMax && !Averages(calibration))
    return {signs, 0, 0, kZeroCell};
  if (method == CalibrationMethod::kKl) return with(11, 1);
  // Squared error comes from the large values, and needs bins finer than the levels.
  if (method == CalibrationMethod::kMse) return with(7, 8);
  // The middle of a bin is within 0.8% of all of it. A few channels can afford to span float32.
  return with(6, std::clamp<int64_t>(4096 / std::max<int64_t>(channels, 1), 32, 280));
}

void Calibration::Check() const {
  scheme.Check();
  const auto refuse = [&](bool condition, const char* message) {
    if (condition) Fail(message, " (the scheme is '", scheme.ToString(), "')");
  };
  const bool two_levels = scheme.has_tensor_scale();
  refuse(!two_levels && !scheme.block.empty(),
         "a block's scale is computed from that block on every call, so there is nothing to "
         "calibrate");
  refuse(!two_levels && scheme.axis_role != AxisRole::kIndex,
         "a named axis needs a layer to resolve it; give the axis's number");
  refuse(two_levels && method == CalibrationMethod::kMse,
         "method 'mse' cannot choose a tensor scale, since the error depends on each block's own "
         "scale; use 'abs_max' or 'percentile'");
  const bool small_integer = scheme.format.is_integer() && scheme.format.bits() <= 8;
  refuse(method == CalibrationMethod::kKl && (two_levels || !scheme.symmetric || !small_integer),
         "method 'kl' needs a symmetric integer scheme of up to 8 bits, with no tensor scale");
  const bool clips = method == CalibrationMethod::kPercentile || method == CalibrationMethod::kKl;
  refuse(clips && scheme.scale_rule == ScaleRule::kMean,
         "methods 'percentile' and 'kl' choose where to clip, which is not the mean magnitude "
         "that this scheme needs; use 'abs_max' or 'mse'");
  if (method == CalibrationMethod::kPercentile) host::CheckPercentile(percentile);
}

Shape Calibration::HistogramShape(const Shape& shape) const {
  const std::optional<int> axis = ChannelAxis(scheme);
  const int64_t channels = axis ? shape[ResolveAxis(*axis, shape)] : 1;
  return {channels, ChooseBinning(*this, channels).width};
}

void MergeHistograms(const Calibration& calibration, const TensorView<const int64_t>& from,
                     const TensorView<int64_t>& into) {
  const DefaultFloatEnvironment environment;
  const Binning binning = BinningOf(calibration, "into", into.shape);
  CheckShape("from", from.shape, into.shape);
  CheckData("from", from);
  CheckData("into", into);
  for (int64_t channel = 0; channel < into.shape[0]; ++channel) {
    const int64_t* const source = from.data + channel * binning.width;
    int64_t* const row = into.data + channel * binning.width;
    host::WidenRow(row, binning, source[kHighCell], source[kLowCell], source[kSeenCell]);
    if (binning.bins == 0) continue;
    for (const int cell : {kZeroCell, kNonFiniteCell}) row[cell] += source[cell];
    const int doublings = host::LimitOf(row[kHighCell], row[kLowCell]) -
                          host::LimitOf(source[kHighCell], source[kLowCell]);
    host::ForEachMove(binning, std::max(doublings, 0),
                      [&](int cell, int moved) { row[moved] += source[cell]; });
  }
}

bool SearchHistograms(const Calibration& calibration, const TensorView<const int64_t>& histograms,
                      const TensorView<double>& low, const TensorView<double>& high) {
  const DefaultFloatEnvironment environment;
  const Binning binning = BinningOf(calibration, "histograms", histograms.shape);
  const int64_t channels = histograms.shape[0];
  CheckShape("low", {low.size()}, {channels});
  CheckShape("high", {high.size()}, {channels});
  CheckData("histograms", histograms);
  CheckData("low", low);
  CheckData("high", high);
  const auto row = [&](int64_t channel) { return histograms.data + channel * binning.width; };
  int64_t seen = 0;
  for (int64_t i = 0; i < channels; ++i) seen = std::max(seen, row(i)[kSeenCell]);
  if (seen == 0) Fail("there is no data to calibrate on: no finite value has been seen");
  const bool wide = seen == sizeof(double);

  const Scheme& scheme = calibration.scheme;
  std::optional<MseSearch> mse;
  if (calibration.method == CalibrationMethod::kMse) {
    mse.emplace(scheme, binning, wide ? kPrecision<double>.max : kPrecision<float>.max);
  }
  ParallelFor(channels, binning.bins > 0 ? channels : 1, [&](int64_t i) {
    const Extent extent = Search(calibration, Histogram(row(i), binning), mse);
    const double below = ClipsNegatives(scheme) ? 0
                         : scheme.symmetric     ? extent.above
                                                : extent.below;
    low.data[i] = 0 - below;  // Never -0.
    high.data[i] = extent.above;
  });
  return wide;
}

}  // namespace fakequant

// The search for the range with the least squared error.
//
// With only the level 0, the error is the sum of squares. Adding level b above level a changes it
// by (x - b)^2 - (x - a)^2 for each x that rounds up. That is linear in x, so the count and the sum
// of the values beyond a threshold give it, and a candidate costs one look-up for each level.

#include <algorithm>
#include <vector>

#include "funcs/calibration/search.h"
#include "funcs/math/scales.h"
#include "funcs/plan/grid.h"
#include "funcs/plan/plan.h"

namespace fakequant::internal {
namespace {

constexpr int kCandidatesPerOctave = 256;
constexpr int kMostOctavesDown = 16;
// The bins cannot tell finer levels apart.
constexpr int kMostIntegerBits = 10;
constexpr int kMostMantissaBits = 5;
constexpr double kLeastLevelRatio = 0x1p-20;

// Sums over the values x beyond a threshold t: of 1, x - t and (x - t)^2.
struct Tail {
  double count, excess, squares;

  // Lowers the threshold, across `added` values that are spread evenly.
  Tail Lowered(double by, double added) const {
    return {count + added, excess + by * (count + added / 2),
            squares + by * (2 * excess + by * (count + added / 3))};
  }
};

// One sign's magnitudes. Those of the top bin lie at the extreme, which is known exactly, and where
// saturated and constant data pile up. Every other bin's are spread evenly.
class Side {
 public:
  Side(const Histogram& histogram, int side, const std::vector<double>& edges)
      : histogram_(histogram), largest_(histogram.FromData(histogram.extreme(side))) {
    if (largest_ == 0) return;
    const int top = histogram.BinOf(largest_);
    bins_.resize(top + 1);
    bins_[top] = {largest_, 0, {static_cast<double>(histogram.count(side, top)), 0, 0}};
    for (int bin = top - 1; bin >= 0; --bin) {
      const Bin& above = bins_[bin + 1];
      const double upper = edges[bin + 1];
      const auto count = static_cast<double>(histogram.count(side, bin));
      bins_[bin] = {upper, count / (upper - edges[bin]), above.Beyond(upper)};
    }
  }

  double largest() const { return largest_; }

  Tail Beyond(double threshold) const {
    if (threshold >= largest_ || bins_.empty()) return {};
    if (threshold < 0) return bins_[0].Beyond(0).Lowered(-threshold, 0);
    return bins_[threshold > 0 ? histogram_.BinOf(threshold) : 0].Beyond(threshold);
  }

  // errors[k] becomes the squared error if levels[k] is the highest.
  void FindErrors(double step, const std::vector<double>& levels,
                  const std::vector<double>& thresholds, double fineness,
                  std::vector<double>& errors) const {
    errors.resize(levels.size());
    const double share = 1.0 / static_cast<double>(thresholds.size());
    // The first level is 0, but for a code book's.
    double error = errors[0] = Beyond(0).Lowered(-levels[0] * step, 0).squares;
    for (size_t k = 1; k < levels.size(); ++k) {
      const double lower = levels[k - 1] * step;
      const double gap = levels[k] * step - lower;
      for (const double fraction : thresholds) {
        const Tail up = Beyond(lower + fraction * gap);
        error -= share * gap * (2 * up.excess + (2 * fraction - 1) * gap * up.count);
      }
      const double clipped = fineness < 1 ? Beyond(lower + gap).squares : 0;
      errors[k] = clipped + fineness * (error - clipped);
    }
  }

 private:
  struct Bin {
    double upper, density;
    Tail tail;

    Tail Beyond(double threshold) const {
      return tail.Lowered(upper - threshold, density * (upper - threshold));
    }
  };

  const Histogram& histogram_;
  double largest_;
  std::vector<Bin> bins_;
};

// Every 2^dropped-th magnitude of the format below `top`, and `top` itself.
std::vector<double> Levels(const Format& format, double top, int dropped) {
  std::vector<double> levels = {0};
  double level = std::ldexp(1, dropped);
  Precision coarse = PrecisionOf(format);
  coarse.mantissa_bits -= dropped;
  if (!format.is_integer()) {
    level = std::max(SpacingAt(0, coarse), std::ldexp(kLeastLevelRatio, std::ilogb(top)));
  }
  while (level < top) {
    levels.push_back(level);
    level += format.is_integer() ? levels[1] : SpacingAt(level, coarse);
  }
  if (top > 0) levels.push_back(top);
  return levels;
}

std::vector<double> Thresholds(Rounding rounding, double directed) {
  if (rounding == Rounding::kNearestEven) return {0.5};
  // The error is quadratic in a uniform threshold, so Gauss's two points give its mean.
  if (rounding == Rounding::kStochastic) return {0.5 - std::sqrt(3) / 6, 0.5 + std::sqrt(3) / 6};
  return {directed};
}

}  // namespace

MseSearch::MseSearch(const Scheme& scheme, const Binning& binning, double most)
    : scheme_(scheme), most_(most) {
  scheme_.axis.reset();
  const Job<double> job = Planner<double>::FakeQuantize({{}, kPrecision<double>}, scheme_, {});
  plan_ = job.scales;
  const Format& format = scheme.format;
  const int dropped = std::max(0, format.is_integer() ? format.bits() - kMostIntegerBits
                                                      : format.mantissa_bits() - kMostMantissaBits);
  fineness_ = std::ldexp(1, -2 * dropped);
  const double steps = format.max() - format.min();
  for (const double value : format.values()) {
    levels_[0].push_back(value);
    levels_[1].insert(levels_[1].begin(), -value);
  }
  if (!format.is_code_book()) {
    levels_[0] = Levels(format, scheme.symmetric ? format.max() : steps, dropped);
    levels_[1] = Levels(format, scheme.symmetric ? -format.min() : steps, dropped);
  }
  thresholds_[0] = Thresholds(scheme.rounding, job.element.grid.positive_threshold);
  thresholds_[1] = Thresholds(scheme.rounding, job.element.grid.negative_threshold);
  for (int bin = 0; bin <= binning.bins; ++bin) edges_.push_back(LowerEdge(bin, binning));
}

Extent MseSearch::operator()(const Histogram& histogram) const {
  const Side sides[] = {{histogram, 0, edges_}, {histogram, 1, edges_}};
  const bool symmetric = scheme_.symmetric;
  const double steps = symmetric ? plan_.range_level : levels_[0].back();
  // What becomes of a zero, which a code book may lack.
  double nearest = HUGE_VAL;
  for (const double level : levels_[0]) nearest = std::min(nearest, std::abs(level));
  const double zeros_error = static_cast<double>(histogram.zeros()) * nearest * nearest;
  // A candidate is the range or, for an asymmetric scheme, the step.
  const double covering =
      symmetric ? std::max(histogram.extreme(0), histogram.extreme(1))
                : host::SolveCover(histogram.extreme(1), histogram.extreme(0), steps).step;
  const double squares = sides[0].Beyond(0).squares + sides[1].Beyond(0).squares;

  Extent best = {histogram.extreme(1), symmetric ? covering : histogram.extreme(0)};
  double least = HUGE_VAL;
  std::vector<double> errors[2];
  // Takes the candidate if it gains this share of the error. Returns what clipping alone costs it.
  const auto attempt = [&](int index, double gain) {
    const double candidate =
        covering * std::exp2(static_cast<double>(index) / kCandidatesPerOctave);
    const double step = histogram.FromData(
        plan_.method == ScaleMethod::kPowerOfTwo
            ? host::PowerOfTwoScale(candidate, plan_)
            : host::IntoScaleFormat(symmetric ? candidate / steps : candidate, plan_));
    for (const int side : {0, 1}) {
      sides[side].FindErrors(step, levels_[side], thresholds_[side], fineness_, errors[side]);
    }
    // How many levels lie above 0, and how many below.
    const size_t last = levels_[0].size() - 1;
    size_t up = last;
    size_t down = symmetric ? levels_[1].size() - 1 : 0;
    for (size_t k = 1; !symmetric && k <= last; ++k) {
      if (errors[0][last - k] + errors[1][k] >= errors[0][up] + errors[1][down]) continue;
      up = last - k;
      down = k;
    }
    const double error = errors[0][up] + errors[1][down] + zeros_error * step * step;
    const double below = levels_[1][down];
    const Extent extent =
        symmetric ? Extent{0, candidate} : Extent{below * candidate, (steps - below) * candidate};
    // The sums cancel, so a far smaller gain is only their rounding.
    if (error < least * (1 - gain) - 1e-13 * fineness_ * squares &&
        std::max(extent.below, extent.above) <= most_) {
      least = error;
      best = extent;
    }
    return sides[0].Beyond(std::max(levels_[0][up], 0.0) * step).squares +
           sides[1].Beyond(std::max(below, 0.0) * step).squares;
  };

  for (int index = 0; index > -kMostOctavesDown * kCandidatesPerOctave; --index) {
    if (attempt(index, 0) > least) break;
  }
  // A wider range may put a float format's levels nearer the values, and a power-of-two scale may
  // clip even the covering one. Evenly spaced levels gain only by luck, which soon runs out.
  const bool evenly = scheme_.format.is_integer() && plan_.method != ScaleMethod::kPowerOfTwo;
  const int wider = evenly ? kCandidatesPerOctave / 32 : kCandidatesPerOctave;
  // The luck of a thinned format is not that of the real one.
  const bool thinned = fineness_ < 1 && plan_.method != ScaleMethod::kPowerOfTwo;
  for (int index = 1; !thinned && index <= wider; ++index) attempt(index, 1e-3);
  return best;
}

}  // namespace fakequant::internal

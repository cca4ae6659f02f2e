#pragma once

// From one channel's histogram to its bounds, on the host.

#include <cmath>
#include <cstdint>
#include <vector>

#include "funcs/calibration/histogram.h"

namespace fakequant::internal {

// In units of the limit.
inline double LowerEdge(int bin, const Binning& binning) {
  const int bits = binning.bits;
  const int shift = bin >> bits == 0 ? 0 : (bin >> bits) - 1;
  return std::ldexp(bin - (shift << bits), shift + 1 - bits - (binning.bins >> bits));
}

// Reads a row of cells. Magnitudes are in units of its limit, so their squares cannot overflow.
class Histogram {
 public:
  Histogram(const int64_t* row, const Binning& binning)
      : row_(row), binning_(binning), limit_(host::LimitOf(row[kHighCell], row[kLowCell])) {}

  int bins() const { return binning_.bins; }
  int sides() const { return binning_.signs == Signs::kApart ? 2 : 1; }
  int64_t zeros() const { return row_[kZeroCell]; }
  int64_t count(int side, int bin) const { return row_[host::CellOfBin(bin, side, binning_)]; }

  // In the data's own units.
  double extreme(int side) const { return host::BitCast<double>(row_[kHighCell + side]); }
  double ToData(double magnitude) const { return std::ldexp(magnitude, limit_); }
  double FromData(double magnitude) const { return std::ldexp(magnitude, -limit_); }

  // For a magnitude above 0 and below 1.
  int BinOf(double magnitude) const {
    const auto rung = static_cast<int>(host::LogCode(magnitude, binning_.bits)) + bins();
    return host::BinOfRung(rung, binning_.bits);
  }

  double LowerEdge(int bin) const { return internal::LowerEdge(bin, binning_); }

 private:
  const int64_t* row_;
  Binning binning_;
  int limit_;
};

// Two magnitudes, in the data's units. A symmetric scheme's search sets only `above`.
struct Extent {
  double below, above;
};

// The searches need a histogram with a value that is not 0.
double SearchPercentile(const Histogram& histogram, int side, double percentile);
double SearchMean(const Histogram& histogram);
double SearchKl(const Histogram& histogram, int levels);

class MseSearch {
 public:
  // No bound will exceed `most`.
  MseSearch(const Scheme& scheme, const Binning& binning, double most);

  Extent operator()(const Histogram& histogram) const;

 private:
  Scheme scheme_;
  ScalePlan<double> plan_;
  double most_;
  // The format's magnitudes on each side, from 0 up. A fine format has only every few of them, and
  // `fineness_` scales their rounding error down to its own. A code book has all of its values on
  // both sides, negated on the second.
  std::vector<double> levels_[2];
  double fineness_;
  // On each side, the fractions of a gap above which a value rounds up, to be averaged.
  std::vector<double> thresholds_[2];
  std::vector<double> edges_;
};

}  // namespace fakequant::internal

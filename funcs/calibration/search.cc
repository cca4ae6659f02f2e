// The searches for a percentile, for the mean and for the least KL divergence.

#include "funcs/calibration/search.h"

#include <algorithm>
#include <vector>

#include "funcs/calibration/rank.h"

namespace fakequant::internal {

double SearchPercentile(const Histogram& histogram, int side, double percentile) {
  int64_t total = histogram.zeros();
  for (int each = 0; each < histogram.sides(); ++each) {
    for (int bin = 0; bin < histogram.bins(); ++bin) total += histogram.count(each, bin);
  }
  int64_t beyond = total - 1 - host::RankOf(percentile, total);
  if (beyond == 0) return histogram.extreme(side);
  const double largest = histogram.FromData(histogram.extreme(side));
  for (int bin = histogram.bins() - 1; bin >= 0; --bin) {
    beyond -= histogram.count(side, bin);
    if (beyond >= 0) continue;
    const double lower = histogram.LowerEdge(bin);
    // Saturated and constant data pile up at their extreme.
    if (largest <= lower * 1.0099) return histogram.extreme(side);
    return histogram.ToData((lower + std::min(histogram.LowerEdge(bin + 1), largest)) / 2);
  }
  return 0;
}

double SearchMean(const Histogram& histogram) {
  const double largest = histogram.FromData(histogram.extreme(0));
  auto total = static_cast<double>(histogram.zeros());
  double sum = 0;
  for (int bin = 0, top = histogram.BinOf(largest); bin <= top; ++bin) {
    const auto count = static_cast<double>(histogram.count(0, bin));
    total += count;
    sum += count *
           (bin == top ? largest : (histogram.LowerEdge(bin) + histogram.LowerEdge(bin + 1)) / 2);
  }
  return histogram.ToData(sum / total);
}

namespace {

// With n values in all, n * KL(P, Q) is a sum over bins of p * log(p / q). Q is flat within a
// level, so running totals give each level's part at once.
class Divergence {
 public:
  explicit Divergence(const Histogram& histogram) : before_(histogram.bins() + 1) {
    for (int bin = 0; bin < histogram.bins(); ++bin) {
      const auto count = static_cast<double>(histogram.count(0, bin));
      const Totals& last = before_[bin];
      before_[bin + 1] = {last.count + count, last.filled + (count > 0 ? 1 : 0),
                          last.count_log + Term(count, 1)};
    }
  }

  double total() const { return before_.back().count; }
  double Beyond(int kept) const { return total() - before_[kept].count; }

  // For the first `kept` bins, of which the last is not empty. Stops early once it reaches
  // `enough`.
  double Of(int kept, int levels, double enough) const {
    const double inside = before_[kept].count;
    const double last = inside - before_[kept - 1].count;
    const double tail = Beyond(kept);
    int end = kept;
    double sum = -Term(total(), inside);
    for (int level = levels - 1; level >= 0 && sum < enough; --level) {
      const int start = (level * kept + levels - 1) / levels;
      const double count = before_[end].count - before_[start].count;
      const double filled = before_[end].filled - before_[start].filled;
      // Each level after the first adds at least 0.
      sum += before_[end].count_log - before_[start].count_log - Term(count, filled);
      if (end == kept)
        sum += Term(last + tail, 1) - Term(last, 1) - tail * std::log(count / filled);
      end = start;
    }
    return sum;
  }

 private:
  struct Totals {
    double count, filled, count_log;
  };

  static double Term(double count, double over) {
    return count > 0 ? count * std::log(count / over) : 0;
  }

  std::vector<Totals> before_;
};

// The squared error of a range, in bins, with every value at the middle of its own.
class SquaredError {
 public:
  explicit SquaredError(const Histogram& histogram) : before_(histogram.bins() + 1) {
    for (int bin = 0; bin < histogram.bins(); ++bin) {
      const auto count = static_cast<double>(histogram.count(0, bin));
      const double middle = bin + 0.5;
      before_[bin + 1] = {before_[bin].count + count, before_[bin].sum + count * middle};
      squares_ += count * middle * middle;
    }
  }

  double Of(int kept, int levels) const {
    const int steps = levels - 1;
    double error = squares_;
    for (int code = steps, end = static_cast<int>(before_.size()) - 1; code > 0; --code) {
      // The first bin whose middle rounds to this code.
      const int start = ((2 * code - 1) * kept + steps - 1) / (2 * steps);
      const double level = static_cast<double>(code * kept) / steps;
      error += level * (level * (before_[end].count - before_[start].count) -
                        2 * (before_[end].sum - before_[start].sum));
      end = start;
    }
    return error;
  }

 private:
  struct Totals {
    double count, sum;
  };

  std::vector<Totals> before_;
  double squares_ = 0;
};

// The divergence compares shapes, and is blind to how far a clipped value moves: clipping all the
// data into one bin scores a perfect 0. So it only chooses among the ranges that cut off a tail,
// and whose error is no more than that of the whole range with one bit less.
constexpr double kMostClipped = 0.01;
constexpr double kMostErrorGrowth = 4;

}  // namespace

double SearchKl(const Histogram& histogram, int levels) {
  const Divergence divergence(histogram);
  // Within this, the difference is rounding, and the wider range wins.
  const double tie = 1e-11 * divergence.total();
  const SquaredError error(histogram);
  int best = histogram.BinOf(histogram.FromData(histogram.extreme(0))) + 1;
  const double most_error = kMostErrorGrowth * error.Of(best, levels);
  double least = divergence.Of(best, levels, HUGE_VAL);
  for (int kept = best - 1; kept >= levels; --kept) {
    if (divergence.Beyond(kept) > kMostClipped * divergence.total()) break;
    // Q would be 0 where P has the tail.
    if (histogram.count(0, kept - 1) == 0) continue;
    const double candidate = divergence.Of(kept, levels, least);
    if (candidate >= least - tie || error.Of(kept, levels) > most_error) continue;
    least = candidate;
    best = kept;
  }
  return std::min(histogram.ToData(histogram.LowerEdge(best)), histogram.extreme(0));
}

}  // namespace fakequant::internal

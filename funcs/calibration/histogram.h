#pragma once

// A histogram's bins are the codes of a small float format, which ends at the power of two above
// the largest magnitude so far. Each octave has 2^bits equal bins. The lowest reaches down to 0, as
// subnormals do, so a histogram of one octave is evenly spaced. When the limit doubles, every bin
// falls wholly inside a new one: the counts are those that the final limit would have given.

#include <cstdint>

#include "fakequant/calibration.h"
#include "funcs/math/keys.h"

namespace fakequant::internal {

enum class Signs {
  kIgnored,   // One side, of magnitudes.
  kPositive,  // One side. Negative values count as zeros.
  kApart,     // Side 0 for positive values, and side 1 for negative ones.
};

// The layout of one channel's row of cells.
struct Binning {
  Signs signs;
  int bits;
  // For each side. With none, the row ends before kZeroCell.
  int bins;
  // Less than 2^16.
  int width;
};

enum Cell {
  // The bits of each side's largest magnitude, as a double.
  kHighCell,
  kLowCell,
  // 0, or the size of the widest arithmetic type in which a finite value came.
  kSeenCell,
  kZeroCell,
  kNonFiniteCell,
  // The bins follow from the top down, with the sides in turns, so the busy ones lie together.
  kTopBinCell,
};

// Checks the calibration.
Binning ChooseBinning(const Calibration& calibration, int64_t channels);

// The axis whose indices get a row each.
std::optional<int> ChannelAxis(const Scheme& scheme);

// x is (tiling.rows, tiling.groups, tiling.tile_cols), and its extremes are in the keys.
template <typename W>
struct CountJob {
  const void* x;
  Tiling tiling;
  Binning binning;
  const Key<W>*high, *low;
  int64_t* cells;
};

}  // namespace fakequant::internal

namespace fakequant::FAKEQUANT_BACKEND {

// A positive number's exponent times 2^bits, plus the first bits of its fraction.
template <typename V>
FQ_INLINE KeysOf<V> LogCode(V magnitude, int bits) {
  using F = IeeeOf<V>;
  using Keys = KeysOf<V>;
  constexpr auto kOne = Word<ScalarOf<V>>{F::kBias} << F::kMantissaBits;
  const auto code = [bits](V value, int bias) {
    return BitCast<Keys>(ToBits(value) >> (F::kMantissaBits - bits)) - (bias << bits);
  };
  // 1.f - 1 normalizes a subnormal's fraction f, with no slow arithmetic on subnormals.
  const V fraction = BitCast<V>((ToBits(magnitude) & (F::kUnit - 1)) | kOne) - 1;
  return magnitude < F::kLeastNormal ? code(fraction, 2 * F::kBias - 1) : code(magnitude, F::kBias);
}

// The exponent of a row's limit.
FQ_INLINE int LimitOf(int64_t high, int64_t low) {
  return static_cast<int>(LogCode(BitCast<double>(MaxKey(high, low)), 0)) + 1;
}

// What turns a LogCode into a rung: the bin it would have, if every octave were a real one.
FQ_INLINE int RungOffset(const int64_t* row, const Binning& binning) {
  return binning.bins - LimitOf(row[kHighCell], row[kLowCell]) * (1 << binning.bits);
}

template <typename Keys>
FQ_INLINE Keys BinOfRung(Keys rung, int bits) {
  const int per_octave = 1 << bits;
  const Keys depth = 1 - (rung >> bits);
  const Keys shift = depth < 31 ? MaxKey(depth, Keys{}) : Keys{} + 31;
  return depth > 0 ? ((rung & (per_octave - 1)) | per_octave) >> shift : rung;
}

template <typename Keys>
FQ_INLINE Keys CellOfBin(Keys bin, Keys side, const Binning& binning) {
  // Not even a tensor that changes while it is counted can reach past the top bin.
  const Keys below_top = MaxKey(binning.bins - 1 - bin, Keys{});
  return int{kTopBinCell} + (binning.signs == Signs::kApart ? below_top * 2 + side : below_top);
}

// `rung_offset` is one number, or one for each lane.
template <typename V, typename Offset>
FQ_INLINE KeysOf<V> CellOfValue(V value, const Binning& binning, Offset rung_offset) {
  using Keys = KeysOf<V>;
  const V magnitude = Abs(value);
  const Keys bin = BinOfRung(LogCode(magnitude, binning.bits) + rung_offset, binning.bits);
  const Keys side = BitCast<Keys>(ToBits(value) >> (8 * sizeof(ScalarOf<V>) - 1));
  const V counted = binning.signs == Signs::kPositive ? value : magnitude;
  const Keys cell = counted > 0 ? CellOfBin(bin, side, binning) : Keys{} + int{kZeroCell};
  return magnitude <= IeeeOf<V>::kMax ? cell : Keys{} + int{kNonFiniteCell};
}

// Calls visit(from, to) for each cell of a bin, from the bottom up. `to` is where its counts belong
// once the limit has doubled `doublings` times.
template <typename Visit>
FQ_INLINE void ForEachMove(const Binning& binning, int doublings, const Visit& visit) {
  const int per_octave = 1 << binning.bits;
  for (int bin = 0; bin < binning.bins; ++bin) {
    const int moved = bin < per_octave ? bin >> (doublings < 31 ? doublings : 31)
                                       : BinOfRung(bin - doublings * per_octave, binning.bits);
    for (int side = 0; side < (binning.signs == Signs::kApart ? 2 : 1); ++side) {
      visit(CellOfBin(bin, side, binning), CellOfBin(moved, side, binning));
    }
  }
}

// Takes in the first three cells of another row, and moves the counts if the limit rises.
FQ_INLINE void WidenRow(int64_t* row, const Binning& binning, int64_t high, int64_t low,
                        int64_t seen) {
  const bool has_counts = row[kHighCell] != 0 || row[kLowCell] != 0;
  const int before = LimitOf(row[kHighCell], row[kLowCell]);
  row[kHighCell] = MaxKey(row[kHighCell], high);
  row[kLowCell] = MaxKey(row[kLowCell], low);
  row[kSeenCell] = MaxKey(row[kSeenCell], seen);
  const int doublings = LimitOf(row[kHighCell], row[kLowCell]) - before;
  if (!has_counts || doublings <= 0) return;
  ForEachMove(binning, doublings, [row](int from, int to) {
    const int64_t count = row[from];
    row[from] = 0;
    row[to] += count;
  });
}

// Makes room in each channel's row for the values that are about to be counted.
template <typename W>
struct WidenChannel {
  CountJob<W> job;

  FQ_INLINE void operator()(int64_t i) const {
    const Signs signs = job.binning.signs;
    const Key<W> high = job.high[i];
    const Key<W> low = signs == Signs::kIgnored ? 0 : job.low[i];
    const auto bits = [](Key<W> key) {
      return BitCast<int64_t>(double{MagnitudeOfKey<W>(key, Statistic{})});
    };
    const bool seen = MaxKey(high, low) >= static_cast<Key<W>>(KeyOffset<W>(Statistic{}));
    WidenRow(job.cells + i * job.binning.width, job.binning, bits(high),
             signs == Signs::kApart ? bits(low) : 0, seen ? sizeof(W) : 0);
  }
};

}  // namespace fakequant::FAKEQUANT_BACKEND

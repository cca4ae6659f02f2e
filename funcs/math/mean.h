#pragma once

// Each group's mean magnitude, over its finite values.
//
// A magnitude is counted in units of 2^-51 of the power of two at or below its group's largest.
// Those are summed as integers, so no order of the values, and thus no layout, changes the mean.

#include "funcs/math/keys.h"
#include "funcs/math/tile.h"

namespace fakequant::FAKEQUANT_BACKEND {

// high * 2^32 + low units, from `count` values.
struct MagnitudeSum {
  uint64_t high, low, count;
};

// Each value adds at most 2^52 units, so a piece's sum fits a word.
constexpr int64_t kLongestMeanPiece = 512;
// Where tiles are narrow, this many rows stay in cache for the neighbouring groups.
constexpr int64_t kMostMeanRows = 32;
// The most sums that one call adds.
constexpr int64_t kMeanFanIn = 64;

template <typename W>
FQ_INLINE double PowerOfLargest(Key<W> key) {
  const double largest = MagnitudeOfKey<W>(key, Statistic{});
  return Max(BitCast<double>(ToBits(largest) & Ieee<double>::kExponent),
             double{Ieee<double>::kLeastNormal});
}

// Cuts each tile into pieces of `rows` by `cols`, `across` of them side by side. Piece p of group g
// goes to sums[p * groups + g].
template <typename T, typename W = ScaleType<T>>
struct SumMagnitudes {
  const T* x;
  Tiling tiling;
  int64_t rows, cols, across;
  const Key<W>* largest;
  MagnitudeSum* sums;

  FQ_INLINE void operator()(int64_t i) const {
    const int64_t piece = i / tiling.groups;
    const int64_t group = i % tiling.groups;
    const Tile tile = TileOf(tiling, group);
    const int64_t top = piece / across * rows;
    const int64_t left = piece % across * cols;
    const int64_t height = Min(rows, tile.rows - top);
    const int64_t width = Min(cols, tile.cols - left);
    const double inverse = 1 / PowerOfLargest<W>(largest[group]);
    uint64_t units = 0;
    Word<W> count = 0;
    const auto add = [&](const T* first, int64_t length, int64_t stride) {
      // The compiler makes vectors of tests on bits, but not of tests on floats.
      for (int64_t j = 0; j < length; ++j) {
        const Word<W> bits = ToBits(Abs(static_cast<W>(first[j * stride])));
        const Word<W> finite = static_cast<Key<W>>(bits) < Key<W>{Ieee<W>::kExponent} ? 1 : 0;
        // The floats from 2 to 4 are one unit apart.
        units += ToBits(double{BitCast<W>(bits & (0 - finite))} * inverse + 2) - ToBits(2.0);
        count += finite;
      }
    };
    const int64_t start = tile.origin + top * tiling.cols + left;
    // A piece past the edge of a short tile has no length.
    if (width == 1 && height > 0) {
      add(x + start, height, tiling.cols);
    } else if (width > 1) {
      for (int64_t row = 0; row < height; ++row) add(x + start + row * tiling.cols, width, 1);
    }
    sums[i] = {units >> 32, units & 0xffffffffU, count};
  }
};

// Adds each group's `pieces` sums, kMeanFanIn at a time. If that leaves one, it replaces the key of
// the group's largest magnitude with that of its mean.
template <typename W>
struct AddMagnitudeSums {
  const MagnitudeSum* from;
  int64_t pieces, groups;
  MagnitudeSum* into;
  Key<W>* keys;

  FQ_INLINE void operator()(int64_t i) const {
    const bool last = pieces <= kMeanFanIn;
    const int64_t first = last ? 0 : i / groups * kMeanFanIn;
    const int64_t group = last ? i : i % groups;
    MagnitudeSum sum = {0, 0, 0};
    for (int64_t piece = first; piece < Min(first + kMeanFanIn, pieces); ++piece) {
      const MagnitudeSum& each = from[piece * groups + group];
      sum = {sum.high + each.high, sum.low + each.low, sum.count + each.count};
    }
    sum = {sum.high + (sum.low >> 32), sum.low & 0xffffffffU, sum.count};
    if (!last) {
      into[i] = sum;
    } else if (sum.count > 0) {
      const double units = static_cast<double>(sum.high) * 0x1p32 + static_cast<double>(sum.low);
      const double fraction = units / static_cast<double>(sum.count) * 0x1p-51;
      const auto mean = static_cast<W>(fraction * PowerOfLargest<W>(keys[i]));
      // Rounding can take it past the largest, and so to infinity.
      keys[i] = HighKey(Min(mean, MagnitudeOfKey<W>(keys[i], Statistic{})), Statistic{});
    }
  }
};

}  // namespace fakequant::FAKEQUANT_BACKEND

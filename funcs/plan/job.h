#pragma once

// What a traversal is asked to do, as plain data. The host fills it in (funcs/plan/plan.h), and
// every backend reads it through the same formulas. W is the arithmetic's type, float or double.
//
// These types are shared by code for several instruction sets, so they have no member functions.

#include <cstdint>

#include "fakequant/detail/grid.h"
#include "fakequant/functors.h"

namespace fakequant::internal {

// Every granularity is a grid of tiles over x viewed as (batches, rows, cols). Each tile is one
// group with one scale; tiles at the edges may be short. Groups are numbered in row-major order.
//   per tensor:   1 x 1 x n,                      tiles of 1 x n
//   per channel:  1 x outer x (channels * inner), tiles of outer x inner
//   inner blocks: outer x length x inner,         tiles of block x 1
// Where a tile is contiguous and all are whole, batches = rows = 1.
struct Tiling {
  int64_t batches, rows, cols;
  int64_t tile_rows, tile_cols;
  // Tiles down one batch, and across one row.
  int64_t bands, columns;
  // batches * bands * columns, and batches * rows * cols.
  int64_t groups, size;
};

// What a reduction looks for.
struct Statistic {
  // The largest value and the most negative one, in place of the largest magnitude.
  bool two_sided;
  // NaN and inf win the maximum, in place of being left out.
  bool sees_non_finite;
};

// How levels are stored as codes.
template <typename W>
struct Coding {
  int bytes;
  // For a float format its sign bit; for a signed integer, that of the storage.
  Word<W> sign;
  // How far a float format's sign bit lies below W's.
  int to_sign;
  Word<W> first_normal, largest, infinity, nan;
  bool has_nan;
  // The difference between W's exponent bias and the format's, at the code's exponent field.
  Word<W> rebias;
  // 1 if the format's smallest step is half of W's, else 0.
  int finer;
};

// A code book. A short one repeats its last value, behind thresholds that nothing exceeds.
template <typename W>
struct Book {
  // A value takes the higher of two neighbours if it exceeds their threshold. These form a binary
  // search: its step s has 2^s of them, from [2^s] on.
  W thresholds[Format::kLongestCodeBook];
  // The values of the even codes, and of the odd ones.
  W even[Format::kLongestCodeBook / 2], odd[Format::kLongestCodeBook / 2];
  // Half a gap beyond each end, where a value starts to count as clamped.
  W low_edge, high_edge;
  // Whether it has at most four values.
  bool is_short;
};

enum class Scaling { kNone, kDivide, kMultiply };

enum class Output {
  kLevel,        // The rounded value, less the zero point.
  kValue,        // level * scale
  kPaddleValue,  // (level * range) / max_level
  kCode,
  kGradient,
  kMasked,  // The input where the job's mask is set, and 0 elsewhere.
};

enum class Rounder {
  kNone,  // The input already holds levels.
  kEvenInteger,
  kSignedInteger,  // Paddle's round_type 0, whose zero keeps its sign.
  kAwayInteger,    // Its round_type 1, which first clips x to the range.
  kEvenFloat,
  kEvenNarrowFloat,  // The same result in fewer steps, for the formats that allow it.
  kThreshold,
  kStochastic,
  kBook,  // In any mode but stochastic.
  kStochasticBook,
};

enum class Bounds {
  kSaturate,
  kShifted,   // By the zero point.
  kOverflow,  // As IEEE 754.
};

// The branches that a job takes, from an element of x to an element of the output.
struct Branches {
  Scaling scaling;
  Rounder rounder;
  Bounds bounds;
  Output output;
  bool reads_codes;
  // False only if every scale is known to keep every value within the output's dtype.
  bool may_overflow;
  // True only if the steps have been through Tamed: see funcs/math/quotient.h.
  bool tame;
};

template <typename W>
struct ElementPlan {
  Branches branches;
  Grid<W> grid;
  // For Bounds::kOverflow: what a finite value beyond each bound becomes, and 1 or NaN for an
  // infinite one to be multiplied by.
  W above, below, infinite;
  W max_level, inverse_max_level;
  // The largest finite value of the output's dtype.
  W limit;
  bool keeps_non_finite;
  Coding<W> coding;
  Book<W> book;
};

// An array of the caller's, and the values that it may hold.
template <typename W>
struct Given {
  const W* data;
  W least, most;
  bool whole;
  // For scales: the limits are those of the magnitude, and 0 is allowed besides.
  bool either_sign, or_zero;
};

enum class ScaleMethod { kNone, kPaddle, kRatio, kCover, kNudge, kPowerOfTwo };

// How each group gets its scale.
template <typename W>
struct ScalePlan {
  ScaleMethod method;
  // True if the traversal must reduce x, by `statistic`.
  bool computed;
  Statistic statistic;
  // True if the functor must find each group's mean magnitude, and give it as `range`.
  bool averages;
  // One value for each group, or absent.
  Given<W> scale, range, zero_point;
  // One value, or absent.
  Given<W> tensor_scale, second_range;

  // The limits of the format.
  W low, high;
  // The level that a range is scaled to.
  W range_level;
  // For a computed scale that takes a sign, the level of the group's farthest value. Else 0.
  W farthest_level;
  // A computed scale is rounded to `grid` if `narrow`, and always clamped to its limits.
  bool narrow;
  Grid<W> grid;
  // The exponent is that of (a's bits + carry), less `max_exponent`, or else of a / range_level.
  // In two levels it rounds the tensor's scale up to a power of two, or is 0.
  Word<W> carry;
  int max_exponent;
  bool from_ratio;

  // What Step::to_level is: 1 / scale, or (1 / tensor_scale) / block scale, or else the scale.
  bool inverts, inverts_in_two_steps;

  // The largest scale with which no value can overflow.
  W safe_scale;
  // The scales that IsTame accepts. `most_tame` is negative if the job has none.
  W least_tame, most_tame;

  // Where to report each group's scale (its range, for kPaddle) and zero point, or null.
  W* used_scale;
  W* used_zero_point;
  // For a GPU: a group that holds a NaN reports a NaN scale.
  bool marks_nan;
};

// `x`, `out_grad` and `out` hold the traversal's element type, unless they hold codes.
template <typename W>
struct Job {
  const void* x;
  const void* out_grad;
  void* out;
  // A byte for each element: 1 unless it was clamped. Output::kMasked reads it, and the outputs
  // of values write it if it is not null.
  uint8_t* mask;
  Tiling tiling;
  ElementPlan<W> element;
  ScalePlan<W> scales;
  Randomness random;
};

}  // namespace fakequant::internal

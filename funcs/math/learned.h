#pragma once

// The gradients of a learned scale and zero point (LSQ: Esser and others, 2020).

#include "funcs/math/tile.h"
#include "funcs/math/transform.h"
#include "funcs/plan/sum_order.h"

namespace fakequant::FAKEQUANT_BACKEND {

// Turns the output's `gradients` into x's, and calls add_scale(i, term) for each lane, and
// add_zero_point(i, term) if that sum is wanted. See funcs/math/transform.h for `access` and
// `step`.
template <typename V, int N, typename AnyBranches, typename Access, typename StepOf,
          typename AddScale, typename AddZeroPoint>
FQ_INLINE void LearnAlong(const AnyBranches& branches, const LearnedJob<ScalarOf<V>>& learned,
                          const Access& access, StepOf step, const V (&x)[N], V (&gradients)[N],
                          AddScale add_scale, AddZeroPoint add_zero_point) {
  const ElementPlan<ScalarOf<V>>& element = learned.job.element;
  const V zero = Splat<V>(0);
  V scaled[N];
  V rounded[N];
  V levels[N];
  FQ_EACH(i, N) scaled[i] = x[i];
  ScaleEach(scaled, branches, step);
  FQ_EACH(i, N) rounded[i] = scaled[i];
  RoundEach<true>(rounded, branches, element, access);
  FQ_EACH(i, N) levels[i] = rounded[i];
  BoundEach(levels, branches, element, step);
  FQ_EACH(i, N) {
    const auto outside = IsOutside(rounded[i], branches, step(i), element.grid);
    const V slope = outside ? levels[i] : levels[i] - scaled[i];
    add_scale(i, IsNan(x[i]) ? zero : gradients[i] * slope);
    if (branches.bounds == Bounds::kShifted && learned.partials.zero_point != nullptr) {
      // The product with 0 carries a bad scale's NaN.
      add_zero_point(i, (outside ? -gradients[i] : zero) * step(i).to_value);
    }
    if (learned.clipped) gradients[i] = outside ? zero : gradients[i];
  }
}

// The most partial sums that one call of SumPartials adds.
constexpr int64_t kPieceLength = 64;

// Adds up each tile of `from` in pieces, in row-major order. Piece p of group g goes to
// into[p * groups + g].
template <typename W>
struct SumPartials {
  Tiling tiling;
  Sums<W> from, into;

  FQ_INLINE void operator()(int64_t i) const {
    const int64_t piece = i / tiling.groups;
    const auto [origin, rows, cols] = TileOf(tiling, i % tiling.groups);

    const int64_t first = piece * kPieceLength;
    int64_t col = first % cols;
    int64_t at = origin + first / cols * tiling.cols + col;
    double scale = 0;
    double zero_point = 0;
    for (int64_t count = Min(kPieceLength, rows * cols - first); count > 0; --count, ++at) {
      scale += from.scale[at];
      if (from.zero_point != nullptr) zero_point += from.zero_point[at];
      if (++col < cols) continue;
      col = 0;
      at += tiling.cols - cols;
    }
    into.scale[i] = static_cast<W>(scale);
    if (into.zero_point != nullptr) into.zero_point[i] = static_cast<W>(zero_point);
  }
};

template <typename W>
struct ClearSums {
  Sums<W> sums;

  FQ_INLINE void operator()(int64_t i) const {
    sums.scale[i] = 0;
    if (sums.zero_point != nullptr) sums.zero_point[i] = 0;
  }
};

// A range is `range_level` steps.
template <typename W>
struct ScaleToRangeGradient {
  W* gradient;
  W range_level;

  FQ_INLINE void operator()(int64_t i) const { gradient[i] /= range_level; }
};

}  // namespace fakequant::FAKEQUANT_BACKEND

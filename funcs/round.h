#pragma once

// Rounding to a grid that has no upper limit. The caller clamps afterwards.

#include "funcs/lane.h"

namespace fakequant::FAKEQUANT_BACKEND {

// The sum has no bits below the grid's spacing, so the addition does the rounding:
// (2.5 + 2^23) - 2^23 = 2.
template <typename V>
FQ_INLINE V RoundEvenlySpaced(V magnitude, ScalarOf<V> magic) {
  return (magnitude + magic) - magic;
}

// Adding just under half of the last kept bit, and one more if the code is odd, carries exactly
// when the value should round up. A carry out of the mantissa lands in the exponent, as it should.
template <typename V>
FQ_INLINE V RoundFloating(V magnitude, const Grid<ScalarOf<V>>& grid) {
  const BitsOf<V> bits = ToBits(magnitude);
  const BitsOf<V> odd = ((bits >> grid.dropped) ^ grid.odd_flip) & grid.odd_mask;
  const V normal = BitCast<V>((bits + grid.below_half + odd) & grid.kept_mask);
  return magnitude >= grid.first_normal ? normal : RoundEvenlySpaced(magnitude, grid.magic);
}

// Rounds a magnitude down or up, as goes_up(its fraction of the spacing) says.
template <typename V, typename GoesUp>
FQ_INLINE V RoundToWhole(V magnitude, GoesUp goes_up) {
  const V whole = Lane<V>::Floor(magnitude);
  return goes_up(magnitude - whole) ? whole + 1 : whole;
}

template <typename V, typename GoesUp>
FQ_INLINE V RoundToNeighbor(V magnitude, const Grid<ScalarOf<V>>& grid, GoesUp goes_up) {
  using F = IeeeOf<V>;
  if (grid.integer) return RoundToWhole(magnitude, goes_up);
  const V power = ClampTo(BitCast<V>(ToBits(magnitude) & F::kExponent), grid.least_power, F::kMax);
  const V spacing = Max(power * grid.spacing_ratio, Splat<V>(F::kLeast));
  // The quotient is exact unless it underflows, and then it only has to stay above 0.
  const V steps = Max(magnitude / spacing, Min(magnitude, Splat<V>(F::kLeastNormal)));
  return RoundToWhole(steps, goes_up) * spacing;
}

template <typename V>
FQ_INLINE V RoundByThreshold(V value, const Grid<ScalarOf<V>>& grid) {
  const V threshold =
      value < 0 ? Splat<V>(grid.negative_threshold) : Splat<V>(grid.positive_threshold);
  const auto goes_up = [&](V fraction) { return fraction > threshold; };
  return WithSignOf(RoundToNeighbor(Abs(value), grid, goes_up), value);
}

// `draw` holds 32 random bits.
template <typename V>
FQ_INLINE V RoundStochastically(V value, BitsOf<V> draw, const Grid<ScalarOf<V>>& grid) {
  using W = ScalarOf<V>;
  // Both sides of the comparison carry kWhole, which turns the draw into a float and rounds the
  // scaled fraction to nearest-even.
  const V top = BitCast<V>((draw >> (32 - grid.random_bits)) | ToBits(W{Ieee<W>::kWhole}));
  const auto draws = static_cast<W>(1 << grid.random_bits);
  const auto goes_up = [&](V fraction) { return top < fraction * draws + Ieee<W>::kWhole; };
  return WithSignOf(RoundToNeighbor(Abs(value), grid, goes_up), value);
}

// Every mode but stochastic. It takes several lanes so that they share the branches.
template <typename V, int N>
FQ_INLINE void RoundEach(V (&values)[N], const Grid<ScalarOf<V>>& grid) {
  if (grid.rounding != Rounding::kNearestEven) {
    FQ_EACH(i, N) values[i] = RoundByThreshold(values[i], grid);
  } else if (grid.integer) {
    FQ_EACH(i, N) values[i] = WithSignOf(RoundEvenlySpaced(Abs(values[i]), grid.magic), values[i]);
  } else {
    FQ_EACH(i, N) values[i] = WithSignOf(RoundFloating(Abs(values[i]), grid), values[i]);
  }
}

template <typename V>
FQ_INLINE V Round(V value, const Grid<ScalarOf<V>>& grid) {
  V values[1] = {value};
  RoundEach(values, grid);
  return values[0];
}

}  // namespace fakequant::FAKEQUANT_BACKEND

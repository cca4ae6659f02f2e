#pragma once

// Rounding to a grid that has no upper limit. The caller clamps afterwards.

#include "fakequant/detail/lane.h"

namespace fakequant::FAKEQUANT_BACKEND {

// The sum has no bits below the grid's spacing, so the addition does the rounding:
// (2.5 + 2^23) - 2^23 = 2. A zero comes out as +0.
template <typename V, typename Magic>
FQ_INLINE V RoundEvenlySpaced(V value, Magic magic) {
#ifdef __clang__
  // Clang has no macro for -fassociative-math.
#pragma clang fp reassociate(off)
#endif
  return Settled(Settled(value + magic) - magic);
}

// Gives a +0 the sign of `value`, if the grid's zero has a sign.
template <typename V>
FQ_INLINE V RestoreSign(V rounded, V value, const Grid<ScalarOf<V>>& grid) {
  return BitCast<V>(ToBits(rounded) | (ToBits(value) & ToBits(grid.zero)));
}

// With half as much again, the sum stays in one binade for either sign.
template <typename V>
FQ_INLINE V RoundEvenInteger(V value, const Grid<ScalarOf<V>>& grid) {
  const V rounded = RoundEvenlySpaced(value, ScalarOf<V>{1.5} * IeeeOf<V>::kWhole);
  return RestoreSign(rounded, value, grid);
}

// For finite values. A tie's last bit is 0, so setting that bit tips ties away from zero, and moves
// no other value across one.
template <typename V>
FQ_INLINE V TipAway(V value) {
  return BitCast<V>(ToBits(value) | 1U);
}

template <typename V>
FQ_INLINE V RoundAwayInteger(V value, const Grid<ScalarOf<V>>& grid) {
  return RoundEvenInteger(TipAway(value), grid);
}

// The magic follows the value's own exponent. Above the format's top it stays, and the result is
// still beyond the bound.
template <typename V>
FQ_INLINE V RoundEvenNarrowFloat(V value, const Grid<ScalarOf<V>>& grid) {
  using Bits = BitsOf<V>;
  const Bits least = Bits{} + ToBits(grid.least_power);
  const Bits top = Bits{} + grid.top_power;
  Bits power = ToBits(value) & IeeeOf<V>::kExponent;
  power = power < least ? least : power;
  power = power < top ? power : top;
  return RestoreSign(RoundEvenlySpaced(value, BitCast<V>(power + grid.magic_offset)), value, grid);
}

// Adding just under half of the last kept bit, and one more if the code is odd, carries exactly
// when the value should round up. A carry out of the mantissa lands in the exponent, as it should.
template <typename V>
FQ_INLINE V RoundEvenFloat(V value, const Grid<ScalarOf<V>>& grid) {
  const BitsOf<V> bits = ToBits(value);
  const BitsOf<V> odd = ((bits >> grid.dropped) ^ grid.odd_flip) & grid.odd_mask;
  const V normal = BitCast<V>((bits + grid.below_half + odd) & grid.kept_mask);
  const V subnormal = RoundEvenlySpaced(value, WithSignOf(Splat<V>(grid.magic_below), value));
  return RestoreSign(Abs(value) >= grid.bits_from ? normal : subnormal, value, grid);
}

// Adding +0 removes the sign of zero, and adding -0 changes nothing.
template <typename V>
FQ_INLINE V Signed(V magnitude, V value, const Grid<ScalarOf<V>>& grid) {
  return WithSignOf(magnitude, value) + grid.zero;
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
  return Signed(RoundToNeighbor(Abs(value), grid, goes_up), value, grid);
}

// Whether the top `bits` of a 32-bit draw, as a fraction of 1, lie below `fraction`.
template <typename V>
FQ_INLINE auto DrawIsBelow(V fraction, BitsOf<V> draw, int bits) {
  using W = ScalarOf<V>;
  // Both sides of the comparison carry kWhole, which turns the draw into a float and rounds the
  // scaled fraction to nearest-even.
  const V top = BitCast<V>((draw >> (32 - bits)) | ToBits(W{Ieee<W>::kWhole}));
  return top < fraction * static_cast<W>(1 << bits) + Ieee<W>::kWhole;
}

template <typename V>
FQ_INLINE V RoundStochastically(V value, BitsOf<V> draw, const Grid<ScalarOf<V>>& grid) {
  const auto goes_up = [&](V fraction) { return DrawIsBelow(fraction, draw, grid.random_bits); };
  return Signed(RoundToNeighbor(Abs(value), grid, goes_up), value, grid);
}

template <typename W>
FQ_INLINE W FinestStep(const Grid<W>& grid) {
  return grid.integer ? 1 : grid.least_power * grid.spacing_ratio;
}

// For a float format, in any mode but stochastic.
template <typename V>
FQ_INLINE V RoundFloat(V value, const Grid<ScalarOf<V>>& grid) {
  return grid.rounding == Rounding::kNearestEven ? RoundEvenFloat(value, grid)
                                                 : RoundByThreshold(value, grid);
}

}  // namespace fakequant::FAKEQUANT_BACKEND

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
FQ_INLINE V RoundEvenInteger(V value) {
  return RoundEvenlySpaced(value, ScalarOf<V>{1.5} * IeeeOf<V>::kWhole);
}

// The same, but a zero keeps its sign. funcs/cpu/packet.h has this in one instruction.
template <typename V>
FQ_INLINE V RoundSignedInteger(V value) {
  return BitCast<V>(ToBits(RoundEvenInteger(value)) | (ToBits(value) & IeeeOf<V>::kSign));
}

// For finite values. A tie's last bit is 0, so setting that bit tips ties away from zero, and moves
// no other value across one.
template <typename V>
FQ_INLINE V TipAway(V value) {
  return BitCast<V>(ToBits(value) | 1U);
}

template <typename Bits, typename Bound>
FQ_INLINE Bits ClampBits(Bits bits, Bound least, Bound most) {
  const Bits low = Bits{} + least;
  const Bits high = Bits{} + most;
  bits = bits < low ? low : bits;
  return bits < high ? bits : high;
}

// The magic follows the value's own exponent. Above the format's top it stays, and the result is
// still beyond the bound.
template <typename V>
FQ_INLINE V RoundEvenNarrowFloat(V value, const Grid<ScalarOf<V>>& grid) {
  using Bits = BitsOf<V>;
  const Bits magic =
      ClampBits((ToBits(value) & IeeeOf<V>::kExponent) + grid.magic_offset,
                ToBits(grid.least_power) + grid.magic_offset, grid.top_power + grid.magic_offset);
  return RestoreSign(RoundEvenlySpaced(value, BitCast<V>(magic)), value, grid);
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

// With kDirected, the least fraction above 0 may matter.
template <bool kDirected, typename V, typename GoesUp>
FQ_INLINE V RoundToNeighbor(V magnitude, const Grid<ScalarOf<V>>& grid, GoesUp goes_up) {
  using F = IeeeOf<V>;
  if (grid.integer) return RoundToWhole(magnitude, goes_up);
  const BitsOf<V> power = ClampBits(ToBits(magnitude) & F::kExponent, ToBits(grid.least_power),
                                    F::kExponent - F::kUnit);
  V spacing = BitCast<V>(power) * grid.spacing_ratio;
  V steps;
  if (grid.has_normal_powers) {
    // The subtraction gives 2 / power.
    steps = magnitude * BitCast<V>(F::kExponent - power) * grid.half_binade;
  } else {
    spacing = Max(spacing, Splat<V>(F::kLeast));
    steps = Quotient(magnitude, spacing);
  }
  // The quotient is exact unless it underflows, and then it only has to stay above 0.
  if (kDirected) steps = Max(steps, Min(magnitude, Splat<V>(F::kLeastNormal)));
  return RoundToWhole(steps, goes_up) * spacing;
}

template <typename V>
FQ_INLINE V RoundByThreshold(V value, const Grid<ScalarOf<V>>& grid) {
  const V threshold =
      value < 0 ? Splat<V>(grid.negative_threshold) : Splat<V>(grid.positive_threshold);
  const auto goes_up = [&](V fraction) { return fraction > threshold; };
  return Signed(RoundToNeighbor<true>(Abs(value), grid, goes_up), value, grid);
}

// Whether the top `bits` of a 32-bit draw, as a fraction of 1, lie below `fraction`.
template <typename V>
FQ_INLINE auto DrawIsBelow(V fraction, BitsOf<V> draw, int bits) {
  using W = ScalarOf<V>;
  // Both sides of the comparison carry kWhole, which turns the draw into a float and rounds the
  // scaled fraction to nearest-even.
  constexpr W kWhole = Ieee<W>::kWhole;
  V top = BitCast<V>((draw >> (32 - bits)) | ToBits(kWhole));
  if constexpr (sizeof(V) == 4) {
    // The same in one shift of two words, which a GPU has.
    const uint64_t both = uint64_t{ToBits(kWhole) >> bits} << 32 | draw;
    top = BitCast<V>(static_cast<uint32_t>(both >> ((32 - bits) & 31)));
  }
  const V scale = Splat<V>(static_cast<W>(1 << bits));
#if defined(__CUDA_ARCH__) || defined(__AMDGCN__) || defined(__FMA__)
  // The product is exact.
  return top < Lane<V>::Fma(fraction, scale, Splat<V>(kWhole));
#else
  return top < fraction * scale + kWhole;
#endif
}

template <typename V>
FQ_INLINE V RoundStochastically(V value, BitsOf<V> draw, const Grid<ScalarOf<V>>& grid) {
  const auto goes_up = [&](V fraction) { return DrawIsBelow(fraction, draw, grid.random_bits); };
  return Signed(RoundToNeighbor<false>(Abs(value), grid, goes_up), value, grid);
}

template <typename W>
FQ_INLINE W FinestStep(const Grid<W>& grid) {
  return grid.integer ? 1 : grid.least_power * grid.spacing_ratio;
}

// For a float format, in any mode but stochastic.
template <typename V>
FQ_INLINE V RoundFloat(V value, const Grid<ScalarOf<V>>& grid) {
  if (grid.rounding != Rounding::kNearestEven) return RoundByThreshold(value, grid);
  return grid.narrow ? RoundEvenNarrowFloat(value, grid) : RoundEvenFloat(value, grid);
}

}  // namespace fakequant::FAKEQUANT_BACKEND

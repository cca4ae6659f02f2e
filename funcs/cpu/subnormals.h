#pragma once

// On many processors a product or quotient takes a hundred times longer if an operand or the result
// is subnormal. A panel's steps show when there is a way around that with the same bits.

#include "funcs/cpu/packet.h"
#include "funcs/cpu/panel.h"
#include "funcs/math/scales.h"

namespace fakequant::FAKEQUANT_BACKEND {

template <typename W>
inline constexpr W kLift = 0x1p64F;
template <typename W>
inline constexpr W kLiftedLeastNormal = Ieee<W>::kLeastNormal* kLift<W>;

// value * kLift. Under another exponent field, a subnormal's bits are that power of two plus the
// lifted value.
template <typename V>
FQ_INLINE V Lift(V value) {
  using W = ScalarOf<V>;
  const V magnitude = Abs(value);
  const V small =
      BitCast<V>(ToBits(magnitude) | ToBits(W{kLiftedLeastNormal<W>})) - kLiftedLeastNormal<W>;
  const V large = Max(magnitude, Splat<V>(Ieee<W>::kLeastNormal)) * kLift<W>;
  return WithSignOf(magnitude < Ieee<W>::kLeastNormal ? small : large, value);
}

// value / kLift, rounded to nearest-even.
template <typename V>
FQ_INLINE V Lower(V value) {
  using W = ScalarOf<V>;
  const V magnitude = Abs(value);
  const V least = Splat<V>(kLiftedLeastNormal<W>);
  const V small = BitCast<V>(ToBits(magnitude + least) - ToBits(least));
  const V large = Max(magnitude, least) * (1 / kLift<W>);
  return WithSignOf(magnitude < least ? small : large, value);
}

// Whether level * step is exact or normal for every step, so that Lower adds no second rounding.
template <typename W>
bool RoundsOnce(const Grid<W>& grid, int64_t groups, const W* steps) {
  // A whole multiple of a step is exact wherever it is subnormal.
  if (grid.integer) return true;
  using V = Packet<W>;
  // A step whose low bits are 0 leaves room for a level's.
  const Word<W> low_bits = (Ieee<W>::kUnit * 2 >> grid.dropped) - 1;
  V least_long = Splat<V>(1);
  for (int64_t i = 0; i < groups; i += kLanes<W>) {
    const V step = LoadPacket(steps + i, kLanes<W>);
    least_long = (ToBits(step) & low_bits) != 0 ? Min(least_long, step) : least_long;
  }
  return !Lane<V>::AnyAbove(Splat<V>(Ieee<W>::kLeastNormal / FinestStep(grid)), least_long);
}

// Chooses for a job that MayAvoidSubnormals, and lifts the tables' steps to match. `least` is of
// the steps of groups that hold more than zeros, and `largest` of all.
template <typename V, typename W = ScalarOf<V>>
FQ_INLINE Subnormals AvoidSubnormals(const ElementPlan<W>& element, V least, V largest,
                                     int64_t groups, Tables<W>& tables) {
  const auto any_below = [&](W bound) { return Lane<V>::AnyAbove(Splat<V>(bound), least); };
  const auto any_above = [&](W bound) { return Lane<V>::AnyAbove(largest, Splat<V>(bound)); };
  // A subnormal x is then under 2^-25 of the finest step, and no output is subnormal.
  if (!any_below(0x1p-50F)) return any_above(0x1p50F) ? Subnormals::kKept : Subnormals::kFlushed;
  // Paddle's clip needs x as it is, unless the range is so small that every output is a zero.
  const Branches& branches = element.branches;
  if (branches.rounder == Rounder::kAwayInteger) {
    return any_above(kTinyPaddleRange<W>) ? Subnormals::kKept : Subnormals::kFlushed;
  }
  // Up to there, an x that overflows when lifted saturates anyway.
  if (any_above(0x1p20F)) return Subnormals::kKept;

  const bool lowers = branches.output == Output::kValue &&
                      any_below(Ieee<W>::kLeastNormal / FinestStep(element.grid)) &&
                      RoundsOnce(element.grid, groups, tables.to_value);
  for (int64_t i = 0; i < groups; i += kLanes<W>) {
    const V to_level = LoadPacket(tables.to_level + i, kLanes<W>);
    StoreVector(tables.to_level + i,
                branches.scaling == Scaling::kDivide ? Lift(to_level) : Lower(to_level), kLanes<W>);
    if (!lowers) continue;
    StoreVector(tables.to_value + i, Lift(LoadPacket(tables.to_value + i, kLanes<W>)), kLanes<W>);
  }
  return lowers ? Subnormals::kLiftedAndLowered : Subnormals::kLifted;
}

}  // namespace fakequant::FAKEQUANT_BACKEND

#pragma once

// Between a value that lies on a format's grid and its code, held in the low bits of a lane.

#include "fakequant/detail/lane.h"
#include "funcs/plan/job.h"

namespace fakequant::FAKEQUANT_BACKEND {

template <typename V>
FQ_INLINE BitsOf<V> Encode(V value, const Grid<ScalarOf<V>>& grid,
                           const Coding<ScalarOf<V>>& coding) {
  using W = ScalarOf<V>;
  using Bits = BitsOf<V>;
  const Bits nan = Bits{} + coding.nan;
  // The low bits of 1.5 * 2^23 + n are n in two's complement.
  if (grid.integer) return IsNan(value) ? nan : ToBits(value + W{1.5} * Ieee<W>::kWhole);
  const V magnitude = Abs(value);
  const Bits normal = (ToBits(magnitude) >> grid.dropped) - coding.rebias;
  const Bits subnormal = (ToBits(magnitude + grid.magic) - ToBits(grid.magic)) << coding.finer;
  const Bits code = magnitude >= grid.first_normal ? normal : subnormal;
  return IsNan(value) ? nan : (ToBits(value) & Ieee<W>::kSign) != 0 ? code | coding.sign : code;
}

// `code` is zero-extended from its storage.
template <typename V>
FQ_INLINE V Decode(BitsOf<V> code, const Grid<ScalarOf<V>>& grid,
                   const Coding<ScalarOf<V>>& coding) {
  using W = ScalarOf<V>;
  if (grid.integer) {
    const V shifted = BitCast<V>((code ^ coding.sign) | ToBits(grid.magic));
    return shifted - (grid.magic + static_cast<W>(coding.sign));
  }
  const BitsOf<V> body = code & (coding.sign - 1);
  const V normal = BitCast<V>((body + coding.rebias) << grid.dropped);
  const V subnormal = BitCast<V>((body >> coding.finer) + ToBits(grid.magic)) - grid.magic;
  const V finite = body >= coding.first_normal ? normal : subnormal;
  const BitsOf<V> sign = (code << coding.to_sign) & Ieee<W>::kSign;
  // One test for a packet, since real tensors hold no such code.
  const auto rare = (body > coding.largest) | (code == (coding.has_nan ? coding.nan : ~Word<W>{0}));
  if (!Lane<V>::Any(rare)) return BitCast<V>(ToBits(finite) | sign);
  const V special = NanUnless(body == coding.infinity, Splat<V>(Ieee<W>::kInfinity));
  const V value = BitCast<V>(ToBits(body > coding.largest ? special : finite) | sign);
  return coding.has_nan ? NanUnless(code != coding.nan, value) : value;
}

}  // namespace fakequant::FAKEQUANT_BACKEND

#pragma once

// Between a value, its place in a code book, and its code.

#include "fakequant/detail/round.h"
#include "funcs/plan/job.h"

namespace fakequant::FAKEQUANT_BACKEND {

// Reads table[index], for an index below kCount, which is 2, 4 or 8. funcs/cpu/packet.h has this in
// one instruction. Elsewhere selecting is faster than a load from a different place for each lane.
template <typename V>
struct Lookup {
  template <int kCount>
  static FQ_INLINE V Of(const ScalarOf<V>* table, BitsOf<V> index) {
    if constexpr (kCount == 1) {
      return Splat<V>(*table);
    } else {
      const V low = Of<kCount / 2>(table, index);
      const V high = Of<kCount / 2>(table + kCount / 2, index);
      return (index & (kCount / 2)) == 0 ? low : high;
    }
  }
};

// The search's first three steps, which give the code without its last bit.
template <int kCount = 8, typename V>
FQ_INLINE BitsOf<V> FindPair(V value, const Book<ScalarOf<V>>& book) {
  if constexpr (kCount == 2) {
    return value > book.thresholds[1] ? BitsOf<V>{} + 1 : BitsOf<V>{};
  } else {
    const BitsOf<V> index = FindPair<kCount / 2>(value, book);
    const V threshold = Lookup<V>::template Of<kCount / 2>(book.thresholds + kCount / 2, index);
    return value > threshold ? index + index + 1 : index + index;
  }
}

template <typename V>
FQ_INLINE auto IsOddCode(V value, BitsOf<V> pair, const Book<ScalarOf<V>>& book) {
  return value > Lookup<V>::template Of<8>(book.thresholds + 8, pair);
}

template <typename V, typename Mask>
FQ_INLINE V ValueInPair(BitsOf<V> pair, Mask odd, const Book<ScalarOf<V>>& book) {
  const V low = Lookup<V>::template Of<8>(book.even, pair);
  const V high = Lookup<V>::template Of<8>(book.odd, pair);
  return odd ? high : low;
}

// The code that the thresholds pick. Each of the book's own values gets its own, and NaN gets 0.
template <typename V>
FQ_INLINE BitsOf<V> FindCode(V value, const Book<ScalarOf<V>>& book) {
  const BitsOf<V> pair = FindPair(value, book);
  return IsOddCode(value, pair, book) ? pair + pair + 1 : pair + pair;
}

// Only the code's four lowest bits count.
template <typename V>
FQ_INLINE V ValueOfCode(BitsOf<V> code, const Book<ScalarOf<V>>& book) {
  return ValueInPair<V>((code >> 1) & 7, (code & 1) != 0, book);
}

// NaN, and what lies beyond the edges, stay as they are, so that the caller clamps as on any grid.
template <typename V>
FQ_INLINE V UnlessBeyond(V level, V value, const Book<ScalarOf<V>>& book) {
  return ClampTo(value, book.low_edge, book.high_edge) == value ? level : value;
}

template <typename V>
FQ_INLINE V RoundToBook(V value, const Book<ScalarOf<V>>& book) {
  const BitsOf<V> pair = FindPair(value, book);
  return UnlessBeyond(ValueInPair<V>(pair, IsOddCode(value, pair, book), book), value, book);
}

template <typename V>
FQ_INLINE V RoundToBookStochastically(V value, BitsOf<V> draw, int random_bits,
                                      const Book<ScalarOf<V>>& book) {
  const BitsOf<V> code = FindCode(value, book);
  const V lower = ValueOfCode<V>(code, book);
  // Past the last value there is only that value again.
  const V upper = Max(lower, ValueOfCode<V>(code + 1, book));
  const auto rises = DrawIsBelow((value - lower) / (upper - lower), draw, random_bits);
  return UnlessBeyond(rises ? upper : lower, value, book);
}

}  // namespace fakequant::FAKEQUANT_BACKEND

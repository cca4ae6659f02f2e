#pragma once

// Between a value, its place in a code book, and its code.

#include <type_traits>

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

// index * 2, plus 1 where `rises`. A packet's comparison gives -1 for true.
template <typename Bits, typename Mask>
FQ_INLINE Bits Descend(Bits index, Mask rises) {
  if constexpr (std::is_same_v<Mask, bool>) {
    return index + index + (rises ? 1 : 0);
  } else {
    return index + index - BitCast<Bits>(rises);
  }
}

// The search but for its last step, in a book of at most kPairs pairs. It gives the code without
// its last bit.
template <int kPairs = 8, int kCount = kPairs, typename V>
FQ_INLINE BitsOf<V> FindPair(V value, const Book<ScalarOf<V>>& book) {
  constexpr int kFirst = kCount * 4 / kPairs;
  if constexpr (kCount == 2) {
    return Descend(BitsOf<V>{}, value > book.thresholds[kFirst]);
  } else {
    const BitsOf<V> index = FindPair<kPairs, kCount / 2>(value, book);
    return Descend(index,
                   value > Lookup<V>::template Of<kCount / 2>(book.thresholds + kFirst, index));
  }
}

template <int kPairs = 8, typename V>
FQ_INLINE auto IsOddCode(V value, BitsOf<V> pair, const Book<ScalarOf<V>>& book) {
  return value > Lookup<V>::template Of<kPairs>(book.thresholds + 8, pair);
}

template <typename V, int kPairs = 8, typename Mask>
FQ_INLINE V ValueInPair(BitsOf<V> pair, Mask odd, const Book<ScalarOf<V>>& book) {
  const V low = Lookup<V>::template Of<kPairs>(book.even, pair);
  const V high = Lookup<V>::template Of<kPairs>(book.odd, pair);
  return odd ? high : low;
}

// The code that the thresholds pick. Each of the book's own values gets its own, and NaN gets 0.
template <typename V>
FQ_INLINE BitsOf<V> FindCode(V value, const Book<ScalarOf<V>>& book) {
  const BitsOf<V> pair = FindPair(value, book);
  return Descend(pair, IsOddCode(value, pair, book));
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

// The value that the thresholds pick.
template <int kPairs, typename V>
FQ_INLINE V ValueInBook(V value, const Book<ScalarOf<V>>& book) {
  const BitsOf<V> pair = FindPair<kPairs>(value, book);
  return ValueInPair<V, kPairs>(pair, IsOddCode<kPairs>(value, pair, book), book);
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

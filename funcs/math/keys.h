#pragma once

// Reductions run on integer keys, so they are exact and their order does not matter.
//
// A key is a magnitude's bits plus one unit of exponent. That carries inf (0x7f800000) and NaN into
// the sign bit, where a signed maximum ignores them, and leaves 0 free to mean "no finite value".
// Every reduction starts from 0.

#include "fakequant/detail/lane.h"
#include "funcs/plan/job.h"

namespace fakequant::FAKEQUANT_BACKEND {

template <typename W>
FQ_INLINE Word<W> KeyOffset(Statistic statistic) {
  return statistic.sees_non_finite ? 0 : Ieee<W>::kUnit;
}

// The top bits of a word, as many as `Unit` holds. A bfloat16's key is the top half of a float's.
template <typename Unit, typename Whole>
FQ_INLINE Unit TopOf(Whole word) {
  return static_cast<Unit>(word >> 8 * (sizeof(Whole) - sizeof(Unit)));
}

// Of the magnitude or, if two-sided, of the positive part.
template <typename W, typename Unit, typename Bits>
FQ_INLINE Bits HighKeyOfBits(Bits bits, Statistic statistic) {
  const Word<W> mask = statistic.two_sided ? ~Word<W>{0} : ~Ieee<W>::kSign;
  return (bits & TopOf<Unit>(mask)) + TopOf<Unit>(KeyOffset<W>(statistic));
}

// Of the negative part's magnitude.
template <typename W, typename Unit, typename Bits>
FQ_INLINE Bits LowKeyOfBits(Bits bits, Statistic statistic) {
  return (bits ^ TopOf<Unit>(Word<W>{Ieee<W>::kSign})) + TopOf<Unit>(KeyOffset<W>(statistic));
}

template <typename V, typename W = ScalarOf<V>>
FQ_INLINE KeysOf<V> HighKey(V value, Statistic statistic) {
  return BitCast<KeysOf<V>>(HighKeyOfBits<W, Word<W>>(ToBits(value), statistic));
}

template <typename V, typename W = ScalarOf<V>>
FQ_INLINE KeysOf<V> LowKey(V value, Statistic statistic) {
  return BitCast<KeysOf<V>>(LowKeyOfBits<W, Word<W>>(ToBits(value), statistic));
}

template <typename Keys>
FQ_INLINE Keys MaxKey(Keys a, Keys b) {
  return a < b ? b : a;
}

// 0 if there was no value.
template <typename V>
FQ_INLINE V MagnitudeOfKey(KeysOf<V> key, Statistic statistic) {
  using W = ScalarOf<V>;
  const KeysOf<V> offset = KeysOf<V>{} + static_cast<Key<W>>(KeyOffset<W>(statistic));
  return BitCast<V>(MaxKey(key, offset) - offset);
}

}  // namespace fakequant::FAKEQUANT_BACKEND

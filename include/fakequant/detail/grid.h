#pragma once

// A format as the constants that the per-value formulas read. W is the arithmetic's type, float or
// double. Code for several instruction sets shares these types, so they have no member functions.

#include <cstdint>
#include <type_traits>

#include "fakequant/format.h"

namespace fakequant::internal {

template <typename W>
using Word = std::conditional_t<sizeof(W) == 8, uint64_t, uint32_t>;

// A magnitude's bits, arranged so that a signed maximum reduces them.
template <typename W>
using Key = std::make_signed_t<Word<W>>;

// The values of a format, and how to pick among them.
template <typename W>
struct Grid {
  // A code book has only its bounds here.
  bool integer, code_book;
  Rounding rounding;

  // Below `first_normal` the spacing is constant, and adding `magic` rounds to it.
  W first_normal, magic;
  // The same for rounding, unless the format's subnormals are W's: their bits then round as well.
  W bits_from, magic_below;
  // From there up, rounding drops the low `dropped` bits.
  int dropped;
  Word<W> kept_mask, below_half;
  // A code is odd if ((bits >> dropped) ^ odd_flip) & odd_mask is 1.
  Word<W> odd_flip, odd_mask;

  // The spacing at a value is max(its power of two, least_power) * spacing_ratio.
  W least_power, spacing_ratio;
  // Whether least_power is a normal number, and 1 / (2 * spacing_ratio).
  bool has_normal_powers;
  W half_binade;
  // For a narrow float format: its top power of two, and what turns a power's bits into its magic.
  bool narrow;
  Word<W> top_power, magic_offset;
  // A magnitude rounds up if its fraction of the spacing exceeds the threshold for its sign.
  W positive_threshold, negative_threshold;
  int random_bits;

  W low, high;
  // -0 if a rounded zero keeps its sign, else +0.
  W zero;
};

}  // namespace fakequant::internal

#include "funcs/plan/grid.h"

#include <algorithm>

#include "funcs/math/codes.h"

namespace fakequant::internal {
namespace {

using host::Ieee;

double Truncate(double magnitude, const Precision& precision) {
  const double spacing = SpacingAt(magnitude, precision);
  return std::min(std::floor(magnitude / spacing) * spacing, precision.max);
}

// The largest magnitude up to `limit` that both hold.
double CommonBound(double limit, const Format& format, const Precision& dtype) {
  const double held = Truncate(limit, dtype);
  return format.is_integer() ? held : Truncate(held, PrecisionOf(format));
}

template <typename W>
void SetThresholds(Grid<W>& grid) {
  // A fraction lies in [0, 1), so it never exceeds 1.
  const auto threshold = [&](Rounding away_from_zero) -> W {
    if (grid.rounding == Rounding::kNearestAway) return std::nextafter(W{0.5}, W{0});
    if (grid.rounding == Rounding::kNearestZero) return W{0.5};
    return grid.rounding == away_from_zero ? 0 : 1;
  };
  grid.positive_threshold = threshold(Rounding::kUp);
  grid.negative_threshold = threshold(Rounding::kDown);
}

template <typename W>
void SetFloating(const Format& format, Grid<W>& grid) {
  using F = Ieee<W>;
  const int mantissa_bits = format.mantissa_bits();
  const int least_exponent = 1 - format.bias();
  grid.dropped = F::kMantissaBits - mantissa_bits;
  grid.least_power = std::ldexp(W{1}, least_exponent);
  grid.spacing_ratio = std::ldexp(W{1}, -mantissa_bits);
  grid.has_normal_powers = grid.least_power >= F::kLeastNormal;
  grid.half_binade = 1 / (2 * grid.spacing_ratio);
  // A format's lowest binade has the spacing of its subnormals, so it may be rounded either way.
  grid.first_normal = std::max(grid.least_power, F::kLeastNormal);
  grid.magic = std::ldexp(grid.least_power, grid.dropped);
  // A subtraction that gives a subnormal is slow, but only it can take the sign off a zero.
  const bool same_subnormals =
      grid.least_power == F::kLeastNormal && format.specials() != Specials::kFnuz;
  grid.bits_from = same_subnormals ? 0 : grid.first_normal;
  grid.magic_below = same_subnormals ? 1 : grid.magic;
  const Word<W> last_bit = Word<W>{1} << grid.dropped;
  grid.kept_mask = ~(last_bit - 1);
  grid.below_half = (last_bit - 1) >> 1;
  grid.odd_mask = grid.dropped > 0 ? 1 : 0;
  // The magic must stay finite and leave room for a sign, and the code's parity must be the step's.
  const int top_exponent = std::ilogb(format.max());
  grid.narrow = mantissa_bits > 0 && grid.dropped >= 2 && top_exponent + grid.dropped < F::kBias &&
                grid.has_normal_powers;
  grid.top_power = host::ToBits(std::ldexp(W{1}, top_exponent));
  grid.magic_offset = grid.dropped * F::kUnit + F::kUnit / 2;
  // With no mantissa the code is the exponent field, whose parity depends on the bias.
  grid.odd_flip = mantissa_bits == 0 ? (F::kBias - format.bias()) & 1 : 0;
}

// What a value must exceed to take `upper` in place of `lower`.
template <typename W>
W ThresholdBetween(W lower, W upper, Rounding rounding) {
  const auto before = [](W value) { return std::nextafter(value, -Ieee<W>::kInfinity); };
  // Between neighbouring floats the middle is one of them.
  const W middle = (lower + upper) / 2;
  const auto halfway = [&](bool tie_rises) {
    return std::clamp(tie_rises ? before(middle) : middle, lower, before(upper));
  };
  switch (rounding) {
    case Rounding::kNearestEven:
      return halfway(false);
    case Rounding::kNearestAway:
      return halfway(upper > -lower);
    case Rounding::kNearestZero:
      return halfway(upper < -lower);
    case Rounding::kTowardZero:
      return upper < -lower ? lower : before(upper);
    case Rounding::kUp:
      return lower;
    default:
      // Stochastic rounding too starts from the lower.
      return before(upper);
  }
}

}  // namespace

Precision PrecisionOf(const Format& format) {
  // A format with no zero has no subnormals: its exponent field 0 is a normal number.
  const int least_field = format.is_scale_only() ? 0 : 1;
  return {"", format.mantissa_bits(), least_field - format.bias(), format.max()};
}

double SpacingAt(double magnitude, const Precision& precision) {
  const int exponent = std::max(std::ilogb(magnitude), precision.least_normal_exponent);
  return std::ldexp(1.0, exponent - precision.mantissa_bits);
}

template <typename W>
Grid<W> MakeGrid(const Format& format, Rounding rounding, const Precision& dtype) {
  Grid<W> grid{};
  grid.integer = format.is_integer();
  grid.rounding = rounding;
  SetThresholds(grid);
  if (format.is_code_book()) {
    grid.code_book = true;
    grid.low = static_cast<W>(std::clamp(format.min(), -dtype.max, dtype.max));
    grid.high = static_cast<W>(std::clamp(format.max(), -dtype.max, dtype.max));
    return grid;
  }
  grid.magic = Ieee<W>::kWhole;
  if (!grid.integer) SetFloating(format, grid);
  const double low = format.min();
  grid.high = static_cast<W>(CommonBound(format.max(), format, dtype));
  grid.low = static_cast<W>(low < 0 ? -CommonBound(-low, format, dtype) : low);
  grid.zero = grid.integer || format.specials() == Specials::kFnuz ? W{0} : -W{0};
  grid.low += grid.zero;
  return grid;
}

template <typename W>
Book<W> MakeBook(const Format& format, Rounding rounding) {
  constexpr int kLength = Format::kLongestCodeBook;
  const std::vector<float> values = format.values();
  const int last = static_cast<int>(values.size()) - 1;
  const auto at = [&](int code) -> W { return values.at(std::min(code, last)); };
  Book<W> book{};
  for (int code = 0; code < kLength; ++code) {
    (code % 2 == 0 ? book.even : book.odd)[code / 2] = at(code);
    if (code == 0) continue;
    // Code 8 is the search's first threshold, then come 4 and 12, and so on.
    book.thresholds[(kLength + code) >> (__builtin_ctz(code) + 1)] =
        code <= last ? ThresholdBetween(at(code - 1), at(code), rounding) : Ieee<W>::kInfinity;
  }
  book.low_edge = at(0) - (at(1) - at(0)) / 2;
  book.high_edge = at(last) + (at(last) - at(last - 1)) / 2;
  book.is_short = last < 4;
  return book;
}

template <typename W>
Coding<W> MakeCoding(const Format& format, const Grid<W>& grid) {
  constexpr Word<W> kOne = 1;
  Coding<W> coding{};
  coding.bytes = format.code_size();
  if (format.is_code_book()) return coding;
  if (format.is_integer()) {
    coding.sign = format.is_signed() ? kOne << (8 * coding.bytes - 1) : 0;
    return coding;
  }
  const Word<W> unit = kOne << format.mantissa_bits();
  coding.sign = kOne << (format.bits() - 1);
  coding.to_sign = 8 * int{sizeof(W)} - format.bits();
  coding.rebias = static_cast<Word<W>>(Ieee<W>::kBias - format.bias()) * unit;
  coding.finer = grid.magic < Ieee<W>::kLeastNormal ? 1 : 0;
  coding.first_normal = host::Encode(grid.first_normal, grid, coding);
  coding.largest = host::Encode(grid.high, grid, coding);
  coding.has_nan = format.has_nan();
  const Specials specials = format.specials();
  coding.infinity = specials == Specials::kIeee ? coding.sign - unit : 0;
  coding.nan = specials == Specials::kIeee   ? coding.infinity + unit / 2
               : specials == Specials::kFn   ? coding.sign - 1
               : specials == Specials::kFnuz ? coding.sign
                                             : 0;
  return coding;
}

template Grid<float> MakeGrid(const Format&, Rounding, const Precision&);
template Grid<double> MakeGrid(const Format&, Rounding, const Precision&);
template Book<float> MakeBook(const Format&, Rounding);
template Book<double> MakeBook(const Format&, Rounding);
template Coding<float> MakeCoding(const Format&, const Grid<float>&);
template Coding<double> MakeCoding(const Format&, const Grid<double>&);

}  // namespace fakequant::internal

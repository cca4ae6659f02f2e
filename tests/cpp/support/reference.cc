// Formats, rounding and Paddle's arithmetic. Schemes are in reference_schemes.cc.

#include "tests/cpp/support/reference.h"

#include <algorithm>
#include <array>
#include <cfloat>
#include <cmath>

namespace fakequant::testing::reference {
namespace {

int Exponent(double magnitude, const Format& format) {
  return std::max(std::ilogb(magnitude), 1 - format.bias());
}

double Spacing(double magnitude, const Format& format) {
  if (format.is_integer()) return 1;
  return std::ldexp(1.0, Exponent(magnitude, format) - format.mantissa_bits());
}

// The largest magnitude up to `limit` that both the format and the dtype hold.
double Bound(double limit, const Format& format, DType dtype) {
  if (dtype == DType::kFloat64) return limit;
  const double held =
      Round(std::min(limit, Largest(dtype)), FormatOf(dtype), Rounding::kTowardZero);
  return Round(held, format, Rounding::kTowardZero);
}

double Overflow(double x, double bound, const Format& format, const CastOptions& options) {
  const Rounding inward = x > 0 ? Rounding::kDown : Rounding::kUp;
  const bool stays = options.rounding == Rounding::kTowardZero || options.rounding == inward;
  if (options.saturate || !format.has_nan() || (stays && std::isfinite(x))) return bound;
  return format.specials() == Specials::kIeee ? std::copysign(HUGE_VAL, x) : NAN;
}

}  // namespace

const Format& FormatOf(DType dtype) {
  static const std::array<Format, 3> kFormats = {Format::Float(5, 10), Format::Float(8, 7),
                                                 Format::Float(8, 23)};
  return kFormats.at(static_cast<size_t>(dtype));
}

double Largest(DType dtype) {
  constexpr double kLargest[] = {65504, 0x1.fep127, FLT_MAX, DBL_MAX};
  return kLargest[static_cast<int>(dtype)];
}

double Fit(double value, DType dtype) {
  if (dtype == DType::kFloat64) return value;
  if (dtype == DType::kFloat32) return static_cast<float>(value);
  const double rounded = Round(value, FormatOf(dtype), Rounding::kNearestEven);
  return std::abs(rounded) > Largest(dtype) ? std::copysign(HUGE_VAL, value) : rounded;
}

Values Fit(Values values, DType dtype) {
  for (double& value : values) value = Fit(value, dtype);
  return values;
}

double Beside(double value, DType dtype, int direction) {
  const double next = std::nextafter(value, direction * HUGE_VAL);
  if (dtype == DType::kFloat64) return next;
  return Fit(Round(next, FormatOf(dtype), direction > 0 ? Rounding::kUp : Rounding::kDown), dtype);
}

uint64_t Encode(double value, const Format& format) {
  if (format.is_code_book()) {
    const std::vector<float> table = format.values();
    return std::find(table.begin(), table.end(), value) - table.begin();
  }
  if (format.is_integer()) {
    return static_cast<int64_t>(value) & ((int64_t{1} << 8 * format.code_size()) - 1);
  }
  const uint64_t sign = uint64_t{1} << (format.bits() - 1);
  const uint64_t unit = uint64_t{1} << format.mantissa_bits();
  if (std::isnan(value)) {
    if (format.specials() == Specials::kIeee) return sign - unit / 2;
    return format.specials() == Specials::kFnuz ? sign : sign - 1;
  }
  const double magnitude = std::abs(value);
  const uint64_t body = std::isinf(value)
                            ? sign - unit
                            : (Exponent(magnitude, format) + format.bias() - 1) * unit +
                                  static_cast<uint64_t>(magnitude / Spacing(magnitude, format));
  return std::signbit(value) ? sign + body : body;
}

double Decode(uint64_t code, const Format& format) {
  const uint64_t sign = uint64_t{1} << (format.bits() - 1);
  const uint64_t unit = uint64_t{1} << format.mantissa_bits();
  const uint64_t body = code % sign;
  const int field = static_cast<int>(body / unit);
  double magnitude = std::ldexp(static_cast<double>(body % unit + (field > 0 ? unit : 0)),
                                std::max(field, 1) - format.bias() - format.mantissa_bits());
  if (format.specials() == Specials::kIeee && body >= sign - unit) {
    magnitude = body == sign - unit ? HUGE_VAL : NAN;
  }
  if (format.specials() == Specials::kFn && body == sign - 1) return NAN;
  if (format.specials() == Specials::kFnuz && code == sign) return NAN;
  return code >= sign ? -magnitude : magnitude;
}

uint32_t Draw(uint64_t seed, uint64_t index) {
  const auto low = [](uint64_t word) { return static_cast<uint32_t>(word); };
  std::array<uint32_t, 4> c = {low(index / 4), low(index / 4 >> 32), 0, 0};
  for (uint32_t round = 0; round < 10; ++round) {
    const uint64_t first = uint64_t{0xD2511F53} * c[0];
    const uint64_t second = uint64_t{0xCD9E8D57} * c[2];
    c = {low(second >> 32) ^ c[1] ^ (low(seed) + round * 0x9E3779B9U), low(second),
         low(first >> 32) ^ c[3] ^ (low(seed >> 32) + round * 0xBB67AE85U), low(first)};
  }
  return c[index % 4];
}

double Round(double value, const Format& format, Rounding rounding, const Randomness& random,
             uint64_t index) {
  if (!std::isfinite(value)) return value;
  const double magnitude = std::abs(value);
  const double spacing = Spacing(magnitude, format);
  const double below = std::floor(magnitude / spacing) * spacing;
  const double rest = magnitude - below;
  bool away = false;
  switch (rounding) {
    case Rounding::kNearestEven:
      away = 2 * rest == spacing ? Encode(below, format) % 2 == 1 : 2 * rest > spacing;
      break;
    case Rounding::kNearestAway:
      away = 2 * rest >= spacing;
      break;
    case Rounding::kNearestZero:
      away = 2 * rest > spacing;
      break;
    case Rounding::kTowardZero:
      break;
    case Rounding::kUp:
    case Rounding::kDown:
      away = rest > 0 && (value > 0) == (rounding == Rounding::kUp);
      break;
    case Rounding::kStochastic:
      away = Draw(random.seed, random.offset + index) >> (32 - random.bits) <
             std::nearbyint(std::ldexp(rest / spacing, random.bits));
      break;
  }
  return std::copysign(away ? below + spacing : below, value);
}

double RoundToBook(double value, DType dtype, const Format& format, Rounding rounding,
                   const Randomness& random, uint64_t index) {
  const auto fit = [&](double exact) { return Fit(exact, ScaleTypeOf(dtype)); };
  const std::vector<float> table = format.values();
  size_t above = 1;
  while (above + 1 < table.size() && table[above] < value) ++above;
  const double lower = table[above - 1];
  const double upper = table[above];
  const double gap = fit(upper - lower);
  if (!(value >= fit(lower - gap / 2) && value <= fit(upper + gap / 2))) return value;
  if (value <= lower || value >= upper) return value <= lower ? lower : upper;
  const double middle = fit((lower + upper) / 2);
  const double larger = std::abs(upper) > std::abs(lower) ? upper : lower;
  const double smaller = std::abs(upper) < std::abs(lower) ? upper : lower;
  const double nearer = value > middle ? upper : lower;
  const double fraction = std::nearbyint(std::ldexp(fit(fit(value - lower) / gap), random.bits));
  const bool rises = Draw(random.seed, random.offset + index) >> (32 - random.bits) < fraction;
  // In the order of the modes.
  const double taken[] = {nearer,
                          value == middle ? larger : nearer,
                          value == middle ? smaller : nearer,
                          smaller,
                          upper,
                          lower,
                          rises ? upper : lower};
  return taken[static_cast<int>(rounding)];
}

Values Cast(const Values& x, DType dtype, const Format& format, const CastOptions& options) {
  const double high = Bound(format.max(), format, dtype);
  const double low = format.min() < 0 ? -Bound(-format.min(), format, dtype) : format.min();
  const bool signed_zero = !format.is_integer() && format.specials() != Specials::kFnuz;
  Values out(x.size());
  for (size_t i = 0; i < x.size(); ++i) {
    double value = Round(x[i], format, options.rounding, options.random, i);
    if (value > high) {
      value = Overflow(x[i], high, format, options);
    } else if (value < low) {
      value = Overflow(x[i], low, format, options);
    }
    out[i] = value == 0 && !signed_zero ? 0 : value;
  }
  return out;
}

double Level(double x, double range, const LevelOptions& options, DType dtype) {
  const auto fit = [&](double value) { return Fit(value, ScaleTypeOf(dtype)); };
  const Format& format = options.format;
  const double high = options.qmax ? *options.qmax : format.max();
  const double low = options.qmax ? -high - 1 : format.min();
  const double factor = fit(high * fit(1 / (range <= fit(1e-30) ? fit(range + fit(1e-6)) : range)));
  if (!format.is_integer()) {
    return std::clamp(Round(fit(factor * x), format, Rounding::kNearestEven), low, high);
  }
  if (options.round_type == 0) return std::clamp(std::nearbyint(fit(factor * x)), low, high);
  return std::clamp(std::round(fit(factor * std::clamp(x, -range, range))), low, high);
}

double LevelValue(double level, double range, double max_level, DType dtype) {
  const auto fit = [&](double value) { return Fit(value, ScaleTypeOf(dtype)); };
  const double product = fit(level * range);
  const double value =
      std::isinf(product) ? fit(level * fit(range / max_level)) : fit(product / max_level);
  return Fit(std::clamp(value, -Largest(dtype), Largest(dtype)), dtype);
}

}  // namespace fakequant::testing::reference

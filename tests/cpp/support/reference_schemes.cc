// The reference's groups, scales and schemes.

#include <algorithm>
#include <cfloat>
#include <cmath>

#include "tests/cpp/support/reference.h"

namespace fakequant::testing::reference {
namespace {

struct Extremes {
  // The magnitudes of the finite values on each side of 0.
  double below = 0, above = 0;
  bool finite = true;
  Values values;

  void Add(double value) {
    values.push_back(value);
    finite = finite && std::isfinite(value);
    if (!std::isfinite(value)) return;
    below = std::max(below, -value);
    above = std::max(above, value);
  }
};

class Scaler {
 public:
  Scaler(const Scheme& scheme, DType dtype)
      : scheme_(scheme),
        work_(ScaleTypeOf(dtype)),
        low_(scheme.format.min()),
        high_(scheme.format.max()),
        top_(scheme.scale_rule == ScaleRule::kFull ? (high_ - low_) / 2
             : scheme.format.is_code_book() || scheme.scale_rule == ScaleRule::kSigned
                 ? std::max(high_, -low_)
                 : high_) {}

  double TensorScale(const Extremes& all) const {
    const double scale = std::max(F(std::max(all.below, all.above) / F(top_ * 448)), 0x1p-120);
    if (scheme_.second_level != SecondLevel::kPowerOfTwo) return scale;
    const double below = std::ldexp(1, std::ilogb(scale));
    return below == scale ? scale : 2 * below;
  }

  // Of a symmetric scheme. For two levels, the block's own scale.
  double Symmetric(const Extremes& group, double tensor_scale) const {
    const double a = scheme_.scale_rule == ScaleRule::kMean ? MeanMagnitude(group.values, work_)
                     : low_ < 0                             ? std::max(group.below, group.above)
                                                            : group.above;
    if (scheme_.arithmetic == Arithmetic::kPaddle) return a;
    if (scheme_.scale_format == ScaleFormat::kE8m0) return group.finite ? PowerOfTwo(a) : NAN;
    if (scheme_.scale_rule == ScaleRule::kSigned) {
      const double side = -low_ > high_ ? group.below - group.above : group.above - group.below;
      return a == 0 ? 0 : std::copysign(Narrow(F(a / top_)), side);
    }
    if (scheme_.scale_format != ScaleFormat::kE4m3) {
      return a == 0 && scheme_.format.is_code_book() ? 0 : Narrow(F(a / F(top_)));
    }
    static const Format kE4m3 = Format::Float(4, 3, 7, Specials::kFn);
    return Round(std::clamp(F(F(a / top_) / tensor_scale), 0x1p-6, 448.0), kE4m3,
                 Rounding::kNearestEven);
  }

  // The scale and the zero point.
  std::pair<double, double> Asymmetric(const Extremes& group) const {
    const double steps = high_ - low_;
    if (scheme_.scale_rule == ScaleRule::kNudge) {
      const double width = F(group.above + group.below);
      const double scale = Narrow(
          F(std::isinf(width) ? F(group.above / steps) + F(group.below / steps) : width / steps));
      return {scale, std::min(low_ + std::nearbyint(F(group.below / scale)), high_)};
    }
    // Tries every zero point, in more precision than any input has.
    const auto step_for = [&](int k, auto one) {
      return std::max(group.below > 0 ? one * group.below / k : 0,
                      group.above > 0 ? one * group.above / (steps - k) : 0);
    };
    int best = 0;
    for (int k = 1; k <= steps; ++k) best = step_for(k, 1.0L) < step_for(best, 1.0L) ? k : best;
    const double step = step_for(best, 1.0);
    return {Narrow(F(step) < step ? Beside(F(step), work_, 1) : F(step), Rounding::kUp),
            low_ + best};
  }

 private:
  double F(double value) const { return Fit(value, work_); }

  double Narrow(double scale, Rounding rounding = Rounding::kNearestEven) const {
    if (scheme_.scale_format == ScaleFormat::kFloat32) {
      return std::clamp(scale, work_ == DType::kFloat64 ? DBL_MIN : FLT_MIN, Largest(work_));
    }
    const bool half = scheme_.scale_format == ScaleFormat::kFloat16;
    const DType dtype = half ? DType::kFloat16 : DType::kBfloat16;
    return std::clamp(Round(scale, FormatOf(dtype), rounding), half ? 0x1p-24 : 0x1p-126,
                      Largest(dtype));
  }

  double PowerOfTwo(double a) const {
    const ScaleRule rule = scheme_.scale_rule.value_or(ScaleRule::kFloor);
    const double basis = rule == ScaleRule::kRceil ? F(a / top_) : a;
    if (basis == 0) return 0x1p-127;
    int exponent = std::ilogb(basis);
    const double fraction = std::scalbn(basis, -exponent);
    const int fraction_bits =
        scheme_.format.mantissa_bits() - (scheme_.format.is_integer() ? 1 : 0);
    if (rule == ScaleRule::kEven ? fraction >= 2 - std::ldexp(0.5, -fraction_bits)
                                 : rule != ScaleRule::kFloor && fraction > 1) {
      ++exponent;
    }
    if (rule != ScaleRule::kRceil) exponent -= std::ilogb(top_);
    return std::ldexp(1.0, std::clamp(exponent, -127, 127));
  }

  const Scheme& scheme_;
  DType work_;
  double low_, high_;
  // The magnitude of the level that a group's extreme is scaled to.
  double top_;
};

// How many indices along each axis share a scale.
Shape Extents(const Shape& shape, const Scheme& scheme) {
  const int rank = static_cast<int>(shape.size());
  Shape extents = scheme.block.empty() ? shape : Shape(rank, 1);
  if (scheme.block.size() == 2) {
    std::copy(scheme.block.begin(), scheme.block.end(), extents.end() - 2);
  } else if (scheme.axis || !scheme.block.empty()) {
    const int axis = (scheme.axis.value_or(-1) + rank) % rank;
    extents[axis] = scheme.block.empty() ? 1 : scheme.block[0] < 0 ? shape[axis] : scheme.block[0];
  }
  return extents;
}

// Fills in each group's scale. Returns the blocks' own scales, if the scheme has two levels.
Values ComputeScales(const Values& x, const std::vector<int64_t>& groups, DType dtype,
                     const Scheme& scheme, Quantized& result) {
  std::vector<Extremes> extremes(groups.back() + 1);
  Extremes all;
  for (size_t i = 0; i < x.size(); ++i) {
    extremes[groups[i]].Add(x[i]);
    all.Add(x[i]);
  }
  const Scaler scaler(scheme, dtype);
  result.tensor_scale = scaler.TensorScale(all);
  Values block_scales;
  for (const Extremes& group : extremes) {
    auto [scale, zero_point] = scheme.symmetric
                                   ? std::pair(scaler.Symmetric(group, result.tensor_scale), 0.0)
                                   : scaler.Asymmetric(group);
    if (scheme.scale_format == ScaleFormat::kE4m3) {
      block_scales.push_back(scale);
      scale = Fit(result.tensor_scale * scale, ScaleTypeOf(dtype));
    }
    result.scale.push_back(scale);
    result.zero_point.push_back(zero_point);
  }
  return block_scales;
}

}  // namespace

double MeanMagnitude(const Values& values, DType dtype) {
  double largest = 0;
  for (const double value : values) {
    if (std::isfinite(value)) largest = std::max(largest, std::abs(value));
  }
  if (largest == 0) return 0;
  const int unit = std::max(std::ilogb(largest), -1022) - 51;
  __extension__ __int128 units = 0;
  double count = 0;
  for (const double value : values) {
    if (!std::isfinite(value)) continue;
    units += std::llrint(std::ldexp(std::abs(value), -unit));
    ++count;
  }
  const double mean = std::ldexp(static_cast<double>(units) / count, unit);
  return std::min(Fit(mean, ScaleTypeOf(dtype)), largest);
}

std::vector<int64_t> Groups(const Shape& shape, const Scheme& scheme) {
  const Shape extents = Extents(shape, scheme);
  std::vector<int64_t> groups = {0};
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    const int64_t count = (shape[axis] + extents[axis] - 1) / extents[axis];
    std::vector<int64_t> finer;
    for (const int64_t outer : groups) {
      for (int64_t i = 0; i < shape[axis]; ++i) finer.push_back(outer * count + i / extents[axis]);
    }
    groups = std::move(finer);
  }
  return groups;
}

Quantized Quantize(const Values& x, const Shape& shape, DType dtype, const Scheme& scheme,
                   const Randomness& random, const Values& scale, const Values& zero_point) {
  const auto fit = [&](double value) { return Fit(value, ScaleTypeOf(dtype)); };
  const std::vector<int64_t> groups = Groups(shape, scheme);
  Quantized result;
  result.scale = scale;
  result.zero_point = zero_point.empty() ? Values(scale.size()) : zero_point;
  const Values block_scales =
      scale.empty() ? ComputeScales(x, groups, dtype, scheme, result) : Values();

  const Format& format = scheme.format;
  const double high = format.max();
  const double low = format.min();
  const bool paddle = scheme.arithmetic == Arithmetic::kPaddle;
  const bool signed_zero = format.is_integer() ? paddle : format.specials() != Specials::kFnuz;
  for (size_t i = 0; i < x.size(); ++i) {
    const double s = result.scale[groups[i]];
    const double z = result.zero_point[groups[i]];
    const double divisor = s == 0 ? 1 : s;
    double scaled = fit(x[i] / divisor);
    if (paddle) {
      scaled = fit(x[i] * fit(high * fit(1 / (s <= fit(1e-30) ? fit(s + fit(1e-6)) : s))));
    } else if (scheme.arithmetic == Arithmetic::kReciprocal) {
      scaled = fit(x[i] * fit(1 / divisor));
    } else if (!scheme.arithmetic && !block_scales.empty()) {
      scaled = fit(x[i] * fit(fit(1 / result.tensor_scale) / block_scales[groups[i]]));
    }
    const double rounded = format.is_code_book()
                               ? RoundToBook(scaled, dtype, format, scheme.rounding, random, i)
                               : Round(scaled, format, scheme.rounding, random, i);
    double level = std::clamp(rounded, low - z, high - z);
    if (level == 0 && !signed_zero) level = 0;
    const double value = std::clamp(fit(level * s), -Largest(dtype), Largest(dtype));
    result.values.push_back(paddle ? LevelValue(level, s, high, dtype) : Fit(value, dtype));
    const bool encodable = !std::isnan(level) || format.has_nan();
    result.codes.push_back(
        encodable ? static_cast<double>(Encode(z == 0 ? level : level + z, format)) : 0);
    result.inside.push_back(rounded < low - z || rounded > high - z ? 0 : 1);
    result.slopes.push_back(result.inside.back() != 0 ? fit(level - scaled) : level);
  }
  return result;
}

}  // namespace fakequant::testing::reference

#include "funcs/plan/plan.h"

#include <algorithm>
#include <cmath>

#include "core/checks.h"
#include "funcs/math/codes.h"
#include "funcs/math/scales.h"
#include "funcs/plan/tiling.h"

namespace fakequant::internal {
namespace {

using host::Ieee;

template <typename W>
Given<W> Allow(const char* name, const OptionalView<const W>& view, const Shape& shape, W least,
               W most = Ieee<W>::kMax) {
  if (view) CheckShape(name, view->shape, shape);
  return {CheckData(name, view), least, most, false, false, false};
}

template <typename W>
Job<W> BaseJob(const Tiling& tiling, const Grid<W>& grid, const Precision& dtype,
               const Randomness& random = {}) {
  if (random.bits < 1 || random.bits > 23) {
    Fail("random_bits must be from 1 to 23, got ", random.bits);
  }
  Job<W> job{};
  job.tiling = tiling;
  job.random = random;
  const bool draws = grid.rounding == Rounding::kStochastic;
  job.element.branches.rounder = grid.code_book
                                     ? (draws ? Rounder::kStochasticBook : Rounder::kBook)
                                 : draws                                   ? Rounder::kStochastic
                                 : grid.rounding != Rounding::kNearestEven ? Rounder::kThreshold
                                 : grid.integer                            ? Rounder::kEvenInteger
                                 : grid.narrow ? Rounder::kEvenNarrowFloat
                                               : Rounder::kEvenFloat;
  job.element.branches.may_overflow = true;
  job.element.grid = grid;
  job.element.grid.random_bits = random.bits;
  job.element.limit = static_cast<W>(dtype.max);
  job.scales.low = grid.low;
  job.scales.high = grid.high;
  // No level is farther from 0 than this, whatever the zero point.
  const double width = std::max<double>(grid.high, 0) - std::min<double>(grid.low, 0);
  job.scales.safe_scale = static_cast<W>(dtype.max / 2 / std::max(1.0, width));
  return job;
}

template <typename W>
void UsePaddleArithmetic(Job<W>& job) {
  job.scales.method = ScaleMethod::kPaddle;
  job.element.branches.scaling = Scaling::kMultiply;
  job.element.branches.output = Output::kPaddleValue;
  job.element.max_level = job.scales.high;
  job.element.inverse_max_level = 1 / job.scales.high;
  // A value is about as large as its range, but is first multiplied by its level.
  job.scales.safe_scale =
      std::min(job.element.limit / 4, Ieee<W>::kMax / (2 * kLargestPaddleLevel));
  if (job.element.grid.integer) job.element.grid.zero = -W{0};
  Rounder& rounder = job.element.branches.rounder;
  if (rounder == Rounder::kEvenInteger) rounder = Rounder::kSignedInteger;
}

// What funcs/math/quotient.h takes for granted.
template <typename W>
void SetTameScales(Job<W>& job) {
  const Grid<W>& grid = job.element.grid;
  const Branches& branches = job.element.branches;
  ScalePlan<W>& plan = job.scales;
  plan.most_tame = -1;
  if (sizeof(W) > 4 || grid.code_book || branches.rounder == Rounder::kNone) return;
  // A quotient by a negative scale, and a clamp at 0, may each lose the sign of a zero.
  if (std::signbit(grid.zero) && (plan.scale.either_sign || grid.low == 0)) return;
  if (!grid.integer && grid.low != -grid.high) return;
  if (branches.scaling != Scaling::kDivide && branches.output != Output::kPaddleValue) {
    plan.most_tame = plan.safe_scale;
    return;
  }
  // Every quotient below this has the same level.
  const double finest = host::FinestStep(grid);
  const double telling = grid.rounding == Rounding::kStochastic ? finest * 0x1p-25 : finest / 2;
  if (branches.rounder == Rounder::kThreshold || finest < 0x1p-30) return;
  plan.least_tame = static_cast<W>(0x1p-76 / telling);
  plan.most_tame = std::min<W>(plan.safe_scale, 0x1p22F / std::max<W>(grid.high - grid.low, 1));
}

// IEEE 754's overflow: infinity, unless the mode rounds toward zero on that side.
template <typename W>
void AllowOverflow(const Format& format, ElementPlan<W>& element) {
  const Rounding rounding = element.grid.rounding;
  const bool truncates = rounding == Rounding::kTowardZero;
  element.branches.bounds = Bounds::kOverflow;
  element.infinite = format.specials() == Specials::kIeee ? 1 : Ieee<W>::kNan;
  const W overflow = element.infinite * Ieee<W>::kInfinity;
  element.above = truncates || rounding == Rounding::kDown ? element.grid.high : overflow;
  element.below = truncates || rounding == Rounding::kUp ? element.grid.low : -overflow;
}

template <typename W>
void SetScaleFormat(ScaleFormat scale_format, Rounding rounding, ScalePlan<W>& plan) {
  const auto narrow = [&](const Format& format, W least) {
    plan.narrow = true;
    plan.grid = MakeGrid<W>(format, rounding);
    plan.grid.low = least;
  };
  switch (scale_format) {
    case ScaleFormat::kFloat32:
      plan.grid.low = Ieee<W>::kLeastNormal;
      plan.grid.high = Ieee<W>::kMax;
      return;
    case ScaleFormat::kBfloat16:
      return narrow(Format::Float(8, 7), 0x1p-126F);
    case ScaleFormat::kFloat16:
      return narrow(Format::Float(5, 10), 0x1p-24F);
    case ScaleFormat::kE8m0:
      return narrow(Format::E8m0(), 0x1p-127F);
    case ScaleFormat::kE4m3:
      return narrow(Format::Float(4, 3, 7, Specials::kFn), 0x1p-6F);
  }
}

template <typename W>
void SetPowerRule(ScaleRule rule, const Format& format, ScalePlan<W>& plan) {
  plan.method = ScaleMethod::kPowerOfTwo;
  plan.statistic.sees_non_finite = true;
  plan.from_ratio = rule == ScaleRule::kRceil;
  plan.max_exponent = plan.from_ratio ? 0 : std::ilogb(plan.range_level);
  // An integer's top binade has one bit fewer after its leading 1.
  const int fraction_bits = format.mantissa_bits() - (format.is_integer() ? 1 : 0);
  plan.carry = rule == ScaleRule::kFloor  ? 0
               : rule == ScaleRule::kEven ? Ieee<W>::kUnit >> (fraction_bits + 1)
                                          : Ieee<W>::kUnit - 1;
}

template <typename W>
void SetScaleRule(const Scheme& scheme, ScalePlan<W>& plan) {
  const std::optional<ScaleRule> rule = scheme.EffectiveRule();
  SetScaleFormat(scheme.scale_format,
                 rule == ScaleRule::kCover ? Rounding::kUp : Rounding::kNearestEven, plan);
  // W may not hold a float format's max, and then plan.high is the last value that it does.
  const double farthest = std::max(plan.high, -plan.low);
  plan.range_level = static_cast<W>(std::min(scheme.RangeLevel(), farthest));
  plan.method = rule == ScaleRule::kCover   ? ScaleMethod::kCover
                : rule == ScaleRule::kNudge ? ScaleMethod::kNudge
                                            : ScaleMethod::kRatio;
  if (rule && scheme.scale_format == ScaleFormat::kE8m0) SetPowerRule(*rule, scheme.format, plan);
  if (scheme.second_level == SecondLevel::kPowerOfTwo) plan.carry = Ieee<W>::kUnit - 1;
  plan.averages = plan.computed && rule == ScaleRule::kMean;
  if (plan.computed && rule == ScaleRule::kSigned) {
    plan.statistic.two_sided = true;
    plan.farthest_level = -plan.low > plan.high ? plan.low : plan.high;
  }
}

template <typename W>
void CheckWhichAreGiven(const Scheme& scheme, const Scales<const W>& given) {
  const auto refuse = [&](bool condition, const char* message) {
    if (condition) Fail(message, " (the scheme is '", scheme.ToString(), "')");
  };
  refuse(given.scale && given.range, "give scale or range, not both");
  refuse(given.scale && scheme.arithmetic == Arithmetic::kPaddle,
         "arithmetic 'paddle' takes range, not scale");
  refuse(given.range && !scheme.symmetric,
         "range is for symmetric schemes; give scale and zero_point");
  refuse(given.zero_point && scheme.symmetric, "zero_point needs a scheme with symmetric=false");
  refuse(!scheme.symmetric && given.scale.has_value() != given.zero_point.has_value(),
         "an asymmetric scheme takes scale and zero_point together, or neither");
  refuse(
      given.tensor_scale && !scheme.has_tensor_scale(),
      "tensor_scale needs a scheme in two levels, with scale_format=float8_e4m3fn, such as nvfp4");
}

template <typename W>
W LeastGivenScale(const Scheme& scheme) {
  if (scheme.arithmetic != Arithmetic::kReciprocal) return Ieee<W>::kLeast;
  // The least e8m0 scale, which a group of zeros gets, is subnormal in float but has an inverse.
  return Ieee<W>::kLeastNormal / (scheme.scale_format == ScaleFormat::kE8m0 ? 2 : 1);
}

template <typename W>
void SetArithmetic(const Scheme& scheme, const Scales<const W>& given, Job<W>& job) {
  ScalePlan<W>& plan = job.scales;
  if (scheme.arithmetic == Arithmetic::kPaddle) return UsePaddleArithmetic(job);
  const bool two_levels = scheme.has_tensor_scale() && (given.tensor_scale || !given.scale);
  plan.inverts_in_two_steps = two_levels && !scheme.arithmetic;
  // Multiplying by the inverse of a power of two gives the quotient's bits, and sooner.
  plan.inverts = scheme.arithmetic == Arithmetic::kReciprocal ||
                 (plan.method == ScaleMethod::kPowerOfTwo && !given.scale);
  job.element.branches.scaling =
      plan.inverts || plan.inverts_in_two_steps ? Scaling::kMultiply : Scaling::kDivide;
  job.element.branches.output = Output::kValue;
}

template <typename W>
W* Require(const char* name, const OptionalView<W>& view, const Shape& shape,
           const Scheme& scheme) {
  if (!view) Fail("scheme '", scheme.ToString(), "' needs ", name);
  CheckShape(name, view->shape, shape);
  return CheckData(name, view);
}

// The scale or the range, whichever the scheme's arithmetic multiplies a code by.
template <typename W>
W* RequireScale(const Scales<W>& scales, const Shape& shape, const Scheme& scheme) {
  return scheme.arithmetic == Arithmetic::kPaddle ? Require("range", scales.range, shape, scheme)
                                                  : Require("scale", scales.scale, shape, scheme);
}

template <typename W>
std::string ZeroOrScale(const Given<W>& given) {
  return Concat("finite", given.either_sign ? "" : " and not negative",
                given.least == Ieee<W>::kLeast ? "" : " and not subnormal");
}

template <typename W>
void CheckEach(const char* name, const Given<W>& given, int64_t count, bool allow_nan = false) {
  if (given.data == nullptr) return;
  // With no early exit the compiler makes vectors of this, and a block's scale is read in a cycle.
  int suspects = given.whole ? 1 : 0;
  for (int64_t i = 0; i < count; ++i) {
    const W value = given.either_sign ? std::abs(given.data[i]) : given.data[i];
    suspects |= static_cast<int>(!(value >= given.least)) | static_cast<int>(value > given.most);
  }
  for (int64_t i = 0; suspects != 0 && i < count; ++i) {
    const W value = given.data[i];
    if (!std::isnan(host::NanIfBadScale(value, given)) || (allow_nan && std::isnan(value)))
      continue;
    const std::string rule =
        given.or_zero ? ZeroOrScale(given)
        : given.whole ? Concat("a whole number from ", given.least, " to ", given.most)
        : given.least == Ieee<W>::kLeast ? "finite and positive"
                                         : Concat("finite and at least ", given.least);
    Fail(name, " must be ", rule, ", got ", value, count > 1 ? Concat(" at index ", i) : "");
  }
}

}  // namespace

Shape RangeShape(const Shape& shape, std::optional<int> axis) {
  return axis ? Shape{shape[ResolveAxis(*axis, shape)]} : Shape{};
}

template <typename W>
Job<W> Planner<W>::Cast(const Operand& x, const Format& format, const CastOptions& options) {
  CheckHoldsValues(format);
  Job<W> job = BaseJob(TileChannels(x.shape, std::nullopt),
                       MakeGrid<W>(format, options.rounding, x.dtype), x.dtype, options.random);
  if (format.is_code_book()) job.element.book = MakeBook<W>(format, options.rounding);
  if (!options.saturate && format.has_nan()) AllowOverflow(format, job.element);
  SetTameScales(job);
  return job;
}

template <typename W>
Job<W> Planner<W>::Mask(const Operand& x) {
  Job<W> job = BaseJob(TileChannels(x.shape, std::nullopt), Grid<W>{}, x.dtype);
  job.element.branches.rounder = Rounder::kNone;
  job.element.branches.output = Output::kMasked;
  return job;
}

template <typename W>
Job<W> Planner<W>::FakeQuantize(const Operand& x, const Scheme& scheme,
                                const QuantizeOptions<W>& options) {
  scheme.Check();
  const Scales<const W>& given = options.given;
  CheckWhichAreGiven(scheme, given);
  Job<W> job = BaseJob(TileScheme(x.shape, scheme), MakeGrid<W>(scheme.format, scheme.rounding),
                       x.dtype, options.random);
  if (scheme.format.is_code_book()) job.element.book = MakeBook<W>(scheme.format, scheme.rounding);
  if (!scheme.symmetric) job.element.branches.bounds = Bounds::kShifted;
  job.element.keeps_non_finite = options.keep_non_finite;

  ScalePlan<W>& plan = job.scales;
  const Shape shape = scheme.ScaleShape(x.shape);
  plan.scale = Allow("scale", given.scale, shape, LeastGivenScale<W>(scheme));
  plan.scale.either_sign = scheme.has_negative_scales();
  plan.scale.or_zero = scheme.has_zero_scales();
  plan.range = Allow("range", given.range, shape, W{0});
  plan.zero_point = Allow("zero_point", given.zero_point, shape, plan.low, plan.high);
  plan.zero_point.whole = true;
  // From 2^-120 up, neither the step nor its inverse overflows.
  plan.tensor_scale = Allow("tensor_scale", given.tensor_scale, {}, W{0x1p-120F});
  plan.computed = !given.scale && !given.range;
  plan.statistic.two_sided = plan.computed && !(scheme.symmetric && scheme.format.is_signed());
  SetScaleRule(scheme, plan);
  SetArithmetic(scheme, given, job);
  SetTameScales(job);
  return job;
}

template <typename W>
Job<W> Planner<W>::Quantize(const Operand& x, const Scheme& scheme,
                            const QuantizeOptions<W>& options, const Scales<W>& used) {
  if (options.keep_non_finite) Fail("keep_non_finite is for values; codes cannot keep them");
  Job<W> job = FakeQuantize(x, scheme, options);
  job.element.branches.output = Output::kCode;
  job.element.coding = MakeCoding(scheme.format, job.element.grid);
  const Shape shape = scheme.ScaleShape(x.shape);
  job.scales.used_scale = RequireScale(used, shape, scheme);
  if (!scheme.symmetric) {
    job.scales.used_zero_point = Require("zero_point", used.zero_point, shape, scheme);
  }
  CheckData("tensor_scale", used.tensor_scale);
  if (used.tensor_scale) CheckShape("tensor_scale", used.tensor_scale->shape, {});
  return job;
}

template <typename W>
Job<W> Planner<W>::Dequantize(const Operand& out, const Scheme& scheme,
                              const Scales<const W>& scales) {
  RequireScale(scales, scheme.ScaleShape(out.shape), scheme);
  // The scale is the whole step, so the tensor's scale is already in it.
  Job<W> job = FakeQuantize(out, scheme, {{scales.scale, scales.range, scales.zero_point, {}}, {}});
  job.element.branches.reads_codes = true;
  job.element.branches.rounder = Rounder::kNone;
  job.element.branches.scaling = Scaling::kNone;
  job.element.coding = MakeCoding(scheme.format, job.element.grid);
  job.scales.scale.least = Ieee<W>::kLeast;
  // To look up a few values is faster than to take their codes apart.
  if (scheme.format.is_float() && scheme.format.bits() == 4 && !scheme.format.has_nan()) {
    ElementPlan<W>& element = job.element;
    for (int code = 0; code < Format::kLongestCodeBook; ++code) {
      (code % 2 == 0 ? element.book.even : element.book.odd)[code / 2] =
          host::Decode<W>(code, element.grid, element.coding);
    }
    element.grid.code_book = true;
  }
  SetTameScales(job);
  return job;
}

template <typename W>
Sums<W> Planner<W>::Gradients(const Shape& x, const Scheme& scheme, const Scales<const W>& given,
                              const Scales<W>& gradients) {
  if (!given.scale && !given.range) Fail("a learned gradient needs a given scale or range");
  if (gradients.tensor_scale) Fail("tensor_scale has no gradient");
  if ((gradients.scale && !given.scale) || (gradients.range && !given.range) ||
      (gradients.zero_point && !given.zero_point)) {
    Fail("only a scale, range or zero_point that is given has a gradient");
  }
  const Shape shape = scheme.ScaleShape(x);
  return {given.scale ? Require("the gradient of scale", gradients.scale, shape, scheme)
                      : Require("the gradient of range", gradients.range, shape, scheme),
          gradients.zero_point
              ? Require("the gradient of zero_point", gradients.zero_point, shape, scheme)
              : nullptr};
}

template <typename W>
Job<W> Planner<W>::Levels(const Operand& x, const OptionalView<const W>& range,
                          const AbsMaxQuantOptions& options) {
  const Format& format = options.levels.format;
  const int round_type = options.levels.round_type;
  const std::optional<int> qmax = options.levels.qmax;
  CheckHoldsValues(format);
  CheckFitsPaddle(format);
  if (round_type != 0 && round_type != 1) Fail("round_type must be 0 or 1, got ", round_type);
  Grid<W> grid = MakeGrid<W>(format, Rounding::kNearestEven);
  if (grid.low > 0) Fail("format ", format.name(), " has no code for 0");
  if (qmax) {
    if (!format.is_integer()) Fail("qmax needs an integer format, got ", format.name());
    if (*qmax < 1 || *qmax > kLargestPaddleLevel) {
      Fail("qmax must be from 1 to ", kLargestPaddleLevel, ", got ", *qmax);
    }
    grid.high = static_cast<W>(*qmax);
    grid.low = -grid.high - 1;
  }
  if (const std::optional<int> qmin = options.levels.qmin) {
    if (!qmax) Fail("qmin needs a qmax");
    if (*qmin > 0 || *qmin < -kLargestPaddleLevel - 1) {
      Fail("qmin must be from ", -kLargestPaddleLevel - 1, " to 0, got ", *qmin);
    }
    grid.low = static_cast<W>(*qmin);
  }
  if (!options.dequantize) {
    const auto finest_at = [&](double level) {
      return format.is_integer() ? 1 : SpacingAt(level, PrecisionOf(format));
    };
    const W widest = std::max(grid.high, -grid.low - 1);
    const bool held = widest <= x.dtype.max && SpacingAt(widest, x.dtype) <= finest_at(widest) &&
                      SpacingAt(0, x.dtype) <= finest_at(0);
    if (!held) {
      Fail("x is ", x.dtype.name, ", which cannot hold every level of ",
           qmax ? Concat("qmin ", grid.low, " to qmax ", *qmax) : "format " + format.name(),
           "; use a smaller bit_length or format, or a wider x");
    }
  }
  Job<W> job = BaseJob(TileChannels(x.shape, options.axis), grid, x.dtype);
  UsePaddleArithmetic(job);
  if (round_type == 1 && format.is_integer()) job.element.branches.rounder = Rounder::kAwayInteger;
  if (!options.dequantize) job.element.branches.output = Output::kLevel;
  job.scales.range = Allow("scale", range, RangeShape(x.shape, options.axis), W{0});
  job.scales.computed = !range;
  SetTameScales(job);
  return job;
}

template <typename W>
Job<W> Planner<W>::DequantizeLevels(const Operand& x, const LevelRanges<W>& ranges) {
  if (!(ranges.max_range >= Ieee<W>::kLeast && ranges.max_range <= Ieee<W>::kMax)) {
    Fail("max_range must be finite and positive, got ", ranges.max_range);
  }
  Job<W> job = Levels(x, ranges.range, {{Format::Int(8), 0, {}}, ranges.axis, true});
  job.element.branches.rounder = Rounder::kNone;
  job.element.max_level = static_cast<W>(ranges.max_range);
  job.element.branches.scaling = ranges.second_range ? Scaling::kMultiply : Scaling::kNone;
  job.scales.second_range = Allow("the second scale", ranges.second_range, {}, W{0});
  SetTameScales(job);
  return job;
}

template <typename W>
void Planner<W>::CheckValues(const Job<W>& job, bool allow_nan_scale) {
  const ScalePlan<W>& plan = job.scales;
  const int64_t groups = job.tiling.groups;
  CheckEach("scale", plan.scale, groups, allow_nan_scale);
  // Paddle's operators call the range a scale.
  CheckEach(plan.method == ScaleMethod::kPaddle ? "the range (Paddle's scale)" : "range",
            plan.range, groups);
  CheckEach("zero_point", plan.zero_point, groups);
  CheckEach("tensor_scale", plan.tensor_scale, 1);
  CheckEach("the second scale", plan.second_range, 1);
}

template struct Planner<float>;
template struct Planner<double>;

}  // namespace fakequant::internal

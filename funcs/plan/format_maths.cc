// The functions of a format that use the per-value formulas, on the host.

#include <algorithm>
#include <cmath>

#include "core/float_environment.h"
#include "core/text.h"
#include "fakequant/detail/round.h"
#include "fakequant/format.h"
#include "funcs/math/uniform.h"
#include "funcs/plan/grid.h"

namespace fakequant {

using internal::Fail;

FloatInfo Finfo(const Format& format) {
  if (!format.is_float()) Fail("finfo needs a float format, got ", format.name());
  const internal::DefaultFloatEnvironment environment;
  const internal::Precision precision = internal::PrecisionOf(format);
  FloatInfo info{};
  info.bits = format.bits();
  info.nexp = info.iexp = format.exponent_bits();
  info.nmant = format.mantissa_bits();
  info.eps = internal::SpacingAt(1, precision);
  info.epsneg = internal::SpacingAt(0.5, precision);
  info.machep = std::ilogb(info.eps);
  info.negep = std::ilogb(info.epsneg);
  info.max = format.max();
  info.min = format.min();
  info.maxexp = std::ilogb(info.max) + 1;
  info.minexp = precision.least_normal_exponent;
  info.tiny = info.smallest_normal = std::ldexp(1.0, info.minexp);
  info.smallest_subnormal = internal::SpacingAt(info.tiny, precision);
  const auto digits = static_cast<int>(std::floor(-std::log10(info.eps)));
  info.precision = std::max(digits, info.bits >= 8 ? 1 : 0);
  const auto grid = internal::MakeGrid<double>(format, Rounding::kNearestEven);
  info.resolution = std::min(host::RoundFloat(std::pow(10.0, -info.precision), grid), info.max);
  return info;
}

UniformGrid SolveUniform(double low, double high, const Format& format) {
  const internal::DefaultFloatEnvironment environment;
  if (!format.is_integer()) Fail("format must be an integer format, got ", format.name());
  if (!std::isfinite(low) || !std::isfinite(high)) {
    Fail("low and high must be finite, got ", low, " and ", high);
  }
  if (low > high) Fail("low must be at most high, got ", low, " and ", high);
  if (low == 0 && high == 0) Fail("low and high are both 0, so no step is the smallest");
  const auto cover =
      host::SolveCover(std::max(-low, 0.0), std::max(high, 0.0), format.max() - format.min());
  return {std::max(cover.step, host::Ieee<double>::kLeast),
          static_cast<int32_t>(format.min() + cover.steps_below)};
}

}  // namespace fakequant

#include "fakequant/scheme.h"

#include <algorithm>
#include <ostream>
#include <tuple>

#include "core/checks.h"
#include "core/names.h"
#include "core/text.h"

namespace fakequant {
namespace {

using internal::Fail;
using internal::NameOf;

void CheckBlock(const Scheme& scheme) {
  const std::vector<int64_t>& block = scheme.block;
  const bool run = block.size() == 1 && (block[0] > 0 || block[0] == -1);
  const bool tile = block.size() == 2 && block[0] > 0 && block[1] > 0;
  if (!block.empty() && !run && !tile) {
    Fail("block must be a positive length, -1 for a whole axis, or two positive lengths, got ",
         block.size() == 1 ? std::to_string(block[0]) : internal::ShapeText(block));
  }
  if (tile && (scheme.axis || scheme.axis_role != AxisRole::kIndex)) {
    Fail("axis must be None when block is a tile, which always covers the last two axes");
  }
}

void CheckRule(const Scheme& scheme) {
  if (!scheme.scale_rule) return;
  const ScaleRule rule = *scheme.scale_rule;
  const Format& format = scheme.format;
  const auto need = [&](bool holds, const auto&... what) {
    if (!holds) Fail("scale_rule '", NameOf(rule), "' needs ", what...);
  };
  if (rule <= ScaleRule::kNudge) return need(!scheme.symmetric, "symmetric=false");
  if (rule <= ScaleRule::kEven) {
    need(scheme.scale_format == ScaleFormat::kE8m0, "scale_format=float8_e8m0fnu");
    return need(rule != ScaleRule::kEven || !format.is_code_book(), "an integer or float format");
  }
  need(scheme.symmetric, "a symmetric scheme");
  need(format.min() < 0 && format.max() > 0, "a format with values of both signs, got ", format);
  need(scheme.scale_format < ScaleFormat::kE8m0, "a scale_format of float32, bfloat16 or float16");
  need(scheme.arithmetic != Arithmetic::kPaddle, "the arithmetic divide or reciprocal");
}

}  // namespace

void Scheme::Check() const {
  internal::CheckHoldsValues(format);
  CheckBlock(*this);
  if (!symmetric && !format.is_integer()) {
    Fail("symmetric=false needs an integer format, got ", format.name());
  }
  if (!symmetric && scale_format >= ScaleFormat::kE8m0) {
    Fail("symmetric=false needs a scale_format of float32, bfloat16 or float16, got ",
         NameOf(scale_format));
  }
  if (has_tensor_scale() && scale_format != ScaleFormat::kE4m3) {
    Fail("second_level '", NameOf(*second_level), "' needs scale_format=float8_e4m3fn, got ",
         NameOf(scale_format));
  }
  // The tensor's scale divides by 448 times the format's max, which must be finite in float32.
  if (has_tensor_scale() && format.max() >= 0x1p119) {
    Fail("scale_format float8_e4m3fn needs a format whose max is below 2^119, got ", format.name());
  }
  if (symmetric && format.is_integer() && format.min() > 0) {
    Fail("format ", format.name(), " has no code for 0, so it needs symmetric=false");
  }
  CheckRule(*this);
  if (arithmetic == Arithmetic::kPaddle) {
    if (!symmetric || scale_format != ScaleFormat::kFloat32) {
      Fail("arithmetic 'paddle' needs a symmetric scheme with scale_format float32, got '",
           ToString(), "'");
    }
    internal::CheckFitsPaddle(format);
  }
}

std::optional<ScaleRule> Scheme::EffectiveRule() const {
  if (scale_rule) return scale_rule;
  if (!symmetric) return ScaleRule::kCover;
  if (scale_format == ScaleFormat::kE8m0) return ScaleRule::kFloor;
  return std::nullopt;
}

bool Scheme::has_zero_scales() const {
  // No other scale keeps zeros as they are in a code book that lacks 0.
  return has_negative_scales() ||
         (format.is_code_book() && scale_format != ScaleFormat::kE8m0 && !has_tensor_scale());
}

double Scheme::RangeLevel() const {
  // A range does not say on which side its extreme lies.
  if (scale_rule == ScaleRule::kFull || scale_rule == ScaleRule::kSigned) {
    return (format.max() - format.min()) / 2;
  }
  return format.is_code_book() ? std::max(format.max(), -format.min()) : format.max();
}

bool Scheme::operator==(const Scheme& other) const {
  const auto fields = [](const Scheme& s) {
    return std::make_tuple(s.format, s.axis_role == AxisRole::kIndex ? s.axis : std::nullopt,
                           s.axis_role, s.block, s.symmetric, s.rounding, s.scale_format,
                           s.EffectiveRule(), s.arithmetic, s.has_tensor_scale(),
                           s.second_level == SecondLevel::kPowerOfTwo);
  };
  return fields(*this) == fields(other);
}

std::ostream& operator<<(std::ostream& stream, const Scheme& scheme) {
  return stream << scheme.ToString();
}

Shape Scheme::ScaleShape(const Shape& shape) const {
  CheckBlock(*this);
  if (axis_role != AxisRole::kIndex) {
    Fail("axis '", NameOf(axis_role),
         "' is for layers, which know their layout; give an integer here");
  }
  if (block.empty()) return axis ? Shape{shape[internal::ResolveAxis(*axis, shape)]} : Shape{};
  Shape result = shape;
  if (block.size() == 1) {
    int64_t& length = result[internal::ResolveAxis(axis.value_or(-1), shape)];
    length = block[0] == -1 ? 1 : internal::CeilDivide(length, block[0]);
    return result;
  }
  if (shape.size() < 2) {
    Fail("block is a tile, so x needs at least 2 axes, got shape ", internal::ShapeText(shape));
  }
  for (size_t i = 0; i < 2; ++i) {
    int64_t& length = result[shape.size() - 2 + i];
    length = internal::CeilDivide(length, block[i]);
  }
  return result;
}

}  // namespace fakequant

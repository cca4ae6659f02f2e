#pragma once

#include <cstdint>
#include <iosfwd>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "fakequant/export.h"
#include "fakequant/format.h"
#include "fakequant/tensor.h"

namespace fakequant {

// The order of operations around the rounding. Libraries differ here, and so do their bits.
enum class Arithmetic {
  kDivide,      // x / scale, as ONNX
  kReciprocal,  // x * (1 / scale), as PyTorch
  kPaddle,      // (max * (1 / range)) * x, then (code * range) / max
};

// What a computed scale is rounded into. kFloat32 means float64 for float64 input.
enum class ScaleFormat { kFloat32, kBfloat16, kFloat16, kE8m0, kE4m3 };

enum class ScaleRule {
  // For asymmetric schemes.
  kCover,
  kNudge,
  // For e8m0 scales.
  kFloor,
  kCeil,
  kRceil,
  kEven,
  // For symmetric schemes with float32, bfloat16 or float16 scales.
  kFull,    // The largest magnitude is half of the format's width: 7.5 steps of int4.
  kSigned,  // The farthest value is the format's farthest, so the scale may be negative.
  kMean,    // The mean magnitude stands in for the largest.
};

// What stands above the groups' scales.
enum class SecondLevel {
  kNone,
  kTensor,      // One float32 that multiplies them all. They must be e4m3fn.
  kPowerOfTwo,  // The same, rounded up when it is computed, so that its reciprocal is exact.
};

// An axis that a layer resolves for its own layout. Functors refuse all but kIndex.
enum class AxisRole { kIndex, kOut, kIn, kHead };

// A format, which values share a scale, and how that scale is found and applied.
struct FAKEQUANT_API Scheme {
  Format format = Format::Int(8);
  std::optional<int> axis;
  AxisRole axis_role = AxisRole::kIndex;
  // Empty; a run's length, or -1 for the whole axis; or a tile's rows and columns.
  std::vector<int64_t> block;
  bool symmetric = true;
  Rounding rounding = Rounding::kNearestEven;
  ScaleFormat scale_format = ScaleFormat::kFloat32;
  std::optional<ScaleRule> scale_rule;
  std::optional<Arithmetic> arithmetic;
  // By default kTensor for e4m3fn scales, and else kNone.
  std::optional<SecondLevel> second_level = std::nullopt;

  // Reads "int8", "mxfp4" or "uint4:block=32,symmetric=false". Case and spaces do not matter.
  static Scheme Parse(std::string_view text);

  // Every scheme that has a name of its own.
  static std::vector<std::string> Names();

  // The shortest text that Parse reads back to an equal scheme.
  std::string ToString() const;

  // Throws InvalidArgument if the fields do not go together.
  void Check() const;

  // `scale_rule`, or the default one, or nothing if the scale is simply a range over RangeLevel.
  std::optional<ScaleRule> EffectiveRule() const;

  bool has_tensor_scale() const {
    return second_level ? second_level != SecondLevel::kNone : scale_format == ScaleFormat::kE4m3;
  }

  // Whether a group's scale may be negative, and whether it may be 0, as a group of zeros' then is.
  bool has_negative_scales() const { return scale_rule == ScaleRule::kSigned; }
  bool has_zero_scales() const;

  // The level that a symmetric scheme's range is scaled to: 7 for int4, or 7.5 under kFull.
  double RangeLevel() const;

  // The shape of the scales for a tensor of this shape.
  Shape ScaleShape(const Shape& shape) const;

  // A default rule or second level equals the same one spelt out.
  bool operator==(const Scheme& other) const;
  bool operator!=(const Scheme& other) const { return !(*this == other); }
};

// Writes its text.
FAKEQUANT_API std::ostream& operator<<(std::ostream& stream, const Scheme& scheme);

}  // namespace fakequant

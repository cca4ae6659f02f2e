#pragma once

#include <cstdint>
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
};

// An axis that a layer resolves for its own layout. Functors refuse all but kIndex.
enum class AxisRole { kIndex, kOut, kIn };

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

  // Reads "int8", "mxfp4" or "uint4:block=32,symmetric=false". Case and spaces do not matter.
  static Scheme Parse(std::string_view text);

  // The shortest text that Parse reads back to an equal scheme.
  std::string ToString() const;

  // Throws InvalidArgument if the fields do not go together.
  void Check() const;

  // `scale_rule`, or the default one, or nothing if the scheme has no choice of rule.
  std::optional<ScaleRule> EffectiveRule() const;

  // The shape of the scales for a tensor of this shape.
  Shape ScaleShape(const Shape& shape) const;
};

}  // namespace fakequant

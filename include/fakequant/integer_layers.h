#pragma once

// The arithmetic of an engine that runs layers in 8-bit integers, as ONNX Runtime defines it.

#include <cstdint>
#include <optional>

#include "fakequant/context.h"
#include "fakequant/export.h"
#include "fakequant/tensor.h"

namespace fakequant {

// A tensor's codes lie from `low` to `high`, within 0 to 255. A value is (code - zero_point) *
// scale.
struct CodeGrid {
  float scale;
  int zero_point = 0, low = 0, high = 255;
};

// A linear or convolution layer, with a row of `codes` and an element of the others for each
// output.
struct IntegerLayer {
  TensorView<int8_t> codes;
  TensorView<float> scales;
  // In units of the input's scale times the row's.
  TensorView<int32_t> bias;
};

// On the host, turns the codes and scales of a weight W into those of factor * (W x) + bias, as for
// a batch norm that follows, and fills `layer.bias`. Codes only change their sign, unless a bias
// would pass 2^30: then its row's scale is widened, and its codes are rounded again.
FAKEQUANT_API void FoldIntoLayer(const TensorView<const double>& factor,
                                 const TensorView<const double>& bias, float input_scale,
                                 const IntegerLayer& layer);

// From a layer's exact sums of products to its output, with the channels on `axis`. In float32:
//
//   without a grid   out = (sum + bias) * (input_scale * scale)
//   with one         code = round((sum + bias) * ((input_scale * scale) / grid.scale)) + zero_point
//
// Ties go to even, and `out` has the value of the clamped code.
template <typename Context>
struct FAKEQUANT_API RequantizeFunctor {
  void operator()(const Context& context, const TensorView<const int32_t>& sums, int axis,
                  const TensorView<const int32_t>& bias, const TensorView<const float>& scales,
                  float input_scale, const std::optional<CodeGrid>& grid,
                  const TensorView<float>& out) const;
};

// Whether adding values in float32 and rounding gives the engine's code for every pair of codes:
// in either order, on processors with and without a fused multiply-add.
FAKEQUANT_API bool AddIsExact(const CodeGrid& a, const CodeGrid& b, const CodeGrid& sum);

// Whether no mean of `count` values lies so near a tie that float32's errors could decide its code.
FAKEQUANT_API bool MeanIsExact(const CodeGrid& x, int64_t count, const CodeGrid& mean);

}  // namespace fakequant

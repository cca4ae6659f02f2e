#pragma once

// The bodies of Paddle's twelve fake-quantization operators, for any device and without Paddle.
// Outputs are allocated by the caller. Scales and state are float32, or float64 for float64 x.

#include <cstdint>
#include <optional>
#include <vector>

#include "fakequant/format.h"
#include "kernels/buffer.h"

namespace fakequant::kernels {

// The attributes of all twelve, under Paddle's names. Each operator reads only its own.
struct PaddleAttributes {
  // 8 if absent, unless the linear pair has a qmax.
  std::optional<int> bit_length;
  // Stands in for bit_length, qmin and qmax, or the first of quant_bits.
  std::optional<Format> format;
  int round_type = 1;
  // Absent for one scale for the tensor. A negative axis counts from the end.
  std::optional<int> quant_axis;
  bool is_test = false;
  double moving_rate = 0.9;
  int64_t window_size = 10000;
  // If absent, qmax is the largest level of bit_length, and qmin is -qmax - 1.
  std::optional<int> qmin, qmax;
  bool only_observer = false;
  double max_range = 127;
  std::vector<int> quant_bits = {8};
  int x_num_col_dims = 1;
};

// What `out` receives: the levels, or the values that they stand for.
enum class Yield { kLevels, kValues };

struct AverageInputs {
  std::optional<Buffer> scale, accum, state;
};

// Not written under is_test.
struct AverageOutputs {
  Buffer scale, state, accum;
};

struct WindowInputs {
  std::optional<Buffer> scale, iter, scales;
};

// Not written under is_test.
struct WindowOutputs {
  Buffer scale, scales;
};

// fake_[channel_wise_]quantize_[dequantize_]abs_max
FAKEQUANT_API void QuantizeAbsMax(const Device& device, const Buffer& x,
                                  const PaddleAttributes& attributes, Yield yield,
                                  const Buffer& out, const Buffer& out_scale);

// fake_quantize_[dequantize_]moving_average_abs_max
FAKEQUANT_API void QuantizeMovingAverage(const Device& device, const Buffer& x,
                                         const AverageInputs& last,
                                         const PaddleAttributes& attributes, Yield yield,
                                         const Buffer& out, const AverageOutputs& next);

// fake_quantize_range_abs_max
FAKEQUANT_API void QuantizeRange(const Device& device, const Buffer& x, const WindowInputs& last,
                                 const PaddleAttributes& attributes, const Buffer& out,
                                 const WindowOutputs& next);

// moving_average_abs_max_scale, except for its copy of x, which the framework makes.
FAKEQUANT_API void MovingAverageScale(const Device& device, const Buffer& x,
                                      const AverageInputs& last, const PaddleAttributes& attributes,
                                      const AverageOutputs& next);

// fake_dequantize_max_abs
FAKEQUANT_API void DequantizeMaxAbs(const Device& device, const Buffer& x,
                                    const std::optional<Buffer>& scale,
                                    const PaddleAttributes& attributes, const Buffer& out);

// fake_channel_wise_dequantize_max_abs
FAKEQUANT_API void ChannelDequantizeMaxAbs(const Device& device, const Buffer& x,
                                           const std::optional<Buffer>& first_scale,
                                           const std::optional<Buffer>& second_scale,
                                           const PaddleAttributes& attributes, const Buffer& out);

// quantize_linear. Per channel it keeps no average, and writes only `next.scale`.
// Under only_observer, `y` is left for the framework to fill with a copy of x.
FAKEQUANT_API void QuantizeLinear(const Device& device, const Buffer& x, const AverageInputs& last,
                                  const PaddleAttributes& attributes, const Buffer& y,
                                  const AverageOutputs& next);

// dequantize_linear, with the same rule for only_observer.
FAKEQUANT_API void DequantizeLinear(const Device& device, const Buffer& x,
                                    const std::optional<Buffer>& scale,
                                    const PaddleAttributes& attributes, const Buffer& y);

}  // namespace fakequant::kernels

#pragma once

// The operators for any format and scheme, as every framework calls them. Outputs are allocated by
// the caller. Scales are float32, or float64 for float64 x.

#include <optional>

#include "fakequant/functors.h"
#include "kernels/buffer.h"

namespace fakequant::kernels {

struct ScaleBuffers {
  std::optional<Buffer> scale, range, zero_point, tensor_scale;
};

// The dtype of the codes that Quantize writes.
FAKEQUANT_API DType CodeDType(const Format& format);

FAKEQUANT_API void Cast(const Device& device, const Buffer& x, const Format& format,
                        const CastOptions& options, const Buffer& out);

FAKEQUANT_API void FakeQuantize(const Device& device, const Buffer& x, const Scheme& scheme,
                                const ScaleBuffers& given, const Randomness& random,
                                bool keep_non_finite, const Buffer& out,
                                const std::optional<Buffer>& mask);

FAKEQUANT_API void MaskedGradient(const Device& device, const Buffer& out_grad, const Buffer& mask,
                                  const Buffer& x_grad);

FAKEQUANT_API void ClippedGradient(const Device& device, const Buffer& x, const Buffer& out_grad,
                                   const Scheme& scheme, const ScaleBuffers& given,
                                   const Randomness& random, const Buffer& x_grad);

FAKEQUANT_API void LearnedGradient(const Device& device, const Buffer& x, const Buffer& out_grad,
                                   const Scheme& scheme, const ScaleBuffers& given,
                                   const Randomness& random, Estimator estimator,
                                   const Buffer& x_grad, const ScaleBuffers& scale_grads);

FAKEQUANT_API void Quantize(const Device& device, const Buffer& x, const Scheme& scheme,
                            const ScaleBuffers& given, const Randomness& random,
                            const Buffer& codes, const ScaleBuffers& used);

FAKEQUANT_API void Dequantize(const Device& device, const Buffer& codes, const Scheme& scheme,
                              const ScaleBuffers& scales, const Buffer& out);

FAKEQUANT_API void Pack(const Device& device, const Buffer& codes, const Format& format,
                        const Buffer& bytes);

FAKEQUANT_API void Unpack(const Device& device, const Buffer& bytes, const Format& format,
                          const Buffer& codes);

}  // namespace fakequant::kernels

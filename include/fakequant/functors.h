#pragma once

// The functors for any format and scheme.
//
// Context is CPUContext, CUDAContext or HIPContext, and T is float16, bfloat16, float or double.
// `out` has x's shape, and is either x itself or apart from it. A bad scale throws on the CPU.
// On a GPU, where checking would wait for the device, its group's output is NaN.

#include <cstdint>

#include "fakequant/context.h"
#include "fakequant/export.h"
#include "fakequant/format.h"
#include "fakequant/scheme.h"
#include "fakequant/tensor.h"

namespace fakequant {

// The draws of stochastic rounding. Element i takes draw `offset` + i of the seed's stream.
struct Randomness {
  uint64_t seed = 0;
  // If set, the seed is read from here, in the device's memory, when the work runs.
  const uint64_t* device_seed = nullptr;
  uint64_t offset = 0;
  // From 1 to 23.
  int bits = 23;
};

struct CastOptions {
  Rounding rounding = Rounding::kNearestEven;
  bool saturate = true;
  Randomness random;
};

// Rounds each value into the format, once and with no scale.
template <typename Context, typename T>
struct FAKEQUANT_API CastFunctor {
  void operator()(const Context& context, const TensorView<const T>& x, const Format& format,
                  const CastOptions& options, const TensorView<T>& out) const;
};

// The first three have the scheme's ScaleShape, and `tensor_scale` has one element.
template <typename S>
struct Scales {
  // The step between codes.
  OptionalView<S> scale;
  // The magnitude that a symmetric scheme must cover, in place of `scale`.
  OptionalView<S> range;
  // Whole numbers, for asymmetric schemes.
  OptionalView<S> zero_point;
  // The second level of a scheme with e4m3fn scales.
  OptionalView<S> tensor_scale;
};

template <typename S>
struct QuantizeOptions {
  // What is absent is computed from x.
  Scales<const S> given;
  Randomness random;
  // FakeQuantizeFunctor writes NaN and inf as they are, so that loss scaling sees a gradient's
  // overflow. Other elements are unaffected. QuantizeFunctor refuses it, and gradients ignore it.
  bool keep_non_finite = false;
  // FakeQuantizeFunctor fills it for MaskedGradientFunctor, with a byte for each element: 0 where
  // the code was clamped, and else 1. The other functors ignore it.
  OptionalView<uint8_t> mask = std::nullopt;
};

template <typename Context, typename T>
struct FAKEQUANT_API FakeQuantizeFunctor {
  void operator()(const Context& context, const TensorView<const T>& x, const Scheme& scheme,
                  const QuantizeOptions<ScaleType<T>>& options, const TensorView<T>& out) const;
};

// The clipped estimator: `out_grad` where the rounded code lay inside the format, else 0.
template <typename Context, typename T>
struct FAKEQUANT_API ClippedGradientFunctor {
  void operator()(const Context& context, const TensorView<const T>& x,
                  const TensorView<const T>& out_grad, const Scheme& scheme,
                  const QuantizeOptions<ScaleType<T>>& options, const TensorView<T>& x_grad) const;
};

// The same from the forward pass's mask, so that neither x nor its scales need be kept.
template <typename Context, typename T>
struct FAKEQUANT_API MaskedGradientFunctor {
  void operator()(const Context& context, const TensorView<const T>& out_grad,
                  const TensorView<const uint8_t>& mask, const TensorView<T>& x_grad) const;
};

// The gradient of x: a copy of `out_grad`, or what ClippedGradientFunctor gives.
enum class Estimator { kIdentity, kClipped };

// In one pass, the gradients of x and of a learned scale or range and zero point (LSQ).
//
//                    d out / d scale          d out / d zero_point
//   inside           (code - z) - x / scale   0
//   clamped          bound - z                -scale
//
// A NaN in x adds nothing. The gradient of a range is that of the scale over RangeLevel, and
// the rounding of a scale into its format counts as the identity. Sums have the same bits on every
// context. `scale_grads` needs whichever of `scale` and `range` is given, and may have `zero_point`
// if that is. They lie apart from every other tensor.
template <typename Context, typename T>
struct FAKEQUANT_API LearnedGradientFunctor {
  void operator()(const Context& context, const TensorView<const T>& x,
                  const TensorView<const T>& out_grad, const Scheme& scheme,
                  const QuantizeOptions<ScaleType<T>>& options, Estimator estimator,
                  const TensorView<T>& x_grad, const Scales<ScaleType<T>>& scale_grads) const;
};

// Each code takes format.code_size() bytes: an integer's value, a float's bit pattern, or a
// position in a code book.
// `used` receives `range` under Paddle's arithmetic and `scale` otherwise, `zero_point` if the
// scheme is asymmetric, and `tensor_scale` if it has two levels. A NaN that the format cannot
// encode counts as a bad scale.
template <typename Context, typename T>
struct FAKEQUANT_API QuantizeFunctor {
  void operator()(const Context& context, const TensorView<const T>& x, const Scheme& scheme,
                  const QuantizeOptions<ScaleType<T>>& options, const TensorView<void>& codes,
                  const Scales<ScaleType<T>>& used) const;
};

// Turns what QuantizeFunctor wrote into what FakeQuantizeFunctor would have.
template <typename Context, typename T>
struct FAKEQUANT_API DequantizeFunctor {
  void operator()(const Context& context, const TensorView<const void>& codes, const Scheme& scheme,
                  const Scales<const ScaleType<T>>& scales, const TensorView<T>& out) const;
};

}  // namespace fakequant

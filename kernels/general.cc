#include "kernels/general.h"

#include "fakequant/packing.h"

namespace fakequant::kernels {
namespace {

template <typename S>
Scales<S> Views(const ScaleBuffers& buffers) {
  return {View<S>("scale", buffers.scale), View<S>("range", buffers.range),
          View<S>("zero_point", buffers.zero_point), View<S>("tensor_scale", buffers.tensor_scale)};
}

template <typename T>
QuantizeOptions<ScaleType<T>> Options(const ScaleBuffers& given, const Randomness& random) {
  return {Views<const ScaleType<T>>(given), random};
}

TensorView<void> CodeView(const Buffer& codes, const Format& format) {
  if (codes.dtype != CodeDType(format)) {
    internal::Fail<InvalidType>("codes of ", format.name(), " must be ", Name(CodeDType(format)),
                                ", got ", Name(codes.dtype));
  }
  return {codes.data, codes.shape};
}

}  // namespace

const char* Name(DType dtype) {
  constexpr const char* kNames[] = {"float16", "bfloat16", "float32",      "float64",
                                    "int8",    "uint8",    "int16",        "uint16",
                                    "uint32",  "int64",    "another dtype"};
  return kNames[static_cast<int>(dtype)];
}

DType CodeDType(const Format& format) {
  const bool is_signed = format.is_integer() && format.is_signed();
  if (format.code_size() == 1) return is_signed ? DType::kInt8 : DType::kUint8;
  if (format.code_size() == 2) return is_signed ? DType::kInt16 : DType::kUint16;
  return DType::kUint32;
}

void Cast(const Device& device, const Buffer& x, const Format& format, const CastOptions& options,
          const Buffer& out) {
  Dispatch(device, "x", x.dtype, [&](const auto& context, auto type) {
    using T = decltype(type);
    Call<CastFunctor, T>(context, View<const T>("x", x), format, options, View<T>("out", out));
  });
}

void FakeQuantize(const Device& device, const Buffer& x, const Scheme& scheme,
                  const ScaleBuffers& given, const Randomness& random, bool keep_non_finite,
                  const Buffer& out, const std::optional<Buffer>& mask) {
  Dispatch(device, "x", x.dtype, [&](const auto& context, auto type) {
    using T = decltype(type);
    auto options = Options<T>(given, random);
    options.keep_non_finite = keep_non_finite;
    options.mask = View<uint8_t>("mask", mask);
    Call<FakeQuantizeFunctor, T>(context, View<const T>("x", x), scheme, options,
                                 View<T>("out", out));
  });
}

void MaskedGradient(const Device& device, const Buffer& out_grad, const Buffer& mask,
                    const Buffer& x_grad) {
  Dispatch(device, "out_grad", out_grad.dtype, [&](const auto& context, auto type) {
    using T = decltype(type);
    Call<MaskedGradientFunctor, T>(context, View<const T>("out_grad", out_grad),
                                   View<const uint8_t>("mask", mask), View<T>("x_grad", x_grad));
  });
}

void ClippedGradient(const Device& device, const Buffer& x, const Buffer& out_grad,
                     const Scheme& scheme, const ScaleBuffers& given, const Randomness& random,
                     const Buffer& x_grad) {
  Dispatch(device, "x", x.dtype, [&](const auto& context, auto type) {
    using T = decltype(type);
    Call<ClippedGradientFunctor, T>(context, View<const T>("x", x),
                                    View<const T>("out_grad", out_grad), scheme,
                                    Options<T>(given, random), View<T>("x_grad", x_grad));
  });
}

void LearnedGradient(const Device& device, const Buffer& x, const Buffer& out_grad,
                     const Scheme& scheme, const ScaleBuffers& given, const Randomness& random,
                     Estimator estimator, const Buffer& x_grad, const ScaleBuffers& scale_grads) {
  Dispatch(device, "x", x.dtype, [&](const auto& context, auto type) {
    using T = decltype(type);
    Call<LearnedGradientFunctor, T>(context, View<const T>("x", x),
                                    View<const T>("out_grad", out_grad), scheme,
                                    Options<T>(given, random), estimator, View<T>("x_grad", x_grad),
                                    Views<ScaleType<T>>(scale_grads));
  });
}

void Quantize(const Device& device, const Buffer& x, const Scheme& scheme,
              const ScaleBuffers& given, const Randomness& random, const Buffer& codes,
              const ScaleBuffers& used) {
  Dispatch(device, "x", x.dtype, [&](const auto& context, auto type) {
    using T = decltype(type);
    Call<QuantizeFunctor, T>(context, View<const T>("x", x), scheme, Options<T>(given, random),
                             CodeView(codes, scheme.format), Views<ScaleType<T>>(used));
  });
}

void Dequantize(const Device& device, const Buffer& codes, const Scheme& scheme,
                const ScaleBuffers& scales, const Buffer& out) {
  Dispatch(device, "out", out.dtype, [&](const auto& context, auto type) {
    using T = decltype(type);
    Call<DequantizeFunctor, T>(context, CodeView(codes, scheme.format), scheme,
                               Views<const ScaleType<T>>(scales), View<T>("out", out));
  });
}

void Pack(const Device& device, const Buffer& codes, const Format& format, const Buffer& bytes) {
  std::visit(
      [&](const auto& context) {
        PackFunctor<std::decay_t<decltype(context)>>()(context, CodeView(codes, format), format,
                                                       View<uint8_t>("bytes", bytes));
      },
      device);
}

void Unpack(const Device& device, const Buffer& bytes, const Format& format, const Buffer& codes) {
  std::visit(
      [&](const auto& context) {
        UnpackFunctor<std::decay_t<decltype(context)>>()(
            context, View<const uint8_t>("bytes", bytes), format, CodeView(codes, format));
      },
      device);
}

}  // namespace fakequant::kernels

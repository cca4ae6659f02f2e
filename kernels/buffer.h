#pragma once

// Tensors and devices whose types are known only at run time, as frameworks hand them over.

#include <cstdint>
#include <optional>
#include <type_traits>
#include <variant>

#include "core/text.h"
#include "fakequant/context.h"
#include "fakequant/tensor.h"

namespace fakequant::kernels {

enum class DType {
  kFloat16,
  kBfloat16,
  kFloat32,
  kFloat64,
  kInt8,
  kUint8,
  kInt16,
  kUint16,
  kUint32,
  kInt64,
  kOther,
};

FAKEQUANT_API const char* Name(DType dtype);

// Dense and row-major.
struct Buffer {
  void* data = nullptr;
  DType dtype = DType::kOther;
  Shape shape;
};

using Device = std::variant<CPUContext, CUDAContext, HIPContext>;

template <typename T>
inline constexpr DType kDTypeOf = std::is_same_v<T, float16>    ? DType::kFloat16
                                  : std::is_same_v<T, bfloat16> ? DType::kBfloat16
                                  : std::is_same_v<T, float>    ? DType::kFloat32
                                  : std::is_same_v<T, double>   ? DType::kFloat64
                                  : std::is_same_v<T, uint8_t>  ? DType::kUint8
                                  : std::is_same_v<T, int64_t>  ? DType::kInt64
                                                                : DType::kOther;

// `name` is the argument's, for the error.
template <typename T>
TensorView<T> View(const char* name, const Buffer& buffer) {
  constexpr DType kExpected = kDTypeOf<std::remove_const_t<T>>;
  if (buffer.dtype != kExpected) {
    internal::Fail<InvalidType>(name, " must be ", Name(kExpected), ", got ", Name(buffer.dtype));
  }
  return {static_cast<T*>(buffer.data), buffer.shape};
}

template <typename T>
OptionalView<T> View(const char* name, const std::optional<Buffer>& buffer) {
  if (!buffer) return std::nullopt;
  return View<T>(name, *buffer);
}

// Calls body(context, T{}) with the device's context and the float type T of argument `name`.
template <typename Body>
void Dispatch(const Device& device, const char* name, DType dtype, const Body& body) {
  std::visit(
      [&](const auto& context) {
        switch (dtype) {
          case DType::kFloat16:
            return body(context, float16{});
          case DType::kBfloat16:
            return body(context, bfloat16{});
          case DType::kFloat32:
            return body(context, float{});
          case DType::kFloat64:
            return body(context, double{});
          default:
            internal::Fail<InvalidType>(
                name, " must be float16, bfloat16, float32 or float64, got ", Name(dtype));
        }
      },
      device);
}

// Calls Functor<Context, T> without spelling out the context's type.
template <template <typename, typename> class Functor, typename T, typename Context,
          typename... Arguments>
void Call(const Context& context, const Arguments&... arguments) {
  Functor<Context, T>()(context, arguments...);
}

}  // namespace fakequant::kernels

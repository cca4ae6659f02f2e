#pragma once

// For a Paddle operator of your own. This is the one header that needs Paddle's, so fakequant.h
// leaves it out. Once it is included, PD_KERNEL, PD_INFER_SHAPE and PD_INFER_DTYPE turn every
// exception into one of Paddle's.

#include <memory>
#include <new>
#include <stdexcept>
#include <string_view>
#include <type_traits>
#include <utility>

#include "fakequant/detail/fail.h"
#include "fakequant/fakequant.h"
#include "paddle/common/enforce.h"
#include "paddle/phi/api/ext/op_meta_info.h"
#include "paddle/phi/api/include/api.h"
#include "paddle/phi/api/include/context_pool.h"
#include "paddle/phi/core/dense_tensor.h"
#include "paddle/phi/core/device_context.h"
#include "paddle/phi/core/kernel_factory.h"

#if defined(PADDLE_WITH_CUDA) || defined(PADDLE_WITH_HIP)
#define FAKEQUANT_PADDLE_GPU
#include "paddle/phi/backends/gpu/gpu_context.h"
#include "paddle/phi/backends/gpu/gpu_info.h"
#endif

namespace fakequant::pd {
namespace detail {

using Pool = paddle::experimental::DeviceContextPool;

// The predictor runs convolutions and much else on oneDNN, whose results are in an order of its
// own. It reorders them for Paddle's operators with this kernel, but not for custom ones.
inline paddle::Tensor FromOneDNN(const paddle::Tensor& tensor) {
  const phi::Kernel& kernel = phi::KernelFactory::Instance().SelectKernel(
      "onednn_to_paddle_layout", {phi::Backend::CPU, phi::DataLayout::ALL_LAYOUT, tensor.dtype()});
  if (!kernel.IsValid()) throw std::runtime_error("this Paddle cannot reorder oneDNN's tensors");
  using phi::DenseTensor;
  using Function = void (*)(const phi::DeviceContext&, const DenseTensor&, int, DenseTensor*);
  const auto plain = std::make_shared<DenseTensor>();
  kernel.GetVariadicKernelFn<Function>()(*Pool::Instance().Get(phi::CPUPlace()),
                                         static_cast<const DenseTensor&>(*tensor.impl()),
                                         static_cast<int>(phi::DataLayout::ANY), plain.get());
  // The kernel may have moved the channels' axis, and leaves the strides to its caller.
  plain->set_strides(phi::DenseTensorMeta::calc_strides(plain->dims()));
  return paddle::Tensor(plain);
}

}  // namespace detail

template <typename T>
inline constexpr phi::DataType kDataType = phi::CppTypeToDataType<T>::Type();
template <>
inline constexpr phi::DataType kDataType<float16> = phi::DataType::FLOAT16;
template <>
inline constexpr phi::DataType kDataType<bfloat16> = phi::DataType::BFLOAT16;

// Throws for a tensor that is absent, sparse, distributed, freed or lazy.
inline void CheckReadable(std::string_view name, const paddle::Tensor& tensor) {
  if (tensor.defined() && !tensor.is_dense_tensor()) {
    internal::Fail<InvalidType>(
        name, " must be a dense tensor, got a ",
        tensor.is_dist_tensor() ? "distributed one; pass paddle.distributed.unshard_dtensor of it"
                                : "sparse one; call to_dense() first");
  }
  if (!tensor.defined() || (tensor.numel() != 0 && !tensor.initialized())) {
    internal::Fail(name,
                   " holds no data: it has been freed, or was made under LazyGuard and still needs "
                   "initialize()");
  }
}

// A tensor's place or, if it is in pinned memory as a GPU DataLoader's batches are, the thread's
// current GPU. Paddle's own operators do the same.
inline phi::Place PlaceToRun(const paddle::Tensor& tensor) {
#ifdef FAKEQUANT_PADDLE_GPU
  if (tensor.is_gpu_pinned()) return paddle::DefaultGPUPlace();
#endif
  return tensor.has_allocation() ? tensor.place() : phi::CPUPlace();
}

// Makes a GPU the thread's current one while the result lives. Paddle's copies and casts run there.
[[nodiscard]] inline std::shared_ptr<void> MakeCurrent([[maybe_unused]] const phi::Place& place) {
#ifdef FAKEQUANT_PADDLE_GPU
  if (place.GetType() == phi::AllocationType::GPU) {
    return std::make_shared<phi::backends::gpu::GPUDeviceGuard>(place.GetDeviceId());
  }
#endif
  return nullptr;
}

// The same values at `place`, dense and row-major. It copies only if it must, and leaves what
// cannot be read for View to refuse.
inline paddle::Tensor Fetch(paddle::Tensor tensor, const phi::Place& place) {
  if (!tensor.initialized() || !tensor.is_dense_tensor() || tensor.numel() == 0) return tensor;
  if (tensor.layout() == phi::DataLayout::ONEDNN) tensor = detail::FromOneDNN(tensor);
  if (!tensor.is_contiguous()) {
    const auto current = MakeCurrent(tensor.place());
    tensor = tensor.contiguous();
  }
  return tensor.place() == place ? tensor : tensor.copy_to(place, /*blocking=*/true);
}

// As paddle::empty, which would look up and run a kernel, at several times the cost.
inline paddle::Tensor Empty(const Shape& shape, phi::DataType dtype, const phi::Place& place) {
  const auto dense = std::make_shared<phi::DenseTensor>(
      std::shared_ptr<phi::Allocation>(), phi::DenseTensorMeta(dtype, common::make_ddim(shape)));
  // Only the context knows that a CUDA graph being captured has a pool of its own.
  detail::Pool::Instance().Get(place)->Alloc(dense.get(), dtype);
  return paddle::Tensor(dense);
}

// Lends the tensor's memory, so the tensor must outlive the view. T may be const, and void takes
// any dtype. `name` is for errors.
template <typename T>
TensorView<T> View(const paddle::Tensor& tensor, std::string_view name = "a tensor") {
  CheckReadable(name, tensor);
  if constexpr (!std::is_void_v<T>) {
    constexpr phi::DataType kExpected = kDataType<std::remove_const_t<T>>;
    if (tensor.dtype() != kExpected) {
      internal::Fail<InvalidType>(name, " must be ", phi::DataTypeToString(kExpected), ", got ",
                                  phi::DataTypeToString(tensor.dtype()));
    }
  }
  if (tensor.numel() == 0) return {nullptr, tensor.shape()};
  if (tensor.layout() == phi::DataLayout::ONEDNN || !tensor.is_contiguous()) {
    internal::Fail(name, " is not dense and row-major; pass it through fakequant::pd::Fetch first");
  }
  return {static_cast<T*>(const_cast<void*>(tensor.data())), tensor.shape()};
}

// Returns body(context), with the context of a place and, on a GPU, of Paddle's stream there.
template <typename Body>
auto WithContext(const phi::Place& place, const Body& body) {
  if (place.GetType() == phi::AllocationType::CPU) return body(CPUContext());
  if (place.GetType() != phi::AllocationType::GPU) {
    internal::Fail("tensors must be on the CPU or a GPU, got ", place);
  }
#ifdef FAKEQUANT_PADDLE_GPU
#ifdef PADDLE_WITH_CUDA
  using Context = CUDAContext;
#else
  using Context = HIPContext;
#endif
  // Paddle's allocator orders reuse on the context's stream.
  const auto allocate = [place](size_t bytes) {
    paddle::Tensor memory = Empty({static_cast<int64_t>(bytes)}, phi::DataType::UINT8, place);
    return Scratch(memory.impl(), bytes == 0 ? nullptr : memory.data());
  };
  const auto current = MakeCurrent(place);
  auto* const stream = detail::Pool::Instance().Get<phi::AllocationType::GPU>(place)->stream();
  return body(Context(place.GetDeviceId(), stream, allocate));
#else
  internal::Fail<DeviceError>(
      "x is on ", place,
      ", but this operator was built against a Paddle without GPU support. Build it again with "
      "your GPU Paddle installed: for fakequant's own, run `pip install --no-build-isolation "
      "--force-reinstall --no-deps .` in its source folder");
#endif
}

// Calls body(context, T{}) for the place and the float dtype of x.
template <typename Body>
void Dispatch(const paddle::Tensor& x, const Body& body) {
  CheckReadable("x", x);
  WithContext(PlaceToRun(x), [&](const auto& context) {
    if (x.dtype() == kDataType<float>) return body(context, float{});
    if (x.dtype() == kDataType<double>) return body(context, double{});
    if (x.dtype() == kDataType<float16>) return body(context, float16{});
    if (x.dtype() == kDataType<bfloat16>) return body(context, bfloat16{});
    internal::Fail<InvalidType>("x must be float16, bfloat16, float32 or float64, got ",
                                phi::DataTypeToString(x.dtype()));
  });
}

// In a catch block, throws the current exception again as Paddle's: any other would end Python.
[[noreturn]] inline void RethrowAsPaddle() {
  namespace errors = common::errors;
  try {
    throw;
  } catch (const common::enforce::EnforceNotMet&) {
    throw;
  } catch (const InvalidType& error) {
    PADDLE_THROW(errors::InvalidType("%s", error.what()));
  } catch (const std::invalid_argument& error) {
    PADDLE_THROW(errors::InvalidArgument("%s", error.what()));
  } catch (const std::bad_alloc& error) {
    PADDLE_THROW(errors::ResourceExhausted("%s", error.what()));
  } catch (const std::exception& error) {
    PADDLE_THROW(errors::Unavailable("%s", error.what()));
  }
}

namespace detail {

template <auto kFunction, typename Result, typename... Arguments>
Result Guarded(Arguments... arguments) {
  try {
    return kFunction(std::forward<Arguments>(arguments)...);
  } catch (...) {
    RethrowAsPaddle();
  }
}

// What Paddle's own three macros make of a function, before they are replaced below.
template <auto kFunction>
constexpr paddle::KernelFunc kKernel = PD_KERNEL(*kFunction);
template <auto kFunction>
constexpr paddle::InferShapeFunc kInferShape = PD_INFER_SHAPE(*kFunction);
template <auto kFunction>
constexpr paddle::InferDtypeFunc kInferDtype = PD_INFER_DTYPE(*kFunction);

template <auto kFunction>
decltype(kFunction) Guard() {
  return Guarded<kFunction>;
}

}  // namespace detail
}  // namespace fakequant::pd

#undef PD_KERNEL
#undef PD_INFER_SHAPE
#undef PD_INFER_DTYPE
// NOLINTBEGIN(bugprone-macro-parentheses): `kind` is a template
#define FAKEQUANT_GUARD(kind, ...) \
  ::fakequant::pd::detail::Guard<::fakequant::pd::detail::kind<&__VA_ARGS__>>()
// NOLINTEND(bugprone-macro-parentheses)
#define PD_KERNEL(...) FAKEQUANT_GUARD(kKernel, __VA_ARGS__)
#define PD_INFER_SHAPE(...) FAKEQUANT_GUARD(kInferShape, __VA_ARGS__)
#define PD_INFER_DTYPE(...) FAKEQUANT_GUARD(kInferDtype, __VA_ARGS__)

#include "ops/paddle/device.h"

#include "core/text.h"
#include "paddle/phi/api/include/context_pool.h"
#include "paddle/phi/api/include/tensor.h"
#include "paddle/phi/common/place.h"
#include "paddle/phi/core/allocator.h"

#if defined(PADDLE_WITH_CUDA) || defined(PADDLE_WITH_HIP)
#include "paddle/phi/backends/gpu/gpu_context.h"
#endif

namespace fakequant::plugin {
namespace {

#if defined(PADDLE_WITH_CUDA) || defined(PADDLE_WITH_HIP)

#ifdef PADDLE_WITH_CUDA
using Context = CUDAContext;
#else
using Context = HIPContext;
#endif

kernels::Device GPUAt(const paddle::Tensor& tensor) {
  const phi::Place& place = tensor.place();
  // Tensor::stream() is that of the current GPU, which need not be the tensor's.
  const phi::GPUContext* context =
      paddle::experimental::DeviceContextPool::Instance().Get<phi::AllocationType::GPU>(place);
  // Paddle's allocator for a place orders reuse on the current stream of that place.
  phi::Allocator* allocator = paddle::GetAllocator(place);
  return Context(place.GetDeviceId(), context->stream(), [allocator](size_t bytes) {
    const std::shared_ptr<phi::Allocation> allocation = allocator->Allocate(bytes);
    return Scratch(allocation, allocation->ptr());
  });
}

#else

kernels::Device GPUAt(const paddle::Tensor& tensor) {
  internal::Fail<DeviceError>(
      "x is on ", tensor.place(),
      ", but fakequant's plugin was built against a Paddle without GPU support. With your GPU "
      "Paddle installed, run `pip install --no-build-isolation --force-reinstall --no-deps .` in "
      "fakequant's source folder");
}

#endif

}  // namespace

kernels::Device DeviceOf(const paddle::Tensor& tensor) {
  if (tensor.is_cpu()) return CPUContext();
  if (tensor.is_gpu()) return GPUAt(tensor);
  internal::Fail("x must be on the CPU or a GPU, got ", tensor.place());
}

paddle::Tensor Unpinned(const paddle::Tensor& tensor) {
#if defined(PADDLE_WITH_CUDA) || defined(PADDLE_WITH_HIP)
  if (tensor.is_gpu_pinned()) return tensor.copy_to(paddle::DefaultGPUPlace(), /*blocking=*/true);
#endif
  return tensor;
}

}  // namespace fakequant::plugin

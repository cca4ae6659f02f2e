#include "ops/paddle/device.h"

#include <cstddef>

#include "core/huge_pages.h"
#include "core/text.h"
#include "paddle/phi/api/include/context_pool.h"
#include "paddle/phi/core/dense_tensor.h"
#include "paddle/phi/core/device_context.h"

#if defined(PADDLE_WITH_CUDA) || defined(PADDLE_WITH_HIP)
#define FAKEQUANT_PADDLE_GPU
#include "paddle/phi/backends/gpu/gpu_context.h"
#include "paddle/phi/backends/gpu/gpu_info.h"
#endif

namespace fakequant::plugin {
namespace {

using internal::AdviseHugePages;
using internal::kHugePage;
using paddle::Tensor;
using paddle::experimental::DeviceContextPool;
using phi::AllocationType;

// Paddle's allocator would leave a part at each end that no huge page can cover. posix_memalign
// would map fresh pages for every call, where malloc learns to keep them.
class HugePages final : public phi::Allocation {
 public:
  HugePages(size_t bytes, const phi::Place& place)
      : Allocation(nullptr, bytes, place), memory_(new std::byte[bytes + kHugePage]) {
    ptr_ = memory_.get();
    size_t room = bytes + kHugePage;
    AdviseHugePages(std::align(kHugePage, bytes, ptr_, room), bytes);
  }

 private:
  std::unique_ptr<std::byte[]> memory_;
};

#ifdef FAKEQUANT_PADDLE_GPU

#ifdef PADDLE_WITH_CUDA
using Context = CUDAContext;
#else
using Context = HIPContext;
#endif

kernels::Device GPUAt(const phi::Place& place) {
  const phi::GPUContext* context = DeviceContextPool::Instance().Get<AllocationType::GPU>(place);
  // Paddle's allocator orders reuse on the context's stream.
  return Context(place.GetDeviceId(), context->stream(), [place](size_t bytes) {
    Tensor memory = Allocate({static_cast<int64_t>(bytes)}, phi::DataType::UINT8, place);
    return Scratch(memory.impl(), bytes == 0 ? nullptr : memory.data());
  });
}

#else

kernels::Device GPUAt(const phi::Place& place) {
  internal::Fail<DeviceError>(
      "x is on ", place,
      ", but fakequant's plugin was built against a Paddle without GPU support. With your GPU "
      "Paddle installed, run `pip install --no-build-isolation --force-reinstall --no-deps .` in "
      "fakequant's source folder");
}

#endif

}  // namespace

phi::Place PlaceToRun(const Tensor& tensor) {
#ifdef FAKEQUANT_PADDLE_GPU
  if (tensor.is_gpu_pinned()) return paddle::DefaultGPUPlace();
#endif
  return tensor.place();
}

std::shared_ptr<void> MakeCurrent([[maybe_unused]] const phi::Place& place) {
#ifdef FAKEQUANT_PADDLE_GPU
  if (place.GetType() == AllocationType::GPU) {
    return std::make_shared<phi::backends::gpu::GPUDeviceGuard>(place.GetDeviceId());
  }
#endif
  return nullptr;
}

kernels::Device DeviceAt(const phi::Place& place) {
  if (place.GetType() == AllocationType::CPU) return CPUContext();
  if (place.GetType() == AllocationType::GPU) return GPUAt(place);
  internal::Fail("tensors must be on the CPU or a GPU, got ", place);
}

// paddle::empty would look up and run a kernel, at several times the cost.
Tensor Allocate(const Shape& shape, phi::DataType dtype, const phi::Place& place) {
  const phi::DenseTensorMeta meta(dtype, common::make_ddim(shape));
  const size_t bytes = ElementCount(shape) * phi::SizeOf(dtype);
  const bool is_huge = place.GetType() == AllocationType::CPU && bytes >= kHugePage;
  const auto dense = std::make_shared<phi::DenseTensor>(
      is_huge ? std::make_shared<HugePages>(bytes, place) : nullptr, meta);
  // Only the context knows that a CUDA graph being captured has a pool of its own.
  if (!is_huge) DeviceContextPool::Instance().Get(place)->Alloc(dense.get(), dtype);
  return Tensor(dense);
}

}  // namespace fakequant::plugin

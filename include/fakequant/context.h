#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "fakequant/export.h"

namespace fakequant {

// Scratch memory on a context's device, aligned to 16 bytes and freed with its last owner.
using Scratch = std::shared_ptr<void>;

// Runs functors on the calling thread and, for large inputs, on the process's one thread pool.
class FAKEQUANT_API CPUContext {
 public:
  // Uses the instruction set that FAKEQUANT_ISA names, or else the best that the processor has.
  CPUContext();
  // Uses one of SupportedIsas().
  explicit CPUContext(const std::string& isa);

  // Of "baseline", "avx2" and "avx512", those that can run here. The best is last.
  static std::vector<std::string> SupportedIsas();

  std::string isa() const;
  // This context's position in SupportedIsas().
  int isa_level() const { return isa_level_; }

  Scratch Allocate(size_t bytes) const;

 private:
  int isa_level_;
};

// The most threads that one call may use. The default is FAKEQUANT_NUM_THREADS, or else the
// processors that this process may run on. Results never depend on it.
FAKEQUANT_API void SetNumThreads(int count);
FAKEQUANT_API int GetNumThreads();

// Queues functors on one stream of one GPU. It never waits for the device or allocates on it.
template <typename Platform>
class FAKEQUANT_API GPUContext {
 public:
  // Scratch is released while the kernels that use it may still be queued, so the allocator must
  // order reuse on the stream, as PyTorch's, Paddle's and cudaMallocAsync do.
  using Allocator = std::function<Scratch(size_t bytes)>;

  GPUContext(int device, void* stream, Allocator allocator)
      : device_(device), stream_(stream), allocator_(std::move(allocator)) {}

  int device() const { return device_; }
  void* stream() const { return stream_; }
  Scratch Allocate(size_t bytes) const { return allocator_(bytes); }

 private:
  int device_;
  void* stream_;
  Allocator allocator_;
};

struct FAKEQUANT_API CUDA {};
struct FAKEQUANT_API HIP {};
using CUDAContext = GPUContext<CUDA>;
using HIPContext = GPUContext<HIP>;

struct GPUStatus {
  // If false, every functor on this platform throws DeviceError.
  bool built = false;
  // 0 where there is no driver.
  int device_count = 0;
};

template <typename Platform>
FAKEQUANT_API GPUStatus QueryGPU();

}  // namespace fakequant

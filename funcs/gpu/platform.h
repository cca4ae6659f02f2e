#pragma once

// All that differs between CUDA and HIP. Include it before the per-value formulas.
// FAKEQUANT_USE_HIP picks the runtime, and FAKEQUANT_PLATFORM names the context's tag.

#ifdef FAKEQUANT_USE_HIP
#include <hip/hip_fp16.h>
#include <hip/hip_runtime.h>
#define FQ_RUNTIME(name) hip##name
#else
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>
#define FQ_RUNTIME(name) cuda##name
#endif

#include <cstdint>

#include "core/text.h"
#include "fakequant/context.h"
#include "fakequant/detail/lane.h"
#include "funcs/gpu/tuning.h"

#define FQ_DEVICE __device__ __forceinline__

// On HIP the second bound would count wavefronts, not blocks.
#ifdef FAKEQUANT_USE_HIP
#define FQ_KERNEL(threads, blocks) __global__ __launch_bounds__(threads)
#else
#define FQ_KERNEL(threads, blocks) __global__ __launch_bounds__(threads, blocks)
#endif

#if defined(__CUDACC__) || defined(__HIPCC__)
#define FQ_PRAGMA(text) _Pragma(#text)
#define FQ_UNROLL_BY(count) FQ_PRAGMA(unroll count)
#else
#define FQ_UNROLL_BY(count)
#endif

namespace fakequant::FAKEQUANT_BACKEND {

using Context = GPUContext<FAKEQUANT_PLATFORM>;

// As many bytes as the launch asked for.
extern __shared__ uint64_t shared_memory[] __attribute__((aligned(kVectorBytes)));

// Within a logical warp of kWarp lanes, however wide the hardware's is. Every lane must call it.
template <typename Value>
FQ_DEVICE Value ShuffleXor(Value value, int distance) {
#ifdef FAKEQUANT_USE_HIP
  return __shfl_xor(value, distance, kWarp);
#else
  return __shfl_xor_sync(0xffffffffU, value, distance, kWarp);
#endif
}

// Neither key is negative, so the unsigned maximum, which every platform has, is theirs.
template <typename K>
FQ_DEVICE void AtomicMaxKey(K* into, K key) {
  // NOLINTNEXTLINE(google-runtime-int): the runtimes' own types
  using Unsigned = std::conditional_t<sizeof(K) == 8, unsigned long long, unsigned>;
  atomicMax(reinterpret_cast<Unsigned*>(into), static_cast<Unsigned>(key));
}

FQ_DEVICE void AtomicAddCount(int64_t* into, unsigned count) {
  using Unsigned = unsigned long long;  // NOLINT(google-runtime-int): the runtimes' own type
  atomicAdd(reinterpret_cast<Unsigned*>(into), Unsigned{count});
}

// Starts to bring an address into the second-level cache, where the platform can.
FQ_DEVICE void Prefetch([[maybe_unused]] const void* address) {
#if defined(__CUDA_ARCH__) && !defined(FAKEQUANT_USE_HIP)
  asm volatile("prefetch.global.L2 [%0];" ::"l"(__cvta_generic_to_global(address)));
#endif
}

// A kernel's first parameter, read anew. AMD's compiler would load all of it at the start, and run
// out of scalar registers; after this it loads each field where that is used.
template <typename Parameter>
FQ_DEVICE const Parameter& RereadFirst([[maybe_unused]] const Parameter& parameter) {
#ifdef __AMDGCN__
  auto* address = __builtin_amdgcn_kernarg_segment_ptr();
  asm volatile("" : "+s"(address));
  return *(const Parameter*)address;  // Only this cast changes the address space.
#else
  return parameter;
#endif
}

// The same for a value, so that it keeps no test of it in scalar registers.
FQ_DEVICE int Afresh(int value) {
#ifdef __AMDGCN__
  asm volatile("" : "+v"(value));
#endif
  return value;
}

FQ_DEVICE float Widen(float16 value) { return __half2float(__ushort_as_half(value.bits)); }

// Rounds two floats to nearest-even, into the low and the high half of a word.
FQ_DEVICE uint32_t NarrowPair(float16 /*type*/, float low, float high) {
  return BitCast<uint32_t>(__floats2half2_rn(low, high));
}

FQ_DEVICE uint32_t NarrowPair(bfloat16 /*type*/, float low, float high) {
#ifdef FAKEQUANT_USE_HIP
  return ToBfloat16(low) | (ToBfloat16(high) << 16);
#else
  return BitCast<uint32_t>(__floats2bfloat162_rn(low, high));
#endif
}

// In each half of a word, the signed maximum of a + b and c, which is not negative.
FQ_DEVICE uint32_t AddThenMaxOfHalves(uint32_t a, uint32_t b, uint32_t c) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900 && !defined(FAKEQUANT_USE_HIP)
  return __viaddmax_s16x2(a, b, c);
#else
  const auto half = [&](int shift) {
    const auto sum = static_cast<int16_t>((a >> shift) + (b >> shift));
    return static_cast<uint32_t>(Max<int>(sum, static_cast<int16_t>(c >> shift))) << shift;
  };
  return half(0) | half(16);
#endif
}

inline void Check(FQ_RUNTIME(Error_t) error, const char* action, int device) {
  if (error == FQ_RUNTIME(Success)) return;
  // Or the runtime would report it again, to whoever asks next.
  static_cast<void>(FQ_RUNTIME(GetLastError)());
  Fail<DeviceError>("could not ", action, " GPU ", device, ": ", FQ_RUNTIME(GetErrorString)(error));
}

inline int CountDevices() {
  int count = 0;
  if (FQ_RUNTIME(GetDeviceCount)(&count) == FQ_RUNTIME(Success)) return count;
  static_cast<void>(FQ_RUNTIME(GetLastError)());
  return 0;
}

#ifdef FAKEQUANT_USE_HIP
// Makes a device current while it lives.
class DeviceGuard {
 public:
  explicit DeviceGuard(int device) : device_(device) {
    Check(hipGetDevice(&previous_), "select", device);
    if (previous_ != device) Check(hipSetDevice(device), "select", device);
  }
  ~DeviceGuard() {
    if (previous_ != device_) static_cast<void>(hipSetDevice(previous_));
  }
  DeviceGuard(const DeviceGuard&) = delete;
  DeviceGuard& operator=(const DeviceGuard&) = delete;

 private:
  int device_;
  int previous_ = 0;
};
#else
// The library does not link the driver, so that it loads where there is none.
template <typename Argument>
auto DriverFunction(const char* name, int device) {
  void* address = nullptr;
#if CUDART_VERSION >= 12050
  const cudaError_t error =
      cudaGetDriverEntryPointByVersion(name, &address, 12000, cudaEnableDefault);
#else
  const cudaError_t error = cudaGetDriverEntryPoint(name, &address, cudaEnableDefault);
#endif
  Check(error, "select", device);
  return reinterpret_cast<int (*)(Argument)>(address);
}

// Makes a device current while it lives. It then gives the thread its context back, or none: to
// select the last device again would create a context on GPU 0 in every rank.
class DeviceGuard {
 public:
  explicit DeviceGuard(int device) {
    static const auto get_context = DriverFunction<void**>("cuCtxGetCurrent", device);
    static const auto set_context = DriverFunction<void*>("cuCtxSetCurrent", device);
    int current = 0;
    Check(cudaGetDevice(&current), "select", device);
    if (get_context(&previous_) == 0 && previous_ != nullptr && current == device) return;
    Check(cudaSetDevice(device), "select", device);
    restore_ = set_context;
  }
  ~DeviceGuard() {
    if (restore_ != nullptr) restore_(previous_);
  }
  DeviceGuard(const DeviceGuard&) = delete;
  DeviceGuard& operator=(const DeviceGuard&) = delete;

 private:
  void* previous_ = nullptr;
  int (*restore_)(void*) = nullptr;
};
#endif

struct LaunchShape {
  int64_t blocks;
  int threads;
  size_t shared_bytes;
};

// Queues a kernel on the context's stream. The arguments have exactly the parameters' types.
template <typename... Parameters>
void Launch(const Context& context, void (*kernel)(Parameters...), const LaunchShape& shape,
            Parameters... arguments) {
  const DeviceGuard guard(context.device());
  const dim3 grid(static_cast<unsigned>(shape.blocks));
  const dim3 block(shape.threads);
  auto* const stream = static_cast<FQ_RUNTIME(Stream_t)>(context.stream());
#ifdef FAKEQUANT_USE_HIP
  hipLaunchKernelGGL(kernel, grid, block, shape.shared_bytes, stream, arguments...);
  const hipError_t error = hipGetLastError();
#else
  void* addresses[] = {static_cast<void*>(&arguments)...};
  const cudaError_t error =
      cudaLaunchKernel(kernel, grid, block, addresses, shape.shared_bytes, stream);
#endif
  Check(error, "launch a kernel on", context.device());
}

}  // namespace fakequant::FAKEQUANT_BACKEND

// A user's kernels, for nvcc, hipcc and the emulator.

#ifdef __HIPCC__
#include <hip/hip_runtime.h>
#endif

#include "fakequant/quant_tensor.h"

namespace fakequant::testing {

template <typename T>
__global__ void GivenFunctor(QuantTensorFunctor<T> functor, T* x, unsigned count) {
  const unsigned i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < count) x[i] = functor(x[i]);
}

// The inverse of the range is in the device's memory.
template <typename T>
__global__ void OwnFunctor(ScaleType<T> qmax, const ScaleType<T>* inverted, T* x, unsigned count) {
  const unsigned i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < count) x[i] = QuantTensorFunctor<T>(qmax, *inverted)(x[i]);
}

template __global__ void GivenFunctor(QuantTensorFunctor<float16>, float16*, unsigned);
template __global__ void GivenFunctor(QuantTensorFunctor<bfloat16>, bfloat16*, unsigned);
template __global__ void GivenFunctor(QuantTensorFunctor<float>, float*, unsigned);
template __global__ void GivenFunctor(QuantTensorFunctor<double>, double*, unsigned);
template __global__ void OwnFunctor(float, const float*, float*, unsigned);
template __global__ void OwnFunctor(double, const double*, double*, unsigned);

}  // namespace fakequant::testing

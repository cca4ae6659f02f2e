// A user's kernels and Thrust, with nvcc's default flags or on the emulator.

#include <cuda_fp16.h>
#include <cuda_runtime.h>
#include <gtest/gtest.h>
#include <thrust/device_vector.h>
#include <thrust/transform.h>

#include <algorithm>

#include "tests/kit/samples.h"
#include "tests/kit/user_kernel.cu"

namespace fakequant::testing {
namespace {

struct Invert {
  __device__ float operator()(float range) const { return inverse(range); }
};

template <typename... Parameters>
void Launch(void (*kernel)(Parameters...), unsigned count, Parameters... arguments) {
  void* addresses[] = {&arguments...};
  ASSERT_EQ(cudaLaunchKernel(kernel, dim3(count / 256 + 1), dim3(256), addresses, 0, nullptr),
            cudaSuccess);
}

template <typename T>
void ExpectTheCpusBits(const char* format) {
  using W = ScaleType<T>;
  const W range = 2.7F;
  const LevelOptions options = {Format::Parse(format), 0, {}};
  const auto qmax = static_cast<W>(options.format.max());
  const std::vector<T> x = Samples<T>(qmax / range);
  const auto count = static_cast<unsigned>(x.size());
  const QuantTensorFunctor<T> functor(range, options);

  thrust::device_vector<T> given = x, own = x, transformed = x;
  thrust::device_vector<W> inverted(1, range);
  thrust::transform(inverted.begin(), inverted.end(), inverted.begin(), Invert());
  Launch(GivenFunctor<T>, count, functor, given.data().get(), count);
  Launch<W, const W*>(OwnFunctor<T>, count, qmax, inverted.data().get(), own.data().get(), count);
  thrust::transform(transformed.begin(), transformed.end(), transformed.begin(), functor);

  const std::vector<T> wanted = TensorLevels(x, range, options);
  for (const auto* result : {&given, &own, &transformed}) {
    std::vector<T> got(count);
    thrust::copy(result->begin(), result->end(), got.begin());
    EXPECT_TRUE(std::equal(got.begin(), got.end(), wanted.begin(), Same<T>)) << format;
  }
}

TEST(UserKernels, GiveTheCpusBits) {
  int devices = 0;
  if (cudaGetDeviceCount(&devices) != cudaSuccess || devices == 0) GTEST_SKIP() << "no GPU";
  for (const char* format : {"int8", "float8_e4m3fn"}) {
    ExpectTheCpusBits<float16>(format);
    ExpectTheCpusBits<float>(format);
  }
}

}  // namespace
}  // namespace fakequant::testing

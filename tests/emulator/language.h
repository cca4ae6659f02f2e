#pragma once

// The part of the CUDA and HIP languages that the kernels use, on the emulator.

#include <Eigen/Core>
#include <cstdint>
#include <utility>

#include "tests/emulator/emulator.h"

// NOLINTBEGIN(bugprone-reserved-identifier,readability-identifier-naming): the languages' names

#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(...)
// Makes `extern __shared__ ... shared_memory[]` the emulator's array, from any namespace.
#define __shared__ "C"

#define threadIdx (::fakequant::emulator::position.thread)
#define blockIdx (::fakequant::emulator::position.block)
#define blockDim (::fakequant::emulator::position.threads)
#define gridDim (::fakequant::emulator::position.blocks)

inline void __syncthreads() { fakequant::emulator::Barrier(); }

// Each platform gets only its own spelling.
template <typename Integer>
#ifdef FAKEQUANT_USE_HIP
Integer __shfl_xor(Integer value, int distance, int width) {
#else
Integer __shfl_xor_sync(unsigned /*lanes*/, Integer value, int distance, int width) {
#endif
  return static_cast<Integer>(fakequant::emulator::ShuffleXor(value, distance, width));
}

// Fibers change over only at barriers and shuffles.
template <typename Integer>
Integer atomicMax(Integer* into, Integer value) {
  const Integer old = *into;
  *into = old < value ? value : old;
  return old;
}

template <typename Integer>
Integer atomicAdd(Integer* into, Integer value) {
  return std::exchange(*into, *into + value);
}

inline Eigen::half __ushort_as_half(uint16_t bits) {
  return Eigen::numext::bit_cast<Eigen::half>(bits);
}

inline float __half2float(Eigen::half value) { return static_cast<float>(value); }

template <typename Narrow>
uint32_t PairOf(float low, float high) {
  const auto bits = [](float value) -> uint32_t {
    return Eigen::numext::bit_cast<uint16_t>(Narrow(value));
  };
  return bits(low) | bits(high) << 16;
}

inline uint32_t __floats2half2_rn(float low, float high) { return PairOf<Eigen::half>(low, high); }

inline uint32_t __floats2bfloat162_rn(float low, float high) {
  return PairOf<Eigen::bfloat16>(low, high);
}

// NOLINTEND(bugprone-reserved-identifier,readability-identifier-naming)

#pragma once

// Between a float and the bits of a float16, with the processor's instruction where it has one.

#include "fakequant/detail/lane.h"

namespace fakequant::FAKEQUANT_BACKEND {

#if defined(__CUDA_ARCH__) && !defined(__HIPCC__)

FQ_INLINE float FromFloat16(uint16_t bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

FQ_INLINE uint16_t ToFloat16(float value) {
  uint16_t bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
}

#elif defined(__AMDGCN__) || (defined(__F16C__) && defined(__FLT16_MAX__) && !defined(__CUDACC__))

FQ_INLINE float FromFloat16(uint16_t bits) { return BitCast<_Float16>(bits); }
FQ_INLINE uint16_t ToFloat16(float value) {
  return BitCast<uint16_t>(static_cast<_Float16>(value));
}

#else

// The difference between the two exponent biases, at a float's exponent field.
constexpr uint32_t kFloat16Rebias = (127U - 15U) << 23;

// Masks, so that a loop has no branch. A subnormal borrows a leading 1, which is then subtracted.
FQ_INLINE float FromFloat16(uint16_t bits) {
  const uint32_t body = bits & 0x7fffU;
  const uint32_t tiny = 0U - static_cast<uint32_t>(body < 0x400U);
  const uint32_t special = 0U - static_cast<uint32_t>(body >= 0x7c00U);
  const uint32_t rebias = kFloat16Rebias + (tiny & Ieee<float>::kUnit) + (special & kFloat16Rebias);
  const float magnitude =
      BitCast<float>((body << 13) + rebias) - BitCast<float>(tiny & ToBits(0x1p-14F));
  return BitCast<float>(ToBits(Abs(magnitude)) | (bits & 0x8000U) << 16);
}

FQ_INLINE uint16_t ToFloat16(float value) {
  const uint32_t bits = ToBits(Abs(value));
  // From 0.5 to 1, floats are as far apart as float16's subnormals.
  const uint32_t subnormal = ToBits(Abs(value) + 0.5F) - ToBits(0.5F);
  const uint32_t normal = (bits - kFloat16Rebias + 0xfffU + ((bits >> 13) & 1U)) >> 13;
  const uint32_t body = bits < ToBits(0x1p-14F)          ? subnormal
                        : bits < ToBits(0x1p16F)         ? normal
                        : bits <= Ieee<float>::kExponent ? 0x7c00U
                                                         : 0x7e00U;
  return static_cast<uint16_t>(body | ((ToBits(value) >> 16) & 0x8000U));
}

#endif

}  // namespace fakequant::FAKEQUANT_BACKEND

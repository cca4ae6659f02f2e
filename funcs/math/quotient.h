#pragma once

// Cheaper arithmetic with the same bits, for the scales that real tensors have. funcs/plan/plan.cc
// works out which those are, and any other keeps true division.

#include "fakequant/detail/lane.h"
#include "funcs/math/scales.h"

namespace fakequant::FAKEQUANT_BACKEND {

// a / b, from `inverse` = 1 / b. One correction gives the nearest float (Brisebarre, Muller and
// Raina, 2004), if a is 0 or from 2^-78 to 2^23. Beyond that it is close, and keeps its sign.
template <typename V>
FQ_INLINE V TameQuotient(V a, V b, V inverse) {
  const V near = a * inverse;
  const V excess = Lane<V>::Fma(near, b, -a);
  // It is below 2 wherever it matters. Without its top bit it cannot make a NaN of an infinity.
  const V finite = BitCast<V>(ToBits(excess) & ~(IeeeOf<V>::kSign >> 1));
  return Lane<V>::Fma(-finite, inverse, near);
}

// Clamp, unless a zero meets a bound that is the other zero.
template <typename V>
FQ_INLINE V TameClamp(V value, V low, V high) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800 && !defined(__HIPCC__)
  if constexpr (sizeof(V) == 4) {
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(value) : "f"(low));
    asm("min.NaN.f32 %0, %0, %1;" : "+f"(value) : "f"(high));
    return value;
  }
#endif
  return Clamp(value, low, high);
}

// TameClamp from -high to high.
template <typename V>
FQ_INLINE V TameClampSize(V value, V high) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 860 && !defined(__HIPCC__)
  if constexpr (sizeof(V) == 4) {
    asm("min.NaN.xorsign.abs.f32 %0, %0, %1;" : "+f"(value) : "f"(high));
    return value;
  }
#endif
  return TameClamp(value, -high, high);
}

// The step as Branches::tame wants it.
template <typename V>
FQ_INLINE Step<V> Tamed(const Step<V>& step, Scaling scaling) {
  return {scaling == Scaling::kDivide ? 1 / step.to_level : step.to_level, step.to_value,
          step.zero_point};
}

// `empty` says that every finite value of the group is 0. It then has the least scale there is.
template <typename W>
FQ_INLINE bool IsTame(const Step<W>& step, bool empty, const ScalePlan<W>& plan) {
  const W size = Abs(step.to_value);
  return size <= plan.most_tame && (size >= plan.least_tame || empty);
}

}  // namespace fakequant::FAKEQUANT_BACKEND

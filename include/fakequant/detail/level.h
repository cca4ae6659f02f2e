#pragma once

// Paddle's arithmetic, from a value to its level.

#include <cmath>

#include "fakequant/detail/round.h"

namespace fakequant::internal {

// Paddle does not invert a range up to this.
template <typename W>
inline constexpr W kTinyPaddleRange = static_cast<W>(1e-30);

// What QuantTensorFunctor keeps of a job.
template <typename W>
struct LevelPlan {
  Grid<W> grid;
  W to_level;
  // Whether the grid is of integers whose ties go to even. If theirs go away from zero, x is first
  // clipped to the range, whose product with `to_level` is `clip`.
  bool even;
  W clip;
};

}  // namespace fakequant::internal

namespace fakequant::FAKEQUANT_BACKEND {

template <typename V>
FQ_INLINE V InvertibleRange(V range) {
  using W = ScalarOf<V>;
  return range <= kTinyPaddleRange<W> ? range + static_cast<W>(1e-6) : range;
}

// IEEE 754's product and reciprocal, whatever flags the caller compiles with. A GPU's compiler
// would fuse a product with the addition that rounds it. A CPU's does not, since its bits are read
// too.
template <typename W>
FQ_INLINE W Product(W a, W b) {
#if defined(__CUDA_ARCH__) && !defined(__HIPCC__)
  if constexpr (sizeof(W) == 4) {
    return __fmul_rn(a, b);
  } else {
    return __dmul_rn(a, b);
  }
#elif defined(__AMDGCN__)
  W product = Settled(a) * Settled(b);
  asm("" : "+v"(product));
  return product;
#else
  return Settled(Settled(a) * Settled(b));
#endif
}

template <typename W>
FQ_INLINE W Reciprocal(W value) {
#if defined(__CUDA_ARCH__) && !defined(__HIPCC__)
  if constexpr (sizeof(W) == 4) return __frcp_rn(value);
#endif
  return Settled(Settled(W{1}) / Settled(value));
}

// GCC takes LevelOf's branches out of a loop, and then vectorizes it, only while the loop is short.
#if defined(__clang__) || defined(__CUDACC__)
#define FQ_RARE FQ_INLINE
#else
#define FQ_RARE __attribute__((noinline, pure))
#endif

// For the float formats that are not narrow, such as those with no mantissa.
template <typename W>
FQ_RARE W RoundRareLevel(W value, const Grid<W>& grid) {
  return RoundEvenFloat(value, grid);
}

template <typename W>
FQ_INLINE W RoundWholeLevel(W value) {
#if defined(__SSE4_1__) || defined(__aarch64__) || defined(__CUDA_ARCH__) || defined(__AMDGCN__)
  return std::rint(value);  // The same bits, in one instruction.
#else
  return RoundSignedInteger(value);
#endif
}

template <typename W>
FQ_INLINE W LevelOf(W x, const LevelPlan<W>& plan) {
  const Grid<W>& grid = plan.grid;
  W level = Product(x, plan.to_level);
  if (plan.even) {
    level = RoundWholeLevel(level);
  } else if (grid.integer) {
    level = RoundWholeLevel(TipAway(Clamp(level, -plan.clip, plan.clip)));
  } else {
    level = grid.narrow ? RoundEvenNarrowFloat(level, grid) : RoundRareLevel(level, grid);
  }
  return Clamp(level, grid.low, grid.high);
}

// The fields that LevelOf reads, with no call to the library, so that a GPU can work them out.
template <typename W>
FQ_INLINE LevelPlan<W> PlanForQmax(W qmax, W inverse_range) {
  using F = Ieee<W>;
  LevelPlan<W> plan{};
  Grid<W>& grid = plan.grid;
  plan.to_level = Product(qmax, inverse_range);
  const bool e4m3 = qmax == 448;
  grid.narrow = e4m3 || qmax == 57344;
  grid.high = qmax;
  grid.low = grid.narrow ? -qmax : -qmax - 1;
  grid.zero = BitCast<W>(Word<W>{F::kSign});
  grid.least_power = e4m3 ? 0x1p-6F : 0x1p-14F;
  grid.top_power = ToBits<W>(e4m3 ? 0x1p8F : 0x1p15F);
  grid.magic_offset = (F::kMantissaBits - (e4m3 ? 3 : 2)) * F::kUnit + F::kUnit / 2;
  // Wider integers round as a float format that has W's own mantissa, and whole subnormals.
  plan.even = !grid.narrow && qmax < F::kWhole / 4;
  grid.bits_from = grid.magic_below = F::kWhole;
  grid.kept_mask = ~Word<W>{0};
  return plan;
}

}  // namespace fakequant::FAKEQUANT_BACKEND

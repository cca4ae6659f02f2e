#pragma once

// The keys of a thread's slots, and their maximum over a team of threads.

#include "funcs/gpu/pack.h"
#include "funcs/gpu/sources.h"
#include "funcs/math/keys.h"

namespace fakequant::FAKEQUANT_BACKEND {

template <typename T>
inline constexpr int kVectorWidth = kVectorBytes / int{sizeof(T)};
template <typename T>
using VectorPack = Pack<T, kVectorWidth<T>>;

template <typename T>
inline constexpr int kFlatDepth = kFlatShare / kVectorWidth<T>;

// For a flat kernel's bounds.
template <typename T, typename AnyPath>
inline constexpr int kResidentThreads = sizeof(T) > 2 || AnyPath::kDraws ? kHeavyThreads
                                                                         : kLeanThreads;

// Folds element i into found[i % kGroups].
template <typename T, int kWidth, int kGroups, typename W = ScaleType<T>>
FQ_DEVICE void FoldPack(const Pack<T, kWidth>& pack, Statistic statistic,
                        GroupKeys<W> (&found)[kGroups]) {
  W values[kWidth];
  Widen(pack, values);
  FQ_EACH(i, kWidth) {
    GroupKeys<W>& into = found[i % kGroups];
    into.high = MaxKey(into.high, HighKey(values[i], statistic));
    if (statistic.two_sided) into.low = MaxKey(into.low, LowKey(values[i], statistic));
  }
}

// The key of the largest magnitude in N packs. 16-bit values are compared before they are widened,
// two at a time, as keys of their own width.
template <int N, typename T>
FQ_DEVICE int32_t LargestKey(const VectorPack<T>* packs, bool sees_non_finite) {
  const Statistic statistic = {false, sees_non_finite};
  if constexpr (sizeof(T) == 2) {
    const uint32_t offset = sees_non_finite ? 0 : std::is_same_v<T, float16> ? 0x400 : 0x80;
    uint32_t pair = 0;
    FQ_EACH(d, N) {
      FQ_EACH(i, 4)
      pair = AddThenMaxOfHalves(packs[d].units[i] & 0x7fff7fffU, offset * 0x10001, pair);
    }
    const uint32_t key = Max(pair >> 16, pair & 0xffffU);
    if constexpr (std::is_same_v<T, bfloat16>) return static_cast<int32_t>(key << 16);
    return key < offset ? 0
                        : HighKey(Widen(float16{static_cast<uint16_t>(key - offset)}), statistic);
  } else {
    GroupKeys<float> found[1] = {};
    FQ_EACH(d, N) FoldPack(packs[d], statistic, found);
    return found[0].high;
  }
}

// Over `team` neighbouring lanes, a power of two, or over the warp if it is larger. Every lane
// calls it.
template <int N>
FQ_DEVICE void LargestInWarp(int32_t (&keys)[N], int team) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800 && !defined(FAKEQUANT_USE_HIP)
  if (team >= kWarp) {
    FQ_EACH(i, N) keys[i] = __reduce_max_sync(0xffffffffU, keys[i]);
    return;
  }
#endif
  FQ_EACH(level, 5) {
    if (team <= 1 << level) continue;
    FQ_EACH(i, N) keys[i] = MaxKey(keys[i], ShuffleXor(keys[i], 1 << level));
  }
}

// A team of more than a warp is the whole block, and takes N words of shared memory for each warp.
template <int N>
FQ_DEVICE void LargestInTeam(int32_t (&keys)[N], int team) {
  LargestInWarp(keys, team);
  if (team <= kWarp) return;
  auto* const table = reinterpret_cast<int32_t*>(shared_memory);
  const unsigned lane = threadIdx.x % kWarp;
  if (lane == 0) FQ_EACH(i, N) table[threadIdx.x / kWarp * N + i] = keys[i];
  __syncthreads();
  FQ_EACH(i, N) keys[i] = lane * kWarp < blockDim.x ? table[lane * N + i] : 0;
  LargestInWarp(keys, kWarp);
}

constexpr size_t kTeamBytes = 2 * kWarp * sizeof(int32_t);

// A stretch of memory as whole, aligned vectors, and the elements before and after them.
template <typename T>
struct Stretch {
  static constexpr int kWidth = kVectorWidth<T>;

  // `skew` is how many elements the stretch starts past an aligned address.
  FQ_DEVICE Stretch(int length, unsigned skew)
      : length(length),
        head(Min(length, static_cast<int>((0 - skew) % kWidth))),
        vectors(static_cast<unsigned>(length - head) / kWidth) {}

  FQ_DEVICE int loose() const { return length - vectors * kWidth; }
  // Where the elements outside the vectors lie.
  FQ_DEVICE int Loose(int i) const { return i < head ? i : i + vectors * kWidth; }

  int length, head, vectors;
};

}  // namespace fakequant::FAKEQUANT_BACKEND

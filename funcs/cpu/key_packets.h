#pragma once

// Maxima across the lanes of packets of keys. `Narrow` is the type that is compared: a packet's own
// lanes, or the 16-bit halves of them.

#include "funcs/cpu/packet.h"
#include "funcs/math/keys.h"

namespace fakequant::FAKEQUANT_BACKEND {

template <typename Narrow, typename Keys>
FQ_INLINE Keys Larger(Keys a, Keys b) {
  using Narrows = Vector<Narrow, sizeof(Keys) / sizeof(Narrow)>;
  return BitCast<Keys>(MaxKey(BitCast<Narrows>(a), BitCast<Narrows>(b)));
}

// Each lane's larger half, as a whole key. None is negative.
template <typename Narrow, typename Keys>
FQ_INLINE Keys Widened(Keys keys) {
  if constexpr (sizeof(Narrow) == sizeof(keys[0])) {
    return keys;
  } else {
    return MaxKey(keys << 16, keys & -0x10000);
  }
}

template <typename Narrow, typename Keys, size_t... kIndex>
FQ_INLINE Keys LargerOfNeighbors(Keys a, Keys b, std::index_sequence<kIndex...> /*lanes*/) {
  return Larger<Narrow>(Shuffle<2 * kIndex...>(a, b), Shuffle<2 * kIndex + 1 ...>(a, b));
}

// One level of LargestOfEach. The result stands for kCount packets, of which a has the first half.
template <typename Narrow, int kCount, typename Keys>
FQ_INLINE Keys LargerOfPairs(Keys a, Keys b) {
  constexpr size_t kSize = sizeof(a) / sizeof(a[0]);
#if defined(EIGEN_VECTORIZE_AVX2) && !defined(EIGEN_VECTORIZE_AVX512)
  // To cross between the halves of a packet takes a second shuffle, so only the last level does.
  if constexpr (kSize == 8 && kCount == 8) {
    return Larger<Narrow>(Shuffle<0, 1, 2, 3, 12, 13, 14, 15>(a, b),
                          Shuffle<4, 5, 6, 7, 8, 9, 10, 11>(a, b));
  } else if constexpr (kSize == 8) {
    return Larger<Narrow>(
        BitCast<Keys>(_mm256_shuffle_ps(BitCast<__m256>(a), BitCast<__m256>(b), 0x88)),
        BitCast<Keys>(_mm256_shuffle_ps(BitCast<__m256>(a), BitCast<__m256>(b), 0xdd)));
  }
#endif
  return LargerOfNeighbors<Narrow>(a, b, std::make_index_sequence<kSize>());
}

// Packet i's largest key, in lane i.
template <typename Narrow, int kCount, typename Keys>
FQ_INLINE Keys LargestOfEach(const Keys* packets) {
  if constexpr (kCount == 1) {
    return *packets;
  } else {
    return LargerOfPairs<Narrow, kCount>(LargestOfEach<Narrow, kCount / 2>(packets),
                                         LargestOfEach<Narrow, kCount / 2>(packets + kCount / 2));
  }
}

}  // namespace fakequant::FAKEQUANT_BACKEND

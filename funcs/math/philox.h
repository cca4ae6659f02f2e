#pragma once

// Philox4x32-10 (Salmon, Moraes, Dror and Shaw, 2011): four 32-bit draws from a counter and a key.

#include <cstdint>

#include "fakequant/detail/lane.h"
#include "funcs/plan/job.h"

namespace fakequant::FAKEQUANT_BACKEND {

// The full product. funcs/cpu/packet.h has one for packets.
struct WideMultiply {
  FQ_INLINE uint64_t operator()(uint32_t a, uint32_t b) const {
#if defined(__CUDA_ARCH__) && !defined(__HIPCC__)
    // From a plain product, nvcc makes an addition of 0 besides.
    uint64_t product;
    asm("mul.wide.u32 %0, %1, %2;" : "=l"(product) : "r"(a), "r"(b));
    return product;
#else
    return uint64_t{a} * b;
#endif
  }
};

// In a packet U, each word sits in the low half of a 64-bit lane, where the multiplier wants it.
// The high halves hold rubbish, on the way in and on the way out.
template <typename U, typename Multiply>
FQ_INLINE void PhiloxRound(U (&words)[4], uint64_t key, uint32_t round, Multiply multiply) {
  const uint32_t key0 = static_cast<uint32_t>(key) + round * 0x9E3779B9U;
  const uint32_t key1 = static_cast<uint32_t>(key >> 32) + round * 0xBB67AE85U;
  const auto product0 = multiply(words[0], 0xD2511F53U);
  const auto product1 = multiply(words[2], 0xCD9E8D57U);
  words[0] = static_cast<U>(product1 >> 32) ^ words[1] ^ key0;
  words[1] = static_cast<U>(product1);
  words[2] = static_cast<U>(product0 >> 32) ^ words[3] ^ key1;
  words[3] = static_cast<U>(product0);
}

constexpr int kPhiloxRounds = 10;

template <typename U>
FQ_INLINE void PhiloxRounds(U (&words)[4], uint64_t key) {
  FQ_EACH(round, kPhiloxRounds) PhiloxRound(words, key, round, WideMultiply{});
}

// The counter of draws 4 * quad to 4 * quad + 3.
template <typename Wide, typename U>
FQ_INLINE void StartQuad(Wide quad, U (&words)[4]) {
  words[0] = static_cast<U>(quad);
  words[1] = static_cast<U>(quad >> 32);
  words[2] = U{};
  words[3] = U{};
}

FQ_INLINE void DrawQuad(uint64_t quad, uint64_t seed, uint32_t (&words)[4]) {
  StartQuad(quad, words);
  PhiloxRounds(words, seed);
}

FQ_INLINE uint64_t SeedOf(const Randomness& random) {
  return random.device_seed != nullptr ? *random.device_seed : random.seed;
}

}  // namespace fakequant::FAKEQUANT_BACKEND

#pragma once

// Stochastic rounding's draws, a batch at a time.

#include "funcs/cpu/packet.h"
#include "funcs/philox.h"

namespace fakequant::FAKEQUANT_BACKEND {

// Draws are made this many at a time, so that their loop has the registers to itself.
constexpr int64_t kDrawBatch = 512;
constexpr int64_t kDrawsAtOnce = int64_t{4} * kLanes<double>;

struct alignas(64) Draws {
  // Room to start inside a quad and to end inside a packet.
  uint64_t pairs[(kDrawBatch + 2 * kDrawsAtOnce) / 2];
};

// Returns draws `first` to `first` + `count` - 1 of the seed's stream.
inline const uint32_t* Draw(uint64_t seed, uint64_t first, int64_t count, Draws& draws) {
  constexpr int kQuads = kLanes<double>;
  const auto skipped = static_cast<int64_t>(first % 4);
  for (int64_t quad = 0; quad * 4 < skipped + count; quad += kQuads) {
    // The element's index wraps at 2^64, so its quad's wraps at 2^62.
    const WidePacket quads = (Iota<uint64_t, kQuads>() + (first / 4 + quad)) & (~uint64_t{0} >> 2);
    WidePacket words[4];
    DrawQuad(quads, seed, words, WidePacketMultiply{});
    const WidePacket first_pairs = (words[0] & 0xffffffffU) | (words[1] << 32);
    const WidePacket second_pairs = (words[2] & 0xffffffffU) | (words[3] << 32);
    StoreInterleaved(draws.pairs + 2 * quad, first_pairs, second_pairs,
                     std::make_index_sequence<kQuads>());
  }
  return reinterpret_cast<const uint32_t*>(draws.pairs) + skipped;
}

}  // namespace fakequant::FAKEQUANT_BACKEND

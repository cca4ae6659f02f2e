#pragma once

// Stochastic rounding's draws, a batch at a time.

#include "funcs/cpu/packet.h"
#include "funcs/math/philox.h"

namespace fakequant::FAKEQUANT_BACKEND {

// Draws are made this many at a time, so that their loop has the registers to itself.
constexpr int64_t kDrawBatch = 512;
// Each round waits for the last, so several packets go through the rounds side by side.
constexpr int kChains = kLanes<double> >= 8 ? 4 : 2;
constexpr int64_t kDrawsAtOnce = int64_t{4} * kChains * kLanes<double>;

struct alignas(64) Draws {
  // Room to start inside a quad and to end inside a packet.
  uint64_t pairs[(kDrawBatch + 2 * kDrawsAtOnce) / 2];
};

// Returns draws `first` to `first` + `count` - 1 of the seed's stream.
inline const uint32_t* Draw(uint64_t seed, uint64_t first, int64_t count, Draws& draws) {
  constexpr int kQuads = kLanes<double>;
  const auto skipped = static_cast<int64_t>(first % 4);
  for (int64_t quad = 0; quad * 4 < skipped + count; quad += kDrawsAtOnce / 4) {
    WidePacket words[kChains][4];
    FQ_EACH(i, kChains) {
      const WidePacket quads = Iota<uint64_t, kQuads>() + (first / 4 + quad + i * kQuads);
      // The element's index wraps at 2^64, so its quad's wraps at 2^62.
      StartQuad<WidePacket>(quads & (~uint64_t{0} >> 2), words[i]);
    }
    FQ_EACH(round, kPhiloxRounds) {
      FQ_EACH(i, kChains) PhiloxRound(words[i], seed, round, WidePacketMultiply{});
    }
    FQ_EACH(i, kChains) {
      StoreInterleaved(
          draws.pairs + 2 * (quad + i * kQuads), (words[i][0] & 0xffffffffU) | (words[i][1] << 32),
          (words[i][2] & 0xffffffffU) | (words[i][3] << 32), std::make_index_sequence<kQuads>());
    }
  }
  return reinterpret_cast<const uint32_t*>(draws.pairs) + skipped;
}

}  // namespace fakequant::FAKEQUANT_BACKEND

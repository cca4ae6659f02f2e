#pragma once

// Transforms each element of a panel with its group's step.

#include "funcs/cpu/packet.h"
#include "funcs/cpu/panel.h"
#include "funcs/cpu/prefetch.h"
#include "funcs/philox.h"
#include "funcs/transform.h"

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

// N packets in a row, of `count` elements each. See funcs/transform.h.
template <typename T, int N>
struct PacketAccess {
  using V = Packet<ScaleType<T>>;
  using Bits = BitsOf<V>;
  static constexpr int64_t kSize = Lane<V>::kSize;

  int64_t at;
  int count;
  const uint32_t* draws;

  FQ_INLINE void Load(const void* tensor, V (&values)[N]) const {
    FQ_EACH(i, N) values[i] = LoadPacket(static_cast<const T*>(tensor) + at + i * kSize, count);
  }

  FQ_INLINE void Store(void* tensor, const V (&values)[N]) const {
    FQ_EACH(i, N) StorePacket(static_cast<T*>(tensor) + at + i * kSize, values[i], count);
  }

  FQ_INLINE void LoadCodes(const void* tensor, int bytes, Bits (&codes)[N]) const {
    if (bytes == 1) return LoadWords(static_cast<const uint8_t*>(tensor) + at, codes);
    if (bytes == 2) return LoadWords(static_cast<const uint16_t*>(tensor) + at, codes);
    LoadWords(static_cast<const uint32_t*>(tensor) + at, codes);
  }

  FQ_INLINE void StoreCodes(void* tensor, int bytes, const Bits (&codes)[N]) const {
    if (bytes == 1) return StoreWords(static_cast<uint8_t*>(tensor) + at, codes);
    if (bytes == 2) return StoreWords(static_cast<uint16_t*>(tensor) + at, codes);
    StoreWords(static_cast<uint32_t*>(tensor) + at, codes);
  }

  FQ_INLINE void Draw(Bits (&result)[N]) const { LoadWords(draws, result); }

  template <typename Element>
  FQ_INLINE void LoadWords(const Element* from, Bits (&words)[N]) const {
    FQ_EACH(i, N) words[i] = LoadWidened<V>(from + i * kSize, count);
  }

  template <typename Element>
  FQ_INLINE void StoreWords(Element* to, const Bits (&words)[N]) const {
    FQ_EACH(i, N) StoreNarrowed<V>(to + i * kSize, words[i], count);
  }
};

// Each column has its own entry in the tables.
template <typename W>
struct ColumnSteps {
  const Tables<W>& tables;

  FQ_INLINE Step<Packet<W>> operator()(int64_t col) const {
    return {LoadPacket(tables.forward + col, kLanes<W>),
            LoadPacket(tables.backward + col, kLanes<W>),
            LoadPacket(tables.zero_point + col, kLanes<W>)};
  }
};

// Runs of 2^shift columns, each a whole number of packets, from entry `first` on.
template <typename W>
struct RunSteps {
  const Tables<W>& tables;
  int64_t first;
  int shift;

  FQ_INLINE Step<Packet<W>> operator()(int64_t col) const {
    using V = Packet<W>;
    const int64_t group = first + (col >> shift);
    return {Splat<V>(tables.forward[group]), Splat<V>(tables.backward[group]),
            Splat<V>(tables.zero_point[group])};
  }
};

// Addresses that lie as far ahead of element 0 as a pass should fetch.
struct Ahead {
  uintptr_t first, second;
};

// Elements [col, end) of the row that starts at `start`. `draws` are those from `col` on.
template <typename T, bool kFull, typename Steps>
FQ_INLINE void MapColumns(const Job<ScaleType<T>>& job, int64_t start, int64_t col, int64_t end,
                          const Steps& steps, Ahead ahead, const uint32_t* draws) {
  using V = Packet<ScaleType<T>>;
  constexpr int64_t kSize = Lane<V>::kSize;
  constexpr int kUnroll = kFull ? 2 : 4;
  const auto apply = [&](auto& values, int count) __attribute__((always_inline)) {
    constexpr int kPackets = sizeof(values) / sizeof(V);
    if (!kFull) {
      Prefetch<kPackets * kSize * sizeof(T)>(ahead.first + (start + col) * sizeof(T));
      Prefetch<kPackets * kSize * sizeof(T)>(ahead.second + (start + col) * sizeof(T));
    }
    const PacketAccess<T, kPackets> access = {start + col, count, draws};
    Read<kFull>(job, access, values);
    Transform<kFull>(
        job, access, [&](int i) __attribute__((always_inline)) { return steps(col + i * kSize); },
        values);
    col += int64_t{kPackets} * count;
    if (kFull) draws += int64_t{kPackets} * count;
  };
  while (col + kUnroll * kSize <= end) {
    V values[kUnroll];
    apply(values, kSize);
  }
  while (col < end) {
    V values[1];
    apply(values, static_cast<int>(end - col < kSize ? end - col : kSize));
  }
}

template <typename T, typename Steps>
__attribute__((noinline)) void MapCommonSpan(const Job<ScaleType<T>>& __restrict job, int64_t start,
                                             int64_t cols, Steps steps, Ahead ahead) {
  MapColumns<T, false>(job, start, 0, cols, steps, ahead, nullptr);
}

template <typename T, typename Steps>
__attribute__((noinline)) void MapFullSpan(const Job<ScaleType<T>>& __restrict job, int64_t start,
                                           int64_t cols, Steps steps, Ahead ahead) {
  Draws batch;
  for (int64_t col = 0; col < cols; col += kDrawBatch) {
    const int64_t count = cols - col < kDrawBatch ? cols - col : kDrawBatch;
    const auto* draws = reinterpret_cast<const uint32_t*>(batch.pairs);
    if (IsStochastic(job)) {
      draws = Draw(SeedOf(job.random), job.random.offset + start + col, count, batch);
    }
    MapColumns<T, true>(job, start, col, col + count, steps, ahead, draws);
  }
}

template <typename T>
void MapPanel(const Job<ScaleType<T>>& job, const Panel& panel, bool reduced,
              const Tables<ScaleType<T>>& tables) {
  using W = ScaleType<T>;
  const int64_t stream = StreamAhead<T>(panel) * int64_t{sizeof(T)};
  // After a reduction x is in cache, and the time is better spent fetching the next panel's.
  const int64_t next = panel.cols * int64_t{sizeof(T)};
  const Ahead ahead = {AddressOf(job.x, reduced && panel.rows == 1 ? next : stream),
                       AddressOf(job.out, stream)};
  const auto map = [&, full = NeedsFull(job)](int64_t start, int64_t cols, const auto& steps) {
    full ? MapFullSpan<T>(job, start, cols, steps, ahead)
         : MapCommonSpan<T>(job, start, cols, steps, ahead);
  };
  constexpr int kOneRun = 63;
  const bool whole_packets = panel.run >= kLanes<W> && (panel.run & (panel.run - 1)) == 0;
  for (int64_t row = 0; row < panel.rows; ++row) {
    const int64_t start = panel.offset + row * panel.stride;
    if (panel.by_column) {
      map(start, panel.cols, ColumnSteps<W>{tables});
    } else if (whole_packets) {
      map(start, panel.cols, RunSteps<W>{tables, 0, __builtin_ctzll(panel.run)});
    } else {
      for (int64_t group = 0, col = 0; group < panel.groups; ++group, col += panel.run) {
        const int64_t cols = panel.cols - col < panel.run ? panel.cols - col : panel.run;
        map(start + col, cols, RunSteps<W>{tables, group, kOneRun});
      }
    }
  }
}

}  // namespace fakequant::FAKEQUANT_BACKEND

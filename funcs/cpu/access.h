#pragma once

// Where the per-value formulas find a panel's elements and steps.

#include "funcs/cpu/packet.h"
#include "funcs/cpu/panel.h"
#include "funcs/cpu/subnormals.h"
#include "funcs/math/scales.h"

namespace fakequant::FAKEQUANT_BACKEND {

// N packets in a row, of `count` elements each. See funcs/math/transform.h.
template <typename T, int N>
struct PacketAccess {
  using V = Packet<ScaleType<T>>;
  using Bits = BitsOf<V>;
  static constexpr int64_t kSize = Lane<V>::kSize;

  int64_t at;
  int count;
  const uint32_t* draws;
  bool lowers = false;

  FQ_INLINE void Load(const void* tensor, V (&values)[N]) const {
    FQ_EACH(i, N) values[i] = LoadPacket(static_cast<const T*>(tensor) + at + i * kSize, count);
  }

  FQ_INLINE void Store(void* tensor, V (&values)[N]) const {
    if (kHasSlowSubnormals<T> && __builtin_expect(lowers, 0)) {
      FQ_EACH(i, N) values[i] = Lower(values[i]);
    }
#ifdef EIGEN_VECTORIZE_AVX2
    // Pairs are always whole.
    if constexpr (std::is_same_v<T, bfloat16> && N == 2) {
      return StorePair(static_cast<T*>(tensor) + at, values[0], values[1]);
    }
#endif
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

template <typename T>
struct HeldPair {
  PacketAccess<T, 2> access;
  Packet<ScaleType<T>> values[2];
};

// Its Store writes the pair that was held, and holds the new one.
template <typename T>
struct LateAccess : PacketAccess<T, 2> {
  HeldPair<T>& held;

  FQ_INLINE void Store(void* tensor, Packet<ScaleType<T>> (&values)[2]) const {
    held.access.Store(tensor, held.values);
    held.access.at = this->at;
    FQ_EACH(i, 2) held.values[i] = values[i];
  }
};

// The steps of the packets that follow column `col`.
template <typename Steps>
struct StepsFrom {
  const Steps& steps;
  int64_t col;

  FQ_INLINE auto operator()(int packet) const { return steps(col + packet * Steps::kStride); }
};

// Each column has its own entry in the tables.
template <typename W>
struct ColumnSteps {
  static constexpr int64_t kStride = kLanes<W>;

  const Tables<W>& tables;

  FQ_INLINE Step<Packet<W>> operator()(int64_t col) const {
    return {LoadPacket(tables.to_level + col, kLanes<W>),
            LoadPacket(tables.to_value + col, kLanes<W>),
            LoadPacket(tables.zero_point + col, kLanes<W>)};
  }
};

// The shift for a span that lies within one run.
constexpr int kOneRun = 63;

// Runs of 2^shift columns, each a whole number of packets, from entry `first` on.
template <typename W>
struct RunSteps {
  // A pair of narrow packets lies within one run.
  static constexpr int64_t kStride = 2 * kLanes<W> <= kShortestRun ? 0 : kLanes<W>;

  const Tables<W>& tables;
  int64_t first;
  int shift;

  FQ_INLINE Step<Packet<W>> operator()(int64_t col) const {
    using V = Packet<W>;
    const int64_t group = first + (col >> shift);
    return {Splat<V>(tables.to_level[group]), Splat<V>(tables.to_value[group]),
            Splat<V>(tables.zero_point[group])};
  }
};

}  // namespace fakequant::FAKEQUANT_BACKEND

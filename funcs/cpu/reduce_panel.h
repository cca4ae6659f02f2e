#pragma once

// The keys of each group of a panel.

#include "funcs/cpu/columns.h"
#include "funcs/cpu/key_packets.h"
#include "funcs/cpu/packet.h"
#include "funcs/cpu/panel.h"
#include "funcs/cpu/prefetch.h"
#include "funcs/math/keys.h"

namespace fakequant::FAKEQUANT_BACKEND {

template <typename T, bool kTwoSided>
class PanelReducer {
  using W = ScaleType<T>;
  using V = Packet<W>;
  using Keys = KeysOf<V>;
  static constexpr int kSize = kLanes<W>;
  static constexpr int kUnroll = 4;
  // See Fetch.
  static constexpr int kSlower = 2;
  // Along a run, bfloat16 is reduced before it is widened.
  using Narrow = std::conditional_t<std::is_same_v<T, bfloat16>, int16_t, Key<W>>;
  static constexpr int kStored = sizeof(Keys) / sizeof(Narrow);

  struct Extremes {
    Keys high, low;
  };

 public:
  FQ_INLINE PanelReducer(const T* x, bool fused, const Panel& panel, bool sees_non_finite)
      : x_(x),
        panel_(panel),
        statistic_{kTwoSided, sees_non_finite},
        is_short_(fused && panel.rows == 1),
        ahead_(AddressOf(x, (is_short_ ? panel.offset + panel.cols - (panel.offset >> kSlower)
                                       : StreamAhead<T>(panel)) *
                                int64_t{sizeof(T)})) {}

  FQ_INLINE void ByRun(Tables<W>& tables) const {
    // With a constant length, a short run needs no loop.
    if (panel_.run == 16) return ByRunOf<16>(tables);
    if (panel_.run == 32) return ByRunOf<32>(tables);
    ByRunOf<0>(tables);
  }

  FQ_INLINE void ByColumn(Tables<W>& tables) const {
    const auto [rows, cols, stride, rest] = Widen(panel_);
    Rows<1, true>(0, stride, cols, tables);
    int64_t row = 1;
    for (; row + kUnroll <= rows; row += kUnroll) Rows<kUnroll>(row, stride, cols, tables);
    for (; row <= rows; ++row) Rows<1>(row, stride, row < rows ? cols : rest, tables);
    MergeColumns<W>(panel_, tables.runs, tables.high);
    if (kTwoSided) MergeColumns<W>(panel_, tables.runs, tables.low);
  }

 private:
  // A short panel is in cache by now, so this takes little time, and fetches only the first quarter
  // of the next.
  template <int kCount>
  FQ_INLINE void Fetch(int64_t at) const {
    if (is_short_)
      return Prefetch<(kCount * sizeof(T) >> kSlower)>(ahead_ + (at >> kSlower) * sizeof(T));
    Prefetch<kCount * sizeof(T)>(ahead_ + at * sizeof(T));
  }

  FQ_INLINE void Fold(int64_t at, int count, Extremes& extremes) const {
    const V values = LoadPacket(x_ + at, count);
    // Padding would count as a finite 0.
    const auto real = [&](Keys keys) {
      return count == kSize ? keys : Iota<Key<W>, kSize>() < count ? keys : Keys{};
    };
    extremes.high = MaxKey(extremes.high, real(HighKey(values, statistic_)));
    if (kTwoSided) extremes.low = MaxKey(extremes.low, real(LowKey(values, statistic_)));
  }

  // The same for a whole packet of x as it lies in memory, into keys of type Narrow.
  FQ_INLINE void FoldStored(int64_t at, int count, Extremes& extremes) const {
    if constexpr (kStored == kSize) {
      Fold(at, count, extremes);
    } else {
      const auto bits = LoadVector<Vector<uint16_t, kStored>>(&x_[at].bits, count);
      const auto real = [&](auto keys) {
        if (count < kStored) {
          keys = Iota<uint16_t, kStored>() < static_cast<uint16_t>(count) ? keys : decltype(keys){};
        }
        return BitCast<Keys>(keys);
      };
      const Keys high = real(HighKeyOfBits<W, uint16_t>(bits, statistic_));
      const Keys low = real(LowKeyOfBits<W, uint16_t>(bits, statistic_));
      extremes.high = Larger<Narrow>(extremes.high, high);
      if (kTwoSided) extremes.low = Larger<Narrow>(extremes.low, low);
    }
  }

  FQ_INLINE Extremes Run(int64_t start, int64_t end) const {
    Extremes extremes{};
    int64_t at = start;
    for (; at + kUnroll * kStored <= end; at += kUnroll * kStored) {
      Fetch<kUnroll * kStored>(at);
      FQ_EACH(i, kUnroll) FoldStored(at + int64_t{i} * kStored, kStored, extremes);
    }
    for (; at + kStored <= end; at += kStored) {
      FoldStored(at, kStored, extremes);
    }
    // A maximum may see a value twice.
    if (at < end && at > start) FoldStored(end - kStored, kStored, extremes);
    if (at == start) FoldStored(at, static_cast<int>(end - at), extremes);
    return extremes;
  }

  // Reduces kRuns runs of kRun elements together, for LargestOfEach.
  template <int kRuns, int kRun>
  FQ_INLINE Extremes ShortRuns(int64_t at) const {
    if constexpr (kRuns == 1 || kRuns * kRun == kStored) {
      Extremes extremes{};
      FQ_EACH(i, kRuns * kRun / kStored) FoldStored(at + int64_t{i} * kStored, kStored, extremes);
      return extremes;
    } else {
      const Extremes a = ShortRuns<kRuns / 2, kRun>(at);
      const Extremes b = ShortRuns<kRuns / 2, kRun>(at + kRuns / 2 * kRun);
      return {LargerOfPairs<Narrow, kRuns>(a.high, b.high),
              kTwoSided ? LargerOfPairs<Narrow, kRuns>(a.low, b.low) : Keys{}};
    }
  }

  // A packet of runs from `at` on, or as many as start before `end`.
  FQ_INLINE Extremes AnyRuns(int64_t at, int64_t end) const {
    Keys high[kSize];
    Keys low[kSize];
    FQ_EACH(i, kSize) high[i] = low[i] = Keys{};
    for (int i = 0; i < kSize && at < end; ++i, at += panel_.run) {
      const Extremes run = Run(at, end - at < panel_.run ? end : at + panel_.run);
      high[i] = run.high;
      low[i] = run.low;
    }
    return {LargestOfEach<Narrow, kSize>(high),
            kTwoSided ? LargestOfEach<Narrow, kSize>(low) : Keys{}};
  }

  // kRun is the runs' length, or 0 for any.
  template <int kRun>
  FQ_INLINE void ByRunOf(Tables<W>& tables) const {
    const int64_t batch = kSize * (kRun > 0 ? kRun : panel_.run);
    const Stretches stretches = StretchesOf(panel_);
    for (int64_t row = 0; row < panel_.rows; ++row) {
      int64_t start = panel_.offset + row * panel_.stride;
      for (int64_t first = 0; first < panel_.groups; first += stretches.groups) {
        const int64_t end = start + stretches.cols;
        // What a last packet writes past its groups, the next stretch overwrites.
        for (int64_t at = start, group = first; at < end; at += batch, group += kSize) {
          Extremes runs;
          if constexpr (kRun > 0) {
            Fetch<kSize * kRun>(at);
            runs = at + batch <= end ? ShortRuns<kSize, kRun>(at) : FewRuns(at, end);
          } else {
            runs = AnyRuns(at, end);
          }
          const auto fold = [&](Key<W>* entries, Keys narrow) {
            Keys keys = Widened<Narrow>(narrow);
            if (row > 0) keys = MaxKey(keys, LoadVector<Keys>(entries, kSize));
            StoreVector(entries, keys, kSize);
          };
          fold(tables.high + group, runs.high);
          if (kTwoSided) fold(tables.low + group, runs.low);
        }
        start = end;
      }
    }
  }

  __attribute__((noinline)) Extremes FewRuns(int64_t at, int64_t end) const {
    return AnyRuns(at, end);
  }

  // Several rows at a time, so that the tables are read and written less often than x.
  template <int kRows, bool kFirst = false>
  FQ_INLINE void Rows(int64_t row, int64_t stride, int64_t cols, Tables<W>& tables) const {
    const int64_t start = panel_.offset + row * stride;
    const uintptr_t ahead = AddressOf(
        x_, (panel_.rows == 1 ? StreamAhead<T>(panel_) : kRows * stride) * int64_t{sizeof(T)});
    const auto fold = [&](int64_t col, int count) {
      Extremes extremes{};
      if (!kFirst) extremes.high = LoadVector<Keys>(tables.high + col, kSize);
      if (!kFirst && kTwoSided) extremes.low = LoadVector<Keys>(tables.low + col, kSize);
      FQ_EACH(i, kRows) {
        const int64_t at = start + i * stride + col;
        Prefetch<1>(ahead + at * sizeof(T));
        Fold(at, count, extremes);
      }
      StoreVector(tables.high + col, extremes.high, kSize);
      if (kTwoSided) StoreVector(tables.low + col, extremes.low, kSize);
    };
    int64_t col = 0;
    for (; col + kSize <= cols; col += kSize) fold(col, kSize);
    if (col < cols) fold(col, static_cast<int>(cols - col));
  }

  const T* x_;
  Panel panel_;
  Statistic statistic_;
  bool is_short_;
  uintptr_t ahead_;
};

template <typename T>
void ReducePanel(const T* x, bool fused, const Panel& panel, Statistic statistic,
                 Tables<ScaleType<T>>& tables) {
  const auto reduce = [&](const auto& reducer) {
    panel.by_column ? reducer.ByColumn(tables) : reducer.ByRun(tables);
  };
  if (statistic.two_sided) {
    reduce(PanelReducer<T, true>(x, fused, panel, statistic.sees_non_finite));
  } else {
    reduce(PanelReducer<T, false>(x, fused, panel, statistic.sees_non_finite));
  }
}

}  // namespace fakequant::FAKEQUANT_BACKEND

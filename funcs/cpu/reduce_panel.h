#pragma once

// The keys of each group of a panel.

#include "funcs/cpu/columns.h"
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
  static constexpr int64_t kLongestShortRun = 256;

  struct Extremes {
    Keys high, low;
  };

 public:
  FQ_INLINE PanelReducer(const T* x, const T* out, const Panel& panel, bool sees_non_finite)
      : x_(x),
        panel_(panel),
        statistic_{kTwoSided, sees_non_finite},
        // A short panel was fetched while the last one was mapped.
        ahead_(out != nullptr && panel.rows == 1
                   ? AddressOf(out, 0)
                   : AddressOf(x, StreamAhead<T>(panel) * int64_t{sizeof(T)})) {}

  FQ_INLINE void ByRun(Tables<W>& tables) const {
    for (int64_t row = 0; row < panel_.rows; ++row) {
      int64_t at = panel_.offset + row * panel_.stride;
      const int64_t row_end = at + panel_.cols;
      int64_t group = 0;
      if (panel_.run % kSize == 0 && panel_.run <= kLongestShortRun) {
        for (; at + kSize * panel_.run <= row_end; group += kSize, at += kSize * panel_.run) {
          const Extremes runs = ShortRuns<kSize>(at);
          const auto fold = [&](Key<W>* entries, Keys keys) {
            if (row > 0) keys = MaxKey(keys, LoadVector<Keys>(entries, kSize));
            StoreVector(entries, keys, kSize);
          };
          fold(tables.high + group, runs.high);
          if (kTwoSided) fold(tables.low + group, runs.low);
        }
      }
      for (; group < panel_.groups; ++group, at += panel_.run) {
        const Extremes run = Run(at, row_end - at < panel_.run ? row_end : at + panel_.run);
        const auto fold = [&](Key<W>& entry, Keys keys) {
          const Key<W> key = LargestLane<Key<W>, kSize>(keys);
          entry = row == 0 ? key : MaxKey(entry, key);
        };
        fold(tables.high[group], run.high);
        if (kTwoSided) fold(tables.low[group], run.low);
      }
    }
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
  FQ_INLINE void Fold(int64_t at, int count, Extremes& extremes) const {
    const V values = LoadPacket(x_ + at, count);
    // Padding would count as a finite 0.
    const auto real = [&](Keys keys) {
      return count == kSize ? keys : Iota<Key<W>, kSize>() < count ? keys : Keys{};
    };
    extremes.high = MaxKey(extremes.high, real(HighKey(values, statistic_)));
    if (kTwoSided) extremes.low = MaxKey(extremes.low, real(LowKey(values, statistic_)));
  }

  FQ_INLINE Extremes Run(int64_t at, int64_t end) const {
    Extremes extremes{};
    for (; at + kUnroll * kSize <= end; at += kUnroll * kSize) {
      Prefetch<kUnroll * kSize * sizeof(T)>(ahead_ + at * sizeof(T));
      FQ_EACH(i, kUnroll) Fold(at + int64_t{i} * kSize, kSize, extremes);
    }
    for (; at + kSize <= end; at += kSize) {
      Prefetch<1>(ahead_ + at * sizeof(T));
      Fold(at, kSize, extremes);
    }
    if (at < end) Fold(at, static_cast<int>(end - at), extremes);
    return extremes;
  }

  // Reduces kRuns runs together, each to kSize / kRuns neighbouring lanes. For a packet of runs
  // that takes a third of the shuffles that reducing each alone would.
  template <int kRuns>
  FQ_INLINE Extremes ShortRuns(int64_t at) const {
    if constexpr (kRuns == 1) {
      Extremes extremes{};
      const int64_t end = at + panel_.run;
      do {
        Prefetch<1>(ahead_ + at * sizeof(T));
        Fold(at, kSize, extremes);
      } while ((at += kSize) < end);
      return extremes;
    } else {
      const Extremes a = ShortRuns<kRuns / 2>(at);
      const Extremes b = ShortRuns<kRuns / 2>(at + kRuns / 2 * panel_.run);
      return {LargerOfPairs(a.high, b.high), kTwoSided ? LargerOfPairs(a.low, b.low) : Keys{}};
    }
  }

  // Several rows at a time, so that the tables are read and written less often than x.
  template <int kRows, bool kFirst = false>
  FQ_INLINE void Rows(int64_t row, int64_t stride, int64_t cols, Tables<W>& tables) const {
    const int64_t start = panel_.offset + row * stride;
    const uintptr_t ahead =
        panel_.rows == 1 ? ahead_ : AddressOf(x_, kRows * stride * int64_t{sizeof(T)});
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
  uintptr_t ahead_;
};

template <typename T>
void ReducePanel(const T* x, const T* out, const Panel& panel, Statistic statistic,
                 Tables<ScaleType<T>>& tables) {
  const auto reduce = [&](const auto& reducer) {
    panel.by_column ? reducer.ByColumn(tables) : reducer.ByRun(tables);
  };
  if (statistic.two_sided) {
    reduce(PanelReducer<T, true>(x, out, panel, statistic.sees_non_finite));
  } else {
    reduce(PanelReducer<T, false>(x, out, panel, statistic.sees_non_finite));
  }
}

}  // namespace fakequant::FAKEQUANT_BACKEND

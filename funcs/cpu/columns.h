#pragma once

// For a panel that goes by column: between a table entry for each group and one for each column.

#include "funcs/cpu/key_packets.h"
#include "funcs/cpu/packet.h"
#include "funcs/cpu/panel.h"
#include "funcs/math/keys.h"

namespace fakequant::FAKEQUANT_BACKEND {

// The panel's elements as rows that are long enough for packets. Narrow rows that follow each other
// in memory, as in a channels-last image, are joined, and the tables repeat to match.
struct WideRows {
  int64_t rows, cols, stride;
  // The length of one more, shorter row, or 0.
  int64_t rest;
};

FQ_INLINE WideRows Widen(const Panel& panel) {
  static_assert(kJoinedRows % kLanes<float> == 0 && kNarrowRow * kJoinedRows <= kPanelWidth);
  if (panel.cols != panel.stride || panel.cols > kNarrowRow) {
    return {panel.rows, panel.cols, panel.stride, 0};
  }
  const int64_t cols = panel.cols * Min(panel.rows, kJoinedRows);
  const int64_t rest = panel.rows > kJoinedRows ? panel.rows % kJoinedRows * panel.cols : 0;
  return {Max<int64_t>(panel.rows / kJoinedRows, 1), cols, cols, rest};
}

// A panel's row, as stretches of runs that each may end in a short one. There are several where
// short rows of x have been joined.
struct Stretches {
  int64_t cols, groups;
};

FQ_INLINE Stretches StretchesOf(const Panel& panel) {
  if (panel.period == panel.run || panel.period >= panel.cols) return {panel.cols, panel.groups};
  return {panel.period, (panel.period + panel.run - 1) / panel.run};
}

// Nearly every panel of a tensor has the same runs as the last, so the map is kept.
template <typename W>
void MapRuns(const Panel& __restrict panel, RunMap<W>& __restrict map) {
  if (map.run == panel.run && map.period == panel.period && map.cols >= panel.cols) return;
  map.run = panel.run;
  map.period = panel.period;
  map.cols = panel.cols;
  Key<W> group = -1;
  // A last, partial packet reads past the columns.
  for (int64_t col = 0, in_run = 0, in_period = 0; col < panel.cols + kLanes<W>; ++col) {
    if (in_run == 0) map.first_col[++group] = static_cast<Key<W>>(col);
    map.group[col] = group;
    if (++in_run == panel.run) in_run = 0;
    if (++in_period == panel.period) in_run = in_period = 0;
  }
}

template <typename W>
void MergeColumns(const Panel& __restrict panel, RunMap<W>& map, Key<W>* keys) {
  using Keys = KeysOf<Packet<W>>;
  constexpr int kSize = kLanes<W>;
  const auto load = [keys](int64_t col) { return LoadVector<Keys>(keys + col, kSize); };
  if (const int64_t joined = Widen(panel).cols; joined > panel.cols) {
    for (int64_t col = 0; col < panel.cols; col += kSize) {
      Keys largest{};
      for (int64_t at = 0; at < joined; at += panel.cols) largest = MaxKey(largest, load(at + col));
      StoreVector(keys + col, largest, kSize);
    }
  }
  if (panel.run == 1) return;
  MapRuns(panel, map);
  int64_t col = 0;
  for (int64_t first = 0; first < panel.groups; first += kSize) {
    Keys runs[kSize];
    for (int i = 0; i < kSize; ++i) {
      const int64_t group = first + i;
      const int64_t end = group + 1 < panel.groups ? map.first_col[group + 1] : panel.cols;
      Keys largest{};
      for (; col + kSize < end; col += kSize) largest = MaxKey(largest, load(col));
      const auto inside = Iota<Key<W>, kSize>() < static_cast<Key<W>>(end - col);
      runs[i] = inside ? MaxKey(largest, load(col)) : largest;
      col = end;
    }
    StoreVector(keys + first, LargestOfEach<Key<W>, kSize>(runs), kSize);
  }
}

// Both loops work in place, so they start from the far end.
template <typename W, typename... Table>
void SpreadOverColumns(const Panel& __restrict panel, RunMap<W>& map, Table* __restrict... tables) {
  constexpr int kSize = kLanes<W>;
  const int64_t last_packet = (panel.cols - 1) / kSize * kSize;
  if (panel.run > 1) {
    MapRuns(panel, map);
    for (int64_t col = last_packet; col >= 0; col -= kSize) {
      const Key<W> first = map.group[col];
      const auto lanes = LoadVector<KeysOf<Packet<W>>>(map.group + col, kSize) - first;
      (StoreVector(tables + col, Permute(LoadPacket(tables + first, kSize), lanes), kSize), ...);
    }
  }
  const int64_t joined = Widen(panel).cols;
  const auto repeat = [&](W* table) {
    // What a store writes past its row, a later one overwrites.
    for (int64_t col = last_packet; col >= 0 && joined > panel.cols; col -= kSize) {
      const Packet<W> steps = LoadPacket(table + col, kSize);
      for (int64_t at = panel.cols; at < joined; at += panel.cols) {
        StoreVector(table + at + col, steps, kSize);
      }
    }
    // A last, partial packet reads past the columns, and rubbish there could be slow.
    StoreVector(table + joined, Splat<Packet<W>>(1), kSize);
  };
  (repeat(tables), ...);
}

}  // namespace fakequant::FAKEQUANT_BACKEND

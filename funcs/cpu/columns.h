#pragma once

// For a panel that goes by column: between a table entry for each group and one for each column.

#include "funcs/cpu/packet.h"
#include "funcs/cpu/panel.h"
#include "funcs/keys.h"

namespace fakequant::FAKEQUANT_BACKEND {

// The panel's elements as rows that are long enough for packets. Narrow rows that follow each other
// in memory, as in a channels-last image, are joined, and the tables repeat to match.
struct WideRows {
  int64_t rows, cols, stride;
  // The length of one more, shorter row, or 0.
  int64_t rest;
};

FQ_INLINE WideRows Widen(const Panel& panel) {
  static_assert(kJoinedRows % kLanes<float> == 0 && kNarrowRow * kJoinedRows <= kPanelWidth / 2);
  const bool joins =
      panel.cols == panel.stride && panel.cols <= kNarrowRow && panel.rows > kJoinedRows;
  if (!joins) return {panel.rows, panel.cols, panel.stride, 0};
  const int64_t cols = panel.cols * kJoinedRows;
  return {panel.rows / kJoinedRows, cols, cols, panel.rows % kJoinedRows * panel.cols};
}

template <typename W>
void MergeColumns(const Panel& __restrict panel, Key<W>* keys) {
  using Keys = KeysOf<Packet<W>>;
  constexpr int kSize = kLanes<W>;
  for (int64_t start = panel.cols, end = Widen(panel).cols; start < end; start += panel.cols) {
    for (int64_t col = 0; col < panel.cols; ++col) keys[col] = MaxKey(keys[col], keys[start + col]);
  }
  if (panel.run == 1) return;
  for (int64_t group = 0; group < panel.groups; ++group) {
    const int64_t start = group * panel.run;
    const int64_t end = panel.cols - start < panel.run ? panel.cols : start + panel.run;
    Keys largest{};
    for (int64_t col = start; col < end; col += kSize) {
      const auto inside = Iota<Key<W>, kSize>() < static_cast<Key<W>>(end - col);
      largest = MaxKey(largest, inside ? LoadVector<Keys>(keys + col, kSize) : Keys{});
    }
    keys[group] = LargestLane<Key<W>, kSize>(largest);
  }
}

template <typename W>
void SpreadOverColumns(const Panel& __restrict panel, W* table) {
  constexpr int kSize = kLanes<W>;
  if (panel.run > 1) {
    W groups[kPanelWidth / 2];
    __builtin_memcpy(groups, table, panel.groups * sizeof(W));
    // What a store writes past its run, the next run overwrites.
    for (int64_t group = 0; group < panel.groups; ++group) {
      const int64_t start = group * panel.run;
      const int64_t end = panel.cols - start < panel.run ? panel.cols : start + panel.run;
      for (int64_t col = start; col < end; col += kSize) {
        StoreVector(table + col, Splat<Packet<W>>(groups[group]), kSize);
      }
    }
  }
  const int64_t cols = Widen(panel).cols;
  for (int64_t filled = panel.cols; filled < cols; filled *= 2) {
    __builtin_memcpy(table + filled, table, filled * sizeof(W));
  }
  // A last, partial packet reads past the columns, and rubbish there could be slow.
  StoreVector(table + cols, Splat<Packet<W>>(1), kSize);
}

}  // namespace fakequant::FAKEQUANT_BACKEND

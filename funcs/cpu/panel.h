#pragma once

// The boundary between the CPU's scheduler, compiled once, and its inner loops, compiled for each
// instruction set.

#include <cstdint>

#include "funcs/plan/job.h"
#include "funcs/plan/sum_order.h"

namespace fakequant::internal {

// A rectangle of x whose rows all belong to the same groups: either part of one tile, or the same
// rows of several tiles that lie side by side.
struct Panel {
  // Of the first element, and from one row to the next.
  int64_t offset, stride;
  int64_t rows, cols;
  // How many columns each group takes. The last of each `period` columns may take fewer.
  int64_t run, period;
  int64_t first_group, groups;
  // True for the one panel that holds its groups' first elements.
  bool leads;
  // True to give each column its own lane and table entry, where runs are too short for packets.
  bool by_column;
};

// Unless a panel goes by column, or has one group.
constexpr int64_t kShortestRun = 16;
// The most groups in a panel or, if it goes by column, columns.
constexpr int64_t kPanelWidth = 4096;
// Room for a last, partial packet. It also keeps the tables from sharing cache sets.
constexpr int64_t kTableLength = kPanelWidth + 80;

// For a panel that goes by column: each column's group, and each group's first column.
template <typename W>
struct RunMap {
  Key<W> group[kTableLength], first_col[kTableLength];
  // Those of the panel that it was made for.
  int64_t run, period, cols;
};

// What a panel does about slow subnormals: see funcs/cpu/subnormals.h.
enum class Subnormals {
  kKept,
  kFlushed,           // By the processor, as none can change a result.
  kLifted,            // x and Step::to_level are moved up by a power of two.
  kLiftedAndLowered,  // So is Step::to_value, and the output is moved down again.
};

// float16's subnormals are normal in float, and float64 is for checking results.
template <typename T>
inline constexpr bool kHasSlowSubnormals = std::is_same_v<T, float> || std::is_same_v<T, bfloat16>;

// One entry for each of a panel's groups.
template <typename W>
struct alignas(64) Tables {
  Key<W> high[kTableLength], low[kTableLength];
  W to_level[kTableLength], to_value[kTableLength], zero_point[kTableLength];
  RunMap<W> runs;
  // Whether any of these scales is above the plan's safe one.
  bool may_overflow;
  // Whether the steps have been through Tamed.
  bool tame;
  Subnormals subnormals;
};

// The lanes of the sums that a panel is adding up.
template <typename W>
struct alignas(64) LaneTables {
  W scale[kTableLength], zero_point[kTableLength];
};

// Those that a pass may take where its steps allow.
struct Shortcuts {
  bool avoids_subnormals, tames;
};

template <typename T>
struct PanelKernels {
  using W = ScaleType<T>;
  // Fills the tables' keys. `fused` says that the panel is mapped next.
  void (*reduce)(const T* x, bool fused, const Panel& panel, Statistic statistic,
                 Tables<W>& tables);
  // Fills the tables' steps from keys, which start at the panel's first group. If `upcoming` is
  // set, what follows it is fetched meanwhile.
  void (*solve)(const Job<W>& job, const Panel& panel, const Key<W>* high, const Key<W>* low,
                const void* upcoming, Shortcuts shortcuts, Tables<W>& tables);
  // `reduced` says that reduce has just seen this panel, so it is the next one that needs fetching.
  void (*map)(const Job<W>& job, const Panel& panel, bool reduced, const Tables<W>& tables);
  // The panel holds whole chunks. Those that are empty get no partial sum.
  void (*learn)(const LearnedJob<W>& learned, const Panel& panel, const Tables<W>& tables,
                LaneTables<W>& lanes);
};

}  // namespace fakequant::internal

#define FAKEQUANT_DECLARE_ISA(isa)     \
  namespace fakequant::isa {           \
  template <typename T>                \
  internal::PanelKernels<T> Kernels(); \
  }

FAKEQUANT_DECLARE_ISA(baseline)
FAKEQUANT_DECLARE_ISA(avx2)
FAKEQUANT_DECLARE_ISA(avx512)

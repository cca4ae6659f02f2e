#pragma once

// The CPU's histograms: count.cc shares the work among threads, and count_isa.cc, which is compiled
// for each instruction set, does it.

#include <cstdint>

#include "funcs/calibration/histogram.h"

namespace fakequant::internal {

// Part of x, viewed as (rows, channels, run).
struct Slab {
  int64_t offset;
  int64_t rows, channels, run;
  int64_t row_stride, channel_stride;
  // Those of its first channel. The others follow.
  int64_t* cells;
};

// Where runs are short, the cells of a strip of columns are found first and counted afterwards, so
// that one histogram at a time is in cache. A narrower strip would wait for a new page at each row.
constexpr int64_t kStripColumns = 512;
constexpr int64_t kStripRows = 4096;

// Room for a strip's cells, with its rows and columns rounded up to whole packets.
struct Strip {
  uint16_t* cells;
  // The columns that it has room for. An odd number keeps rows from sharing cache sets.
  int64_t pitch;
};

}  // namespace fakequant::internal

// It goes by columns if the strip has cells, and else by runs.
#define FAKEQUANT_DECLARE_COUNT(isa)                                                       \
  namespace fakequant::isa {                                                               \
  template <typename T>                                                                    \
  void CountSlab(const T* x, const internal::Slab& slab, const internal::Binning& binning, \
                 const internal::Strip& strip);                                            \
  }

FAKEQUANT_DECLARE_COUNT(baseline)
FAKEQUANT_DECLARE_COUNT(avx2)
FAKEQUANT_DECLARE_COUNT(avx512)

namespace fakequant::host {

template <typename T>
void Count(const CPUContext& context, const internal::CountJob<ScaleType<T>>& job);

}  // namespace fakequant::host

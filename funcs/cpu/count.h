#pragma once

// The CPU's histograms: count.cc shares the work among threads, and count_isa.cc, which is compiled
// for each instruction set, does it.

#include <cstdint>

#include "funcs/histogram.h"

namespace fakequant::internal {

// Part of x, viewed as (rows, channels, run).
struct Slab {
  int64_t offset;
  int64_t rows, channels, run;
  int64_t row_stride, channel_stride;
  // Those of its first channel. The others follow.
  int64_t* cells;
};

// Where runs are short, a strip of columns is transposed, so that one histogram at a time is in
// cache. The padding keeps the columns from sharing cache sets.
constexpr int64_t kStripColumns = 32;
constexpr int64_t kStripRows = 4096;
constexpr int64_t kStripPitch = kStripRows + 16;

}  // namespace fakequant::internal

// `strip` is null, or else has kStripColumns * kStripPitch elements and is used.
#define FAKEQUANT_DECLARE_COUNT(isa)                                                       \
  namespace fakequant::isa {                                                               \
  template <typename T>                                                                    \
  void CountSlab(const T* x, const internal::Slab& slab, const internal::Binning& binning, \
                 ScaleType<T>* strip);                                                     \
  }

FAKEQUANT_DECLARE_COUNT(baseline)
FAKEQUANT_DECLARE_COUNT(avx2)
FAKEQUANT_DECLARE_COUNT(avx512)

namespace fakequant::host {

template <typename T>
void Count(const CPUContext& context, const internal::CountJob<ScaleType<T>>& job);

}  // namespace fakequant::host

#pragma once

#include <cstdint>

#include "core/text.h"
#include "fakequant/detail/lane.h"

namespace fakequant::FAKEQUANT_BACKEND {

inline void CheckPercentile(double percentile) {
  if (!(percentile > 0 && percentile <= 100)) {
    Fail("percentile must be above 0 and at most 100, got ", percentile);
  }
}

// Which of `count` sorted values is the percentile, from 0, as NumPy's inverted_cdf has it.
FQ_INLINE int64_t RankOf(double percentile, int64_t count) {
  const double place = static_cast<double>(count) * (percentile / 100);
  return static_cast<int64_t>(Max(-Lane<double>::Floor(-place) - 1, 0.0));
}

}  // namespace fakequant::FAKEQUANT_BACKEND

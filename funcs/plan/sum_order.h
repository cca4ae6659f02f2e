#pragma once

// The order in which every backend adds up each group's terms. It depends on the tiling alone.
//
// x is cut into contiguous regions, a region into chunks, and a chunk into lines of `width`
// elements. Each lane, a position in the line, adds up its chunk's lines in turn, from +0.
//   along:  A region is one row of one tile. A chunk's lanes are then added in pairs of neighbours
//           until one partial sum is left.
//   down:   For narrow tiles. A region is a band of tiles, a line is one or several of its rows,
//           and each lane is a partial sum.
// A group that has several partial sums is finished by SumPartials, in funcs/math/learned.h.

#include <cstdint>

#include "funcs/plan/job.h"

namespace fakequant::internal {

// The most lanes, and the lines in a chunk, when sums go along.
constexpr int64_t kSumLanes = 32;
constexpr int64_t kLinesAlong = 32;
constexpr int64_t kLinesDown = 64;
// Rows of up to kNarrowRow elements are too short for vectors, so this many make a line.
constexpr int64_t kNarrowRow = 64;
constexpr int64_t kJoinedRows = 32;

struct SumOrder {
  bool down;
  // Each `period` elements hold `regions` regions of `length`. The last may be short.
  int64_t period, regions, length;
  // In each region. Those past the end of a short one are empty.
  int64_t chunks;
  int64_t lines, width;
  // The partial sums as a tensor, with one tile for each group.
  Tiling partials;
};

SumOrder OrderSums(const Tiling& tiling);

// The gradients of scales and of zero points, or their partial sums. `zero_point` may be null.
template <typename W>
struct Sums {
  W *scale, *zero_point;
};

// `job` has a given scale or range, and writes the gradient of x.
template <typename W>
struct LearnedJob {
  Job<W> job;
  bool clipped;
  SumOrder order;
  Sums<W> partials;
};

}  // namespace fakequant::internal

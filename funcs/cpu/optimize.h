#pragma once

// The loops of fakequant/optimize.h: funcs/functors/optimize.cc shares the work among threads, and
// optimize_isa.cc, which is compiled for each instruction set, does it.

#include <cstdint>

#include "funcs/plan/job.h"

namespace fakequant::internal {

// A weight whose groups are tiles, with a job that gives values from given scales.
struct WeightJob {
  Job<float> job;
  const float* weight;
  int64_t rows, cols, tile_rows, tile_cols;
  // Tiles across, and how many rows have the same inputs.
  int64_t columns, part_rows;
};

// The sweep takes this many rows at once, in its lanes.
constexpr int64_t kSweptRows = 32;

struct Sweep {
  // Of the rows' own part.
  const int64_t* order;
  const float* gains;
  int64_t first_row, rows;
  // Room for kSweptRows * (cols + 3 * columns).
  float* scratch;
  float* out;
};

struct OptimizeKernels {
  void (*search)(const WeightJob& weight, const float* importance, int64_t group, float* scale,
                 float* zero_point);
  void (*sweep)(const WeightJob& weight, const Sweep& sweep);
  // On whole runs, whose values lie `inner` apart.
  void (*hadamard)(const float* x, int64_t size, int64_t block, int64_t inner, float factor,
                   float* out);
};

}  // namespace fakequant::internal

#define FAKEQUANT_DECLARE_OPTIMIZE(isa)   \
  namespace fakequant::isa {              \
  internal::OptimizeKernels Optimizers(); \
  }

FAKEQUANT_DECLARE_OPTIMIZE(baseline)
FAKEQUANT_DECLARE_OPTIMIZE(avx2)
FAKEQUANT_DECLARE_OPTIMIZE(avx512)

#pragma once

// Histograms. A block counts part of one channel. It keeps the first cells of the row, which are
// the busy ones, in shared memory, and adds to the others where they lie.

#include "funcs/calibration/histogram.h"
#include "funcs/gpu/divisor.h"
#include "funcs/gpu/pack.h"

namespace fakequant::FAKEQUANT_BACKEND {

template <typename W>
struct CountLaunch {
  CountJob<W> job;
  int64_t first_block, per_block;
  Divisor<int64_t> channels, run;
  int shared_cells;
};

// A thread takes kWidth values at a time, which lie in one run.
template <typename T, int kWidth>
FQ_KERNEL(kThreads, 1)
void CountKernel(CountLaunch<ScaleType<T>> launch) {
  using W = ScaleType<T>;
  const CountJob<W>& job = launch.job;
  // Neighbouring blocks take neighbouring channels, which may share cache lines.
  const int64_t block = launch.first_block + blockIdx.x;
  const int64_t part = launch.channels.Quotient(block);
  const int64_t channel = block - part * launch.channels.value();
  int64_t* const row = job.cells + channel * job.binning.width;
  const int rung_offset = RungOffset(row, job.binning);
  const auto thread = static_cast<int>(threadIdx.x);
  const auto threads = static_cast<int>(blockDim.x);

  auto* const counts = reinterpret_cast<unsigned*>(shared_memory);
  for (int cell = thread; cell < launch.shared_cells; cell += threads) counts[cell] = 0;
  __syncthreads();
  const int64_t run = launch.run.value();
  const int64_t end = Min(job.tiling.rows * run, (part + 1) * launch.per_block);
  for (int64_t i = part * launch.per_block + thread * kWidth; i < end; i += threads * kWidth) {
    const int64_t at = launch.run.Quotient(i) * (job.tiling.cols - run) + channel * run + i;
    W values[kWidth];
    Widen(Pack<T, kWidth>::Load(job.x, at), values);
    FQ_EACH(j, kWidth) {
      const Key<W> cell = CellOfValue(values[j], job.binning, rung_offset);
      if (cell < launch.shared_cells) {
        atomicAdd(counts + cell, 1U);
      } else {
        AtomicAddCount(row + cell, 1);
      }
    }
  }
  __syncthreads();
  for (int cell = thread; cell < launch.shared_cells; cell += threads) {
    if (counts[cell] != 0) AtomicAddCount(row + cell, counts[cell]);
  }
}

}  // namespace fakequant::FAKEQUANT_BACKEND

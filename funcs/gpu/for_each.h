#pragma once

// The small steps: an operation for each index, by itself or once a group's keys are merged.

#include <algorithm>

#include "core/checks.h"
#include "funcs/gpu/flat.h"
#include "funcs/gpu/platform.h"
#include "funcs/gpu/sources.h"

namespace fakequant::FAKEQUANT_BACKEND {

template <typename Op>
FQ_KERNEL(kThreads, 1)
void ForEachKernel(Op op, int64_t count) {
  const int64_t stride = int64_t{gridDim.x} * blockDim.x;
  FQ_UNROLL_BY(1)
  for (int64_t i = int64_t{blockIdx.x} * blockDim.x + threadIdx.x; i < count; i += stride) {
    RereadFirst(op)(i);
  }
}

template <typename Op>
void ForEach(const Context& context, int64_t count, const Op& op) {
  const int threads = BlockShare(count).warps * kWarp;
  const int64_t blocks = std::min(CeilDivide(count, threads), kEnoughBlocks);
  Launch(context, ForEachKernel<Op>, {blocks, threads, 0}, op, count);
}

struct Merging {
  // `low` is null in both if the statistic has one side.
  KeyArrays<float> from, into;
  int64_t cols;
  // The partial keys of a group, and those in each row.
  int count;
  Divisor<int> tile_cols;
  // A block takes 2^shift groups. Neighbouring threads take neighbouring ones.
  int groups, shift;
};

template <typename Op>
FQ_KERNEL(kThreads, 1)
void MergeKernel(Op op, Merging merging) {
  const auto thread = static_cast<int>(threadIdx.x);
  const int own = thread & ((1 << merging.shift) - 1);
  const int group = (static_cast<int>(blockIdx.x) << merging.shift) + own;
  const bool two_sided = merging.from.low != nullptr;
  GroupKeys<float>& entry = reinterpret_cast<GroupKeys<float>*>(shared_memory)[own];
  if (thread == own) entry = {};
  __syncthreads();
  GroupKeys<float> found = {};
  const int count = group < merging.groups ? merging.count : 0;
  FQ_UNROLL_BY(4)
  for (int i = thread >> merging.shift; i < count; i += kThreads >> merging.shift) {
    const int row = merging.tile_cols.Quotient(i);
    const int64_t at = row * merging.cols + int64_t{group - row} * merging.tile_cols.value() + i;
    found.high = MaxKey(found.high, merging.from.high[at]);
    if (two_sided) found.low = MaxKey(found.low, merging.from.low[at]);
  }
  AtomicMaxKey(&entry.high, found.high);
  AtomicMaxKey(&entry.low, found.low);
  __syncthreads();
  if (thread != own || count == 0) return;
  merging.into.high[group] = entry.high;
  if (two_sided) merging.into.low[group] = entry.low;
  RereadFirst(op)(group);
}

// Writes each group's keys from its partial ones, and calls op(group).
template <typename Op>
void Merge(const Context& context, const Partials& partials, KeyArrays<float> from,
           KeyArrays<float> into, const Op& op) {
  const auto groups = static_cast<int>(partials.cols / partials.tile_cols);
  const auto count = static_cast<int>(partials.rows * partials.tile_cols);
  const int shift = std::max(Log2(kThreads) - CeilLog2(CeilDivide(count, kVectorDepth)), 0);
  Launch(
      context, MergeKernel<Op>,
      {CeilDivide(groups, 1 << shift), kThreads, sizeof(GroupKeys<float>) << shift}, op,
      Merging{from, into, partials.cols, count, Divisor<int>(partials.tile_cols), groups, shift});
}

}  // namespace fakequant::FAKEQUANT_BACKEND

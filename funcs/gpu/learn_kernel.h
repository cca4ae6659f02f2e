#pragma once

// The kernel of LearnedGradientFunctor. A thread owns one slot's lanes in one chunk, and walks down
// that chunk's lines: see funcs/plan/sum_order.h.

#include "funcs/gpu/access.h"
#include "funcs/gpu/divisor.h"
#include "funcs/math/learned.h"

namespace fakequant::FAKEQUANT_BACKEND {

template <typename W>
struct SolveSteps {
  ScalePlan<W> plan;
  Step<W>* steps;

  FQ_INLINE void operator()(int64_t i) const { steps[i] = SolveGroup(plan, i, 0, 0); }
};

template <typename W>
struct LearnedLaunch {
  LearnedJob<W> learned;
  // One for each group.
  const Step<W>* steps;
  // Of this launch's first thread, and in all.
  int64_t first_thread, threads;
  Divisor<int64_t> line_slots, chunks, regions, rows, cols, tile_rows, tile_cols;
};

// What one thread covers.
struct Strand {
  // Counted over the whole tensor, with the empty ones.
  int64_t chunk, region;
  int64_t lane;
  // Its first element, and the end of its chunk.
  int64_t at, end;
};

template <typename W>
FQ_DEVICE Strand StrandOf(const LearnedLaunch<W>& launch, int64_t thread, int width) {
  const SumOrder& order = launch.learned.order;
  const int64_t chunk = launch.line_slots.Quotient(thread);
  const int64_t lane = (thread - chunk * launch.line_slots.value()) * width;
  const int64_t region = launch.chunks.Quotient(chunk);
  const int64_t period = launch.regions.Quotient(region);
  const int64_t start = period * order.period + (region - period * order.regions) * order.length;
  const int64_t end = Min(start + order.length, (period + 1) * order.period);
  const int64_t length = order.lines * order.width;
  const int64_t first = start + (chunk - region * order.chunks) * length;
  return {chunk, region, lane, first + lane, Min(first + length, end)};
}

template <typename W, int kWidth>
FQ_DEVICE void LoadSteps(const LearnedLaunch<W>& launch, const Strand& strand,
                         Step<W> (&steps)[kWidth]) {
  const Tiling& tiling = launch.learned.job.tiling;
  if (launch.learned.order.down) {
    const int64_t col = strand.lane - launch.cols.Quotient(strand.lane) * tiling.cols;
    FQ_EACH(i, kWidth) {
      steps[i] = launch.steps[strand.region * tiling.columns + launch.tile_cols.Quotient(col + i)];
    }
    return;
  }
  const int64_t row = launch.regions.Quotient(strand.region);
  const int64_t batch = launch.rows.Quotient(row);
  const int64_t band = batch * tiling.bands + launch.tile_rows.Quotient(row - batch * tiling.rows);
  const Step<W> step = launch.steps[strand.region + (band - row) * tiling.columns];
  FQ_EACH(i, kWidth) steps[i] = step;
}

// Every thread of the block calls it, whether or not its strand is `real`.
template <typename W, int kWidth>
FQ_DEVICE void ReportLanes(const SumOrder& order, const Strand& strand, bool real,
                           W (&lanes)[kWidth], W* partials) {
  if (order.down) {
    if (real) FQ_EACH(i, kWidth) partials[strand.chunk * order.width + strand.lane + i] = lanes[i];
    return;
  }
  // Neighbours are added first within the thread, and then between threads.
  FQ_EACH(level, 2) {
    FQ_EACH(i, kWidth >> (level + 1)) lanes[i] = lanes[i + i] + lanes[i + i + 1];
  }
  W sum = lanes[0];
  FQ_UNROLL_BY(1)
  for (int distance = 1; distance * kWidth < order.width; distance *= 2) {
    sum += BitCast<W>(ShuffleXor(BitCast<Key<W>>(sum), distance));
  }
  if (real && strand.lane == 0) partials[strand.chunk] = sum;
}

// Each element of a slot has a step and two sums in registers, so eight would be too many.
template <typename T>
inline constexpr int kLearnedWidth = sizeof(T) == 8 ? 2 : 4;

template <typename T, int kWidth>
FQ_KERNEL(kThreads, sizeof(T) == 8 ? 1 : 2)
void LearnKernel(LearnedLaunch<ScaleType<T>> launch) {
  using W = ScaleType<T>;
  // x and the gradient each have half of the bytes in flight.
  constexpr int kDepth = kWidth * sizeof(T) < kVectorBytes ? kVectorDepth : kVectorDepth / 2;
  static_assert(kSumLanes <= kWarp && kWidth <= 4);
  const int64_t thread = launch.first_thread + int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
  const bool real = thread < launch.threads;
  const Strand strand = StrandOf(RereadFirst(launch), real ? thread : 0, kWidth);
  Step<W> steps[kWidth];
  LoadSteps(RereadFirst(launch), strand, steps);

  W scale_sums[kWidth] = {};
  W zero_point_sums[kWidth] = {};
  const int64_t stride = launch.learned.order.width;
  FQ_UNROLL_BY(1)
  for (int64_t at = strand.at; real && at < strand.end;) {
    Pack<T, kWidth> inputs[kDepth] = {};
    Pack<T, kWidth> upstream[kDepth] = {};
    FQ_EACH(d, kDepth) {
      if (at + d * stride < strand.end) {
        inputs[d] = Pack<T, kWidth>::Load(launch.learned.job.x, at + d * stride);
        upstream[d] = Pack<T, kWidth>::Load(launch.learned.job.out_grad, at + d * stride);
      }
    }
    FQ_UNROLL_BY(1)
    for (int depth = 0; depth < kDepth && at < strand.end; ++depth, at += stride) {
      const LearnedJob<W>& learned = RereadFirst(launch).learned;
      const SlotAccess<T, kWidth, 1> access = {learned.job.random, {at}, {true}};
      W x[kWidth];
      W gradients[kWidth];
      Widen(inputs[0], x);
      Widen(upstream[0], gradients);
      // Registers cannot be indexed, so the next slots move to the front.
      FQ_EACH(d, kDepth - 1) {
        inputs[d] = inputs[d + 1];
        upstream[d] = upstream[d + 1];
      }
      LearnAlong(
          learned.job.element.branches, learned, access, [&](int i) { return steps[i]; }, x,
          gradients, [&](int i, W term) { scale_sums[i] += term; },
          [&](int i, W term) { zero_point_sums[i] += term; });
      access.Store(learned.job.out, gradients);
    }
  }

  const LearnedJob<W>& learned = RereadFirst(launch).learned;
  ReportLanes(learned.order, strand, real, scale_sums, learned.partials.scale);
  if (learned.partials.zero_point != nullptr) {
    ReportLanes(learned.order, strand, real, zero_point_sums, learned.partials.zero_point);
  }
}

}  // namespace fakequant::FAKEQUANT_BACKEND

// Every functor on a GPU, but for that of percentile.cu. This file is compiled once for each
// platform, with FAKEQUANT_BACKEND as its namespace. It only queues kernels: it never waits for the
// device or allocates on it.

#include "funcs/gpu/platform.h"

#include <algorithm>

#include "funcs/gpu/count_kernel.h"
#include "funcs/gpu/for_each.h"
#include "funcs/gpu/kernels.h"
#include "funcs/gpu/learn_kernel.h"
#include "funcs/gpu/schedule.h"

namespace fakequant::FAKEQUANT_BACKEND {

template <typename... Pointers>
bool AreAligned(Pointers... pointers) {
  return (reinterpret_cast<uintptr_t>(pointers) | ...) % kVectorBytes == 0;
}

template <typename W>
struct ClearKeys {
  KeyArrays<W> keys;
  bool two_sided;

  FQ_INLINE void operator()(int64_t i) const {
    keys.high[i] = 0;
    if (two_sided) keys.low[i] = 0;
  }
};

template <typename T>
void Reduce(const Context& context, const T* x, const Tiling& tiling, Statistic statistic,
            Key<ScaleType<T>>* high, Key<ScaleType<T>>* low) {
  using W = ScaleType<T>;
  const KeyArrays<W> keys = {high, low};
  const Schedule schedule(tiling, sizeof(T), AreAligned(x), Pass::kReduce);
  if (!schedule.holds_whole_groups()) {
    ForEach(context, tiling.groups, ClearKeys<W>{keys, statistic.two_sided});
  }
  schedule.ForEachLaunch(/*backward=*/false, [&](const Partition& partition, int64_t blocks) {
    const auto kernel = partition.route == Route::kRuns      ? ReduceKernel<T, Route::kRuns>
                        : partition.route == Route::kColumns ? ReduceKernel<T, Route::kColumns>
                                                             : ReduceKernel<T, Route::kScalars>;
    Launch(context, kernel, {blocks, partition.threads, TableBytes<W>(partition)}, x, statistic,
           keys, partition);
  });
}

// The route of scalars is the rare one, so it has only the kernel that can do everything.
template <typename T>
auto ChooseMapKernel(Route route, bool full) {
  if (route == Route::kScalars) return MapKernel<T, Route::kScalars, true>;
  if (route == Route::kColumns) {
    return full ? MapKernel<T, Route::kColumns, true> : MapKernel<T, Route::kColumns, false>;
  }
  return full ? MapKernel<T, Route::kRuns, true> : MapKernel<T, Route::kRuns, false>;
}

template <typename T>
void Map(const Context& context, const Job<ScaleType<T>>& job) {
  using W = ScaleType<T>;
  const Tiling& tiling = job.tiling;
  const bool aligned = AreAligned(job.x, job.out_grad, job.out);
  const Schedule schedule(tiling, sizeof(T), aligned,
                          job.scales.computed ? Pass::kFused : Pass::kMap);
  const bool two_passes = job.scales.computed && !schedule.holds_whole_groups();

  Scratch scratch;
  KeyArrays<W> keys = {};
  if (two_passes) {
    scratch = context.Allocate(2 * tiling.groups * sizeof(Key<W>));
    keys.high = static_cast<Key<W>*>(scratch.get());
    keys.low = keys.high + tiling.groups;
    Reduce(context, static_cast<const T*>(job.x), tiling, job.scales.statistic, keys.high,
           keys.low);
  }
  // Where a scale was given, it has often just been found by a pass over x too.
  schedule.ForEachLaunch(/*backward=*/true, [&](const Partition& partition, int64_t blocks) {
    Launch(context, ChooseMapKernel<T>(partition.route, NeedsFull(job)),
           {blocks, partition.threads, TableBytes<W>(partition)}, job, keys, partition);
  });
}

template <typename T>
void Learn(const Context& context, const LearnedJob<ScaleType<T>>& learned) {
  using W = ScaleType<T>;
  const Job<W>& job = learned.job;
  const Tiling& tiling = job.tiling;
  const SumOrder& order = learned.order;
  const Scratch scratch = context.Allocate(tiling.groups * sizeof(Step<W>));
  auto* const steps = static_cast<Step<W>*>(scratch.get());
  ForEach(context, tiling.groups, SolveSteps<W>{job.scales, steps});

  constexpr int kWidth = kSlotWidth<T, Route::kRuns>;
  const bool vectors = AreAligned(job.x, job.out_grad, job.out) && tiling.cols % kWidth == 0 &&
                       order.length % kWidth == 0;
  const int64_t line_slots = vectors ? order.width / kWidth : order.width;
  const int64_t threads = tiling.size / order.period * order.regions * order.chunks * line_slots;
  using By = Divisor<int64_t>;
  for (int64_t first = 0; first < threads; first += kMostBlocks * kThreads) {
    Launch(context, vectors ? LearnKernel<T, Route::kRuns> : LearnKernel<T, Route::kScalars>,
           {std::min(CeilDivide(threads - first, kThreads), kMostBlocks), kThreads, 0},
           LearnedLaunch<W>{learned, steps, first, threads, By(line_slots), By(order.chunks),
                            By(order.regions), By(tiling.rows), By(tiling.cols),
                            By(tiling.tile_rows), By(tiling.tile_cols)});
  }
}

template <typename T>
void Count(const Context& context, const CountJob<ScaleType<T>>& job) {
  using W = ScaleType<T>;
  const Tiling& tiling = job.tiling;
  ForEach(context, tiling.groups, WidenChannel<W>{job});
  const int64_t per_channel = tiling.size / tiling.groups;
  const int64_t blocks = tiling.groups * CeilDivide(per_channel, kCountedPerBlock);
  // Clearing a cell and reading it back costs about as much as counting a value.
  const auto cells =
      static_cast<int>(std::min<int64_t>({job.binning.width, kMostSharedCells, per_channel}));
  using By = Divisor<int64_t>;
  for (int64_t first = 0; first < blocks; first += kMostBlocks) {
    Launch(context, CountKernel<T>,
           {std::min(blocks - first, kMostBlocks), per_channel < kThreads ? kWarp : kThreads,
            cells * sizeof(unsigned)},
           CountLaunch<W>{job, first, By(tiling.groups), By(tiling.tile_cols), cells});
  }
}

}  // namespace fakequant::FAKEQUANT_BACKEND

#include "funcs/functors/instantiate.h"

namespace fakequant {

template <>
FAKEQUANT_API GPUStatus QueryGPU<FAKEQUANT_PLATFORM>() {
  return {true, FAKEQUANT_BACKEND::CountDevices()};
}

FAKEQUANT_INSTANTIATE(GPUContext<FAKEQUANT_PLATFORM>);

}  // namespace fakequant

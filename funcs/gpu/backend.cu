// Every functor on a GPU, but for that of percentile.cu. This file is compiled once for each
// platform, with FAKEQUANT_BACKEND as its namespace. It only queues kernels: it never waits for the
// device or allocates on it.

#include "funcs/gpu/platform.h"

#include <algorithm>

#include "funcs/gpu/block_kernel.h"
#include "funcs/gpu/column_kernels.h"
#include "funcs/gpu/count_kernel.h"
#include "funcs/gpu/for_each.h"
#include "funcs/gpu/kernels.h"
#include "funcs/gpu/learn_kernel.h"
#include "funcs/gpu/run_kernels.h"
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

struct DoNothing {
  FQ_INLINE void operator()(int64_t /*i*/) const {}
};

template <typename T>
void ReducePanels(const Context& context, const T* x, const Tiling& tiling, Statistic statistic,
                  KeyArrays<ScaleType<T>> keys) {
  using W = ScaleType<T>;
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

// Launches a flat reduction. Unless it has left the groups' own keys, it merges them and calls op.
template <typename T, typename Geometry, typename Kernel, typename Op>
bool ReduceFlat(const Context& context, const T* x, const Geometry& geometry, Kernel kernel,
                size_t shared_bytes, bool sees_non_finite, KeyArrays<float> keys, const Op& op) {
  const Partials partials = geometry.partials();
  const bool merges = partials.rows * partials.tile_cols > 1;
  const int64_t count = partials.rows * partials.cols;
  const Scratch scratch = merges ? context.Allocate(2 * count * sizeof(int32_t)) : nullptr;
  auto* const high = static_cast<int32_t*>(scratch.get());
  const KeyArrays<float> found =
      merges ? KeyArrays<float>{high, keys.low != nullptr ? high + count : nullptr} : keys;
  Launch(context, kernel, {geometry.blocks(), geometry.threads(), shared_bytes}, x, sees_non_finite,
         found, geometry);
  if (merges) Merge(context, partials, found, keys, op);
  return merges;
}

template <typename T, typename Op>
void ReduceThen(const Context& context, const T* x, const Tiling& tiling, Statistic statistic,
                Key<ScaleType<T>>* high, Key<ScaleType<T>>* low, const Op& op) {
  const auto [two_sided, sees_non_finite] = statistic;
  const KeyArrays<ScaleType<T>> keys = {high, two_sided ? low : nullptr};
  const auto runs = ChooseRuns(tiling, kVectorWidth<T>, /*whole=*/false, /*rounds=*/true);
  const auto columns = ChooseColumns(tiling, kVectorWidth<T>, /*rounds=*/true);
  bool has_called = false;
  if (sizeof(T) > 4 || !AreAligned(x) || !(runs || columns)) {
    ReducePanels(context, x, tiling, statistic, keys);
  } else if constexpr (sizeof(T) <= 4) {
    has_called =
        runs ? ReduceFlat(context, x, *runs,
                          two_sided ? RunKeysKernel<T, true> : RunKeysKernel<T, false>, kTeamBytes,
                          sees_non_finite, keys, op)
             : ReduceFlat(context, x, *columns,
                          two_sided ? ColumnKeysKernel<T, true> : ColumnKeysKernel<T, false>,
                          kColumnKeysBytes<T>, sees_non_finite, keys, op);
  }
  if constexpr (!std::is_same_v<Op, DoNothing>) {
    if (!has_called) ForEach(context, tiling.groups, op);
  }
}

template <typename T>
void Reduce(const Context& context, const T* x, const Tiling& tiling, Statistic statistic,
            Key<ScaleType<T>>* high, Key<ScaleType<T>>* low) {
  ReduceThen(context, x, tiling, statistic, high, low, DoNothing{});
}

// Finds the job's keys in a pass of their own. The result must outlive the map.
template <typename T, typename W = ScaleType<T>>
Scratch FindKeysFirst(const Context& context, const Job<W>& job, KeyArrays<W>& keys) {
  Scratch scratch = context.Allocate(2 * job.tiling.groups * sizeof(Key<W>));
  keys.high = static_cast<Key<W>*>(scratch.get());
  keys.low = keys.high + job.tiling.groups;
  Reduce(context, static_cast<const T*>(job.x), job.tiling, job.scales.statistic, keys.high,
         keys.low);
  return scratch;
}

// Returns false, having done nothing, unless a kernel has the job's path and tiling.
template <typename T>
bool MapFlat(const Context& context, Job<float> job, const Tracker& tracker) {
  constexpr int kWidth = kVectorWidth<T>;
  const Tiling& tiling = job.tiling;
  ScalePlan<float>& plan = job.scales;
  if (plan.scale.data != nullptr && !HasTwoLevels(plan)) {
    // How it would have been computed makes no difference.
    plan.method = ScaleMethod::kRatio;
    plan.narrow = plan.statistic.sees_non_finite = false;
  }
  const bool aligned = AreAligned(job.x, job.out, job.mask);
  const auto launch = [&](auto kernel, const auto& source, const auto& geometry, size_t bytes) {
    Launch(context, kernel, {geometry.blocks(), geometry.threads(), bytes}, job, source, geometry);
  };

  const auto blocks = ChooseBlocks(tiling, kWidth);
  const bool staged = !aligned || tiling.cols % kWidth != 0;
  if (blocks && plan.used_scale == nullptr && (tracker.count == nullptr || HasTwoLevels(plan)) &&
      !(staged && job.mask != nullptr) && BlockPaths::Choose(job, [&](auto path) {
        using Chosen = decltype(path);
        launch(staged ? BlockKernel<T, Chosen, true> : BlockKernel<T, Chosen, false>, tracker,
               *blocks, staged ? StageBytes<T>(*blocks) : 0);
      })) {
    return true;
  }
  if (!aligned) return false;

  Sources<float> sources = {{}, tracker};
  auto runs = plan.computed ? ChooseWholeRuns(tiling, kWidth, job.x == job.out) : std::nullopt;
  const bool two_passes = plan.computed && !runs;
  if (!runs) runs = ChooseRuns(tiling, kWidth, /*whole=*/false, /*rounds=*/false);
  const auto after_keys = [&](auto kernel, const auto& geometry, size_t bytes) {
    const Scratch scratch = two_passes ? FindKeysFirst<T>(context, job, sources.keys) : nullptr;
    launch(kernel, sources, geometry, bytes);
  };
  if (runs) {
    return RunPaths::Choose(
        job, [&](auto path) { after_keys(RunKernel<T, decltype(path)>, *runs, kTeamBytes); });
  }
  const auto columns = ChooseColumns(tiling, kWidth, /*rounds=*/false);
  return columns && ColumnPaths::Choose(job, [&](auto path) {
           after_keys(ColumnKernel<T, decltype(path)>, *columns, sizeof(ColumnSteps<T>));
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
void MapRecalled(const Context& context, const Job<ScaleType<T>>& job, const Tracker& tracker) {
  using W = ScaleType<T>;
  if constexpr (sizeof(T) <= 4) {
    if (MapFlat<T>(context, job, tracker)) return;
  }
  const ScalePlan<W>& plan = job.scales;
  const Schedule schedule(job.tiling, sizeof(T), AreAligned(job.x, job.out_grad, job.out, job.mask),
                          plan.computed ? Pass::kFused : Pass::kMap);
  const bool splits = !schedule.holds_whole_groups();
  Sources<W> sources = {{}, tracker};
  const Scratch scratch =
      splits && plan.computed ? FindKeysFirst<T>(context, job, sources.keys) : nullptr;
  if (splits && plan.marks_nan) {
    ForEach(context, job.tiling.groups, ReportSolved<W>{plan, sources.keys});
  }
  // Where a scale was given, it has often just been found by a pass over x too.
  schedule.ForEachLaunch(/*backward=*/true, [&](const Partition& partition, int64_t blocks) {
    Launch(context, ChooseMapKernel<T>(partition.route, NeedsFull(job)),
           {blocks, partition.threads, TableBytes<W>(partition)},
           MapLaunch<W>{job, sources, partition});
  });
}

template <typename T>
void Map(const Context& context, const Job<ScaleType<T>>& job) {
  MapRecalled<T>(context, job, Tracker{});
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

  constexpr int kWidth = kLearnedWidth<T>;
  const int64_t chunks = tiling.size / order.period * order.regions * order.chunks;
  // The order of the sums fixes the lanes. With few of them, each gets a thread.
  const bool vectors = AreAligned(job.x, job.out_grad, job.out) && tiling.cols % kWidth == 0 &&
                       order.length % kWidth == 0 &&
                       chunks * order.width >= kLeastBlocks * kWarp * kWidth;
  const int64_t line_slots = vectors ? order.width / kWidth : order.width;
  const int64_t threads = chunks * line_slots;
  const int block = BlockShare(threads).warps * kWarp;
  using By = Divisor<int64_t>;
  for (int64_t first = 0; first < threads; first += kMostBlocks * block) {
    Launch(context, vectors ? LearnKernel<T, kWidth> : LearnKernel<T, 1>,
           {std::min(CeilDivide(threads - first, block), kMostBlocks), block, 0},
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
  const int64_t per_block = std::clamp<int64_t>(
      int64_t{1} << Log2(CeilDivide(tiling.size, kLeastBlocks)), kThreads, kCountedPerBlock);
  const int64_t blocks = tiling.groups * CeilDivide(per_channel, per_block);
  // Clearing a cell and reading it back costs about as much as counting a value.
  const auto cells = static_cast<int>(
      std::min<int64_t>({job.binning.width, kMostSharedCells, per_channel, per_block}));
  constexpr int kWidth = kVectorWidth<T>;
  const bool vectors = AreAligned(job.x) && tiling.tile_cols % kWidth == 0;
  using By = Divisor<int64_t>;
  for (int64_t first = 0; first < blocks; first += kMostBlocks) {
    Launch(context, vectors ? CountKernel<T, kWidth> : CountKernel<T, 1>,
           {std::min(blocks - first, kMostBlocks), per_channel < kThreads ? kWarp : kThreads,
            cells * sizeof(unsigned)},
           CountLaunch<W>{job, first, per_block, By(tiling.groups), By(tiling.tile_cols), cells});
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

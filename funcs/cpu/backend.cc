// Every functor on the CPU.

#include <pthread.h>

#include <algorithm>
#include <memory>
#include <mutex>
#include <vector>

#include "core/checks.h"
#include "core/float_environment.h"
#include "core/thread_pool.h"
#include "fakequant/context.h"
#include "fakequant/detail/round.h"
#include "funcs/cpu/count.h"
#include "funcs/cpu/panel.h"
#include "funcs/cpu/schedule.h"

namespace fakequant::FAKEQUANT_BACKEND {

template <typename T>
PanelKernels<T> KernelsFor([[maybe_unused]] const CPUContext& context) {
#ifdef __x86_64__
  if (context.isa_level() == 2) return avx512::Kernels<T>();
  if (context.isa_level() == 1) return avx2::Kernels<T>();
#endif
  return baseline::Kernels<T>();
}

// They are too large for the stacks that some runtimes give their threads. With thread_local, glibc
// would end the process if it had no memory to note the destructor.
template <typename W, template <typename> class Kind = Tables>
Kind<W>& ThreadTables() {
  static const pthread_key_t key = [] {
    pthread_key_t made{};
    const auto release = [](void* tables) { delete static_cast<Kind<W>*>(tables); };
    if (pthread_key_create(&made, release) != 0) throw std::bad_alloc();
    return made;
  }();
  if (void* const tables = pthread_getspecific(key)) return *static_cast<Kind<W>*>(tables);
  auto tables = std::make_unique<Kind<W>>();
  if (pthread_setspecific(key, tables.get()) != 0) throw std::bad_alloc();
  return *tables.release();
}

template <typename W, template <typename> class... Others>
void MakeTables() {
  ThreadTables<W>();
  (ThreadTables<W, Others>(), ...);
}

template <typename T, typename W = ScaleType<T>>
void Reduce(const CPUContext& context, const T* x, const Tiling& tiling, Statistic statistic,
            Key<ScaleType<T>>* high, Key<ScaleType<T>>* low) {
  const PanelKernels<T> kernels = KernelsFor<T>(context);
  const Schedule schedule(tiling, /*fuse=*/false, sizeof(T));
  std::fill_n(high, tiling.groups, 0);
  if (statistic.two_sided) std::fill_n(low, tiling.groups, 0);
  std::mutex mutex;
  schedule.ForEachPanel(/*backward=*/false, MakeTables<W>, [&](const Panel& panel) {
    Tables<W>& tables = ThreadTables<W>();
    kernels.reduce(x, /*fused=*/false, panel, statistic, tables);
    std::unique_lock<std::mutex> lock(mutex, std::defer_lock);
    if (!schedule.holds_whole_groups()) lock.lock();
    const auto merge = [&](const Key<W>* from, Key<W>* into) {
      for (int64_t i = 0, count = panel.groups; i < count; ++i)
        into[i] = std::max(into[i], from[i]);
    };
    merge(tables.high, high + panel.first_group);
    if (statistic.two_sided) merge(tables.low, low + panel.first_group);
  });
}

// What funcs/cpu/subnormals.h takes for granted. Directed rounding tells a subnormal from 0,
// and so may a code book.
template <typename T, typename W>
bool MayAvoidSubnormals(const ElementPlan<W>& element) {
  const Rounder rounder = element.branches.rounder;
  return kHasSlowSubnormals<T> && rounder != Rounder::kNone && rounder != Rounder::kThreshold &&
         !element.grid.code_book && FinestStep(element.grid) >= 0x1p-30F &&
         element.grid.high >= 1 && element.grid.high <= 0x1p32F;
}

template <typename T, typename W = ScaleType<T>>
void Map(const CPUContext& context, const Job<ScaleType<T>>& job) {
  const PanelKernels<T> kernels = KernelsFor<T>(context);
  const ScalePlan<W>& plan = job.scales;
  const auto* const x = static_cast<const T*>(job.x);
  const Schedule schedule(job.tiling, /*fuse=*/plan.computed, sizeof(T));
  const bool fused = plan.computed && schedule.holds_whole_groups();
  const bool two_passes = plan.computed && !fused;
  const Shortcuts shortcuts = {MayAvoidSubnormals<T>(job.element), /*tames=*/true};

  std::vector<Key<W>> keys(two_passes ? 2 * job.tiling.groups : 0);
  Key<W>* const high = keys.data();
  Key<W>* const low = high + keys.size() / 2;
  if (two_passes) Reduce<T>(context, x, job.tiling, plan.statistic, high, low);

  schedule.ForEachPanel(/*backward=*/two_passes, MakeTables<W>, [&](const Panel& panel) {
    Tables<W>& tables = ThreadTables<W>();
    if (fused) kernels.reduce(x, /*fused=*/true, panel, plan.statistic, tables);
    kernels.solve(job, panel, two_passes ? high + panel.first_group : tables.high,
                  two_passes ? low + panel.first_group : tables.low,
                  fused && panel.rows == 1 ? x + panel.offset + panel.cols : nullptr, shortcuts,
                  tables);
    // Switching takes a tenth of a short panel's time, so those wait for a first subnormal.
    const FlushToZero flush(tables.subnormals == Subnormals::kFlushed &&
                            (panel.rows * panel.cols > kPanelWidth || HasMetSubnormals()));
    kernels.map(job, panel, fused, tables);
  });
}

// The CPU reads an observer's state before it maps.
template <typename T, typename... Arguments>
void MapRecalled(const Arguments&...) = delete;

template <typename T, typename W = ScaleType<T>>
void Learn(const CPUContext& context, const LearnedJob<ScaleType<T>>& learned) {
  const PanelKernels<T> kernels = KernelsFor<T>(context);
  const Tiling& tiling = learned.job.tiling;
  const SumOrder& order = learned.order;
  // No panel visits the empty chunks of a short region.
  for (W* const partials : {learned.partials.scale, learned.partials.zero_point}) {
    if (partials != nullptr && order.chunks > 1) std::fill_n(partials, order.partials.size, 0);
  }
  const Schedule schedule(tiling, order);
  schedule.ForEachPanel(/*backward=*/false, MakeTables<W, LaneTables>, [&](const Panel& panel) {
    Tables<W>& tables = ThreadTables<W>();
    // The steps repeat for joined rows, even in a last chunk that is too short to suggest it.
    Panel steps = panel;
    steps.rows = order.down && order.width > tiling.cols ? tiling.tile_rows : 1;
    kernels.solve(learned.job, steps, nullptr, nullptr, nullptr, Shortcuts{}, tables);
    kernels.learn(learned, panel, tables, ThreadTables<W, LaneTables>());
  });
}

template <typename Op>
void ForEach(const CPUContext& /*context*/, int64_t count, const Op& op) {
  for (int64_t i = 0; i < count; ++i) op(i);
}

// `op` is a copy, so that the compiler knows that no store changes it.
template <typename Op>
void RunPieces(const Op op, int64_t first, int64_t end) {
  for (int64_t i = first; i < end; ++i) op(i);
}

#ifdef __x86_64__
template <typename Op>
__attribute__((target("avx2"), flatten)) void RunPiecesInAvx2(const Op op, int64_t first,
                                                              int64_t end) {
  RunPieces(op, first, end);
}
#endif

template <typename Op>
void ForEachPiece([[maybe_unused]] const CPUContext& context, int64_t count, int64_t elements,
                  const Op& op) {
  auto* run = RunPieces<Op>;
#ifdef __x86_64__
  if (context.isa_level() > 0) run = RunPiecesInAvx2<Op>;
#endif
  const int64_t tasks = std::min(CeilDivide(elements, kLeastElementsPerThread), count);
  const int64_t each = CeilDivide(count, tasks);
  ParallelFor(tasks, elements / kLeastElementsPerThread,
              [&](int64_t task) { run(op, task * each, std::min((task + 1) * each, count)); });
}

}  // namespace fakequant::FAKEQUANT_BACKEND

#include "funcs/functors/instantiate.h"

namespace fakequant {

FAKEQUANT_INSTANTIATE(CPUContext);

}  // namespace fakequant

#pragma once

// The kernels that work on panels. docs/gpu.md says which shapes reach which.

#include "funcs/gpu/access.h"
#include "funcs/gpu/panel.h"
#include "funcs/math/transform.h"

namespace fakequant::FAKEQUANT_BACKEND {

#ifdef FAKEQUANT_USE_HIP
// To select among a code book's doubles would take more scalar registers than AMD's GPUs have.
template <>
struct Lookup<double> {
  template <int kCount>
  static FQ_INLINE double Of(const double* table, uint64_t index) {
    return table[index];
  }
};
#endif

// Each group's keys, in the device's memory. `low` counts only if the statistic is two-sided.
template <typename W>
struct KeyArrays {
  Key<W>*high, *low;
};

// Unless panels hold whole groups, the keys must start as zeros.
template <typename T, Route kRoute>
FQ_KERNEL(kMostThreads, kResidentBlocks)
void ReduceKernel(const T* x, Statistic statistic, KeyArrays<ScaleType<T>> keys,
                  Partition partition) {
  using W = ScaleType<T>;
  const Panel<T, kRoute> panel(partition);
  typename Panel<T, kRoute>::Packs packs;
  panel.FindKeys(x, statistic, packs);
  const auto merge = [&](Key<W>* into, Key<W> key) {
    if (partition.whole_groups) {
      *into = key;
    } else {
      AtomicMaxKey(into, key);
    }
  };
  panel.ForEachGroup([&](const Entry<W>& entry, int64_t group) {
    merge(keys.high + group, entry.high);
    if (statistic.two_sided) merge(keys.low + group, entry.low);
  });
}

// Codes and gradients are read one slot at a time, so they are only sent for here.
template <bool kFull, typename T, Route kRoute>
FQ_DEVICE void StartRound(const Job<ScaleType<T>>& job, const Panel<T, kRoute>& panel, int round,
                          typename Panel<T, kRoute>::Packs& packs) {
  const bool codes = kFull && job.reads_codes;
  if (!codes) panel.Load(job.x, round, packs);
  if (!codes && job.out_grad == nullptr) return;
  const auto* const later = static_cast<const char*>(codes ? job.x : job.out_grad);
  const int64_t bytes = codes ? job.element.coding.bytes : int{sizeof(T)};
  FQ_EACH(d, kSlotDepth<kRoute>) {
    const Slot slot = panel.Locate(round, d);
    if (slot.real) Prefetch(later + slot.at * bytes);
  }
}

// On the route of columns, `steps` are this thread's own. On the others they are looked up here.
template <bool kFull, typename T, Route kRoute, int kSteps>
FQ_DEVICE void FinishRound(const Job<ScaleType<T>>& parameter, const Panel<T, kRoute>& panel,
                           int round, typename Panel<T, kRoute>::Packs& packs,
                           Step<ScaleType<T>> (&steps)[kSteps]) {
  constexpr int kWidth = kSlotWidth<T, kRoute>;
  constexpr int kDepth = kSlotDepth<kRoute>;
  constexpr int kSlots = kRoute == Route::kScalars ? kScalarsAtOnce : 1;
  // One copy of Transform stays in the instruction cache, and compiles in a quarter of the time.
  FQ_UNROLL_BY(1)
  for (int depth = 0; depth < kDepth; depth += kSlots) {
    const Job<ScaleType<T>>& job = RereadFirst(parameter);
    SlotAccess<T, kWidth, kSlots> access = {job.random, {}, {}};
    ScaleType<T> values[kWidth * kSlots];
    bool any = false;
    FQ_EACH(s, kSlots) {
      const Slot slot = panel.Locate(round, depth + s);
      access.at[s] = slot.at;
      access.real[s] = slot.real;
      any = any || slot.real;
      if (kRoute != Route::kColumns) steps[s] = panel.EntryOf(slot, 0).step;
      Widen(packs[s], &values[s * kWidth]);
    }
    // Registers cannot be indexed, so the next slots move to the front.
    FQ_EACH(d, kDepth - kSlots) packs[d] = packs[d + kSlots];
    if (!any) continue;
    if (kFull && job.reads_codes) Read<kFull>(job, access, values);
    // The last clamp is four instructions for each element, and few scales need it.
    Branches branches = job.element.branches;
    branches.may_overflow = branches.rounder == Rounder::kNone;
    FQ_EACH(i, kSteps) branches.may_overflow |= Abs(steps[i].to_value) > job.scales.safe_scale;
    TransformAlong<kFull>(
        branches, job, access, [&](int i) { return steps[i % kSteps]; }, values);
  }
}

// If the plan needs keys and `keys` has none, each panel holds whole groups and finds its own.
// Then its last round is read once, and any others again from cache.
template <typename T, Route kRoute, bool kFull>
FQ_KERNEL(kMostThreads, kFull || sizeof(T) == 8 || kRoute == Route::kColumns ? 1 : kResidentBlocks)
void MapKernel(Job<ScaleType<T>> job, KeyArrays<ScaleType<T>> keys, Partition partition) {
  using W = ScaleType<T>;
  const Panel<T, kRoute> panel(partition);
  typename Panel<T, kRoute>::Packs packs = {};
  int round = partition.rounds - 1;
  const bool fused = job.scales.computed && keys.high == nullptr;
  if (fused) {
    panel.FindKeys(job.x, job.scales.statistic, packs);
  } else {
    StartRound<kFull>(RereadFirst(job), panel, round, packs);
  }

  panel.ForEachGroup([&](Entry<W>& entry, int64_t group) {
    const ScalePlan<W>& plan = RereadFirst(job).scales;
    const Key<W> high = fused ? entry.high : plan.computed ? keys.high[group] : 0;
    const Key<W> low = fused ? entry.low : plan.statistic.two_sided ? keys.low[group] : 0;
    const Step<W> step = SolveGroup(plan, group, high, low);
    entry.step = step;
    if (panel.leads()) ReportGroup(plan, group, step);
  });
  __syncthreads();

  Step<W> steps[kRoute == Route::kScalars ? kScalarsAtOnce : Panel<T, kRoute>::kSlotGroups];
  if constexpr (kRoute == Route::kColumns) {
    const Slot first = panel.Locate(0, 0);
    FQ_EACH(i, (kSlotWidth<T, kRoute>)) steps[i] = panel.EntryOf(first, i).step;
  }
  FQ_UNROLL_BY(1)
  while (true) {
    FinishRound<kFull>(job, panel, round, packs, steps);
    if (--round < 0) break;
    StartRound<kFull>(RereadFirst(job), panel, round, packs);
  }
}

}  // namespace fakequant::FAKEQUANT_BACKEND

#pragma once

// The kernels for any job and tiling, which work on panels. docs/gpu.md says what reaches them.

#include "funcs/gpu/access.h"
#include "funcs/gpu/panel.h"
#include "funcs/gpu/sources.h"
#include "funcs/math/transform.h"

namespace fakequant::FAKEQUANT_BACKEND {

#ifdef FAKEQUANT_USE_HIP
// To select among a code book's values would take more scalar registers than AMD's GPUs have.
template <typename W>
struct IndexedLookup {
  template <int kCount>
  static FQ_INLINE W Of(const W* table, Word<W> index) {
    return table[index];
  }
};

template <>
struct Lookup<float> : IndexedLookup<float> {};
template <>
struct Lookup<double> : IndexedLookup<double> {};
#endif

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
  const bool codes = kFull && job.element.branches.reads_codes;
  if (!codes) panel.Load(job.x, round, packs);
  if (!codes && job.out_grad == nullptr) return;
  const auto* const later = static_cast<const char*>(codes ? job.x : job.out_grad);
  const int64_t bytes = codes ? job.element.coding.bytes : int{sizeof(T)};
  FQ_EACH(d, kSlotDepth<kRoute>) {
    const Slot slot = panel.Locate(round, d);
    if (slot.real) Prefetch(later + slot.at * bytes);
  }
}

// A thread's steps, which have been through Tamed if they are `tame`.
template <typename W, int kCount>
struct OwnSteps {
  Step<W> at[kCount];
  bool tame, may_overflow;

  template <typename EntryOf>
  FQ_DEVICE void Fetch(const Job<W>& job, EntryOf entry) {
    tame = true;
    FQ_EACH(i, kCount) tame &= entry(i).tame;
    // The last clamp is four instructions for each element, and few scales need it.
    may_overflow = job.element.branches.rounder == Rounder::kNone;
    FQ_EACH(i, kCount) {
      at[i] = entry(i).step;
      if (tame) at[i].to_level = entry(i).tamed;
      may_overflow |= Abs(at[i].to_value) > job.scales.safe_scale;
    }
  }
};

// On the route of columns, `steps` are this thread's own. On the others they are looked up here.
template <bool kFull, typename T, Route kRoute, int kSteps>
FQ_DEVICE void FinishRound(const Job<ScaleType<T>>& parameter, const Panel<T, kRoute>& panel,
                           int round, typename Panel<T, kRoute>::Packs& packs,
                           OwnSteps<ScaleType<T>, kSteps>& steps) {
  using W = ScaleType<T>;
  constexpr int kWidth = kSlotWidth<T, kRoute>;
  constexpr int kDepth = kSlotDepth<kRoute>;
  constexpr int kSlots = kRoute == Route::kScalars ? kScalarsAtOnce<T> : 1;
  // One copy of the formulas stays in the instruction cache, and compiles in a quarter of the time.
  FQ_UNROLL_BY(1)
  for (int depth = 0; depth < kDepth; depth += kSlots) {
    const Job<W>& job = RereadFirst(parameter);
    SlotAccess<T, kWidth, kSlots> access = {job.random, {}, {}};
    Slot slots[kSlots];
    W values[kWidth * kSlots];
    bool any = false;
    FQ_EACH(s, kSlots) {
      slots[s] = panel.Locate(round, depth + s);
      access.at[s] = slots[s].at;
      access.real[s] = slots[s].real;
      any = any || slots[s].real;
      Widen(packs[s], &values[s * kWidth]);
    }
    // Registers cannot be indexed, so the next slots move to the front.
    FQ_EACH(d, kDepth - kSlots) packs[d] = packs[d + kSlots];
    if (!any) continue;
    if constexpr (kRoute != Route::kColumns) {
      steps.Fetch(job, [&](int s) -> const Entry<W>& { return panel.EntryOf(slots[s], 0); });
    }
    Branches branches = job.element.branches;
    branches.may_overflow = steps.may_overflow;
    branches.tame = sizeof(W) == 4 && steps.tame;
    if (kFull && branches.reads_codes) Read<kFull>(branches, job, access, values);
    if (kFull && job.scales.marks_nan) {
      bool found = false;
      FQ_EACH(i, kWidth * kSlots) found |= IsNan(values[i]);
      if (found) FQ_EACH(s, kSlots) panel.MarkNan(job, slots[s]);
    }
    const auto step = [&](int i) { return steps.at[i % kSteps]; };
    ScaleEach(values, branches, step);
    FinishEach<kFull>(branches, RereadFirst(parameter), access, step, values);
  }
}

// One parameter, for RereadFirst.
template <typename W>
struct MapLaunch {
  Job<W> job;
  Sources<W> sources;
  Partition partition;
};

// If the plan needs keys and has no source of them, each panel holds whole groups and finds its
// own. Then its last round is read once, and any others again from cache.
template <typename T, Route kRoute, bool kFull>
FQ_KERNEL(kMostThreads, 1)
void MapKernel(MapLaunch<ScaleType<T>> parameter) {
  using W = ScaleType<T>;
  const Job<W>& job = parameter.job;
  const Partition& partition = RereadFirst(parameter).partition;
  const Panel<T, kRoute> panel(partition);
  typename Panel<T, kRoute>::Packs packs = {};
  int round = partition.rounds - 1;
  const bool fused = job.scales.computed && parameter.sources.keys.high == nullptr;
  if (fused) {
    panel.FindKeys(job.x, job.scales.statistic, packs);
  } else {
    StartRound<kFull>(RereadFirst(job), panel, round, packs);
  }

  panel.ForEachGroup([&](Entry<W>& entry, int64_t group) {
    const Job<W>& own = RereadFirst(job);
    const Sources<W>& sources = RereadFirst(parameter).sources;
    const auto found = [&] { return GroupKeys<W>{entry.high, entry.low}; };
    const auto [step, tame] = Solve(own.scales, sources, group, found);
    entry.step = step;
    entry.reported = own.scales.marks_nan ? own.scales.used_scale + group : nullptr;
    entry.tame = tame;
    if (tame) entry.tamed = Tamed(step, own.element.branches.scaling).to_level;
    // Another block's mark of a NaN may have come already.
    const bool reports = !own.scales.marks_nan || partition.whole_groups;
    if (reports && panel.leads()) ReportGroup(own.scales, group, step);
  });
  __syncthreads();

  OwnSteps<W, kRoute == Route::kScalars ? kScalarsAtOnce<T> : Panel<T, kRoute>::kSlotGroups> steps;
  if constexpr (kRoute == Route::kColumns) {
    const Slot first = panel.Locate(0, 0);
    steps.Fetch(RereadFirst(job),
                [&](int i) -> const Entry<W>& { return panel.EntryOf(first, i); });
  }
  FQ_UNROLL_BY(1)
  while (true) {
    FinishRound<kFull>(job, panel, Afresh(round), packs, steps);
    if (--round < 0) break;
    StartRound<kFull>(RereadFirst(job), panel, round, packs);
  }
}

}  // namespace fakequant::FAKEQUANT_BACKEND

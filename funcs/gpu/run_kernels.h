#pragma once

// The kernels for a tensor, a row or a channel's planes: see Runs in funcs/gpu/flat.h.

#include "funcs/gpu/flat.h"
#include "funcs/gpu/paths.h"
#include "funcs/gpu/team.h"

namespace fakequant::FAKEQUANT_BACKEND {

// One thread's view of its team's piece. A team past the last has an empty one.
template <typename T>
struct RunPiece {
  static constexpr int kWidth = kVectorWidth<T>;

  FQ_DEVICE RunPiece(const Runs& runs, unsigned block)
      : team(runs.team),
        member(static_cast<int>(threadIdx.x) & ((1 << runs.team_shift) - 1)),
        index(static_cast<int>(block * runs.teams + (threadIdx.x >> runs.team_shift))),
        run(runs.pieces_per_run.Quotient(index)),
        within(int64_t{index - run * runs.pieces_per_run.value()} * runs.span),
        start(run * runs.length + within),
        stretch(index < runs.pieces
                    ? static_cast<int>(Min<int64_t>(runs.span, runs.length - within))
                    : 0,
                static_cast<unsigned>(start)) {}

  FQ_DEVICE int64_t At(int vector) const {
    return start + stretch.head + static_cast<unsigned>(vector * kWidth);
  }

  // How far this thread's slot d lies from its first.
  FQ_DEVICE unsigned Ahead(int d) const { return static_cast<unsigned>(d * team) * kWidth; }

  // This thread's vectors from `first` on. Every load is issued before any is used.
  template <int kDepth>
  FQ_DEVICE void Load(const void* x, int first, VectorPack<T> (&packs)[kDepth]) const {
    const T* const from = static_cast<const T*>(x) + At(first);
    FQ_EACH(d, kDepth) {
      packs[d] = {};
      if (first + d * team < stretch.vectors) packs[d] = VectorPack<T>::Load(from, Ahead(d));
    }
  }

  FQ_DEVICE void FoldLoose(const void* x, Statistic statistic, GroupKeys<float> (&found)[1]) const {
    FQ_UNROLL_BY(1)
    for (int i = member; i < stretch.loose(); i += team) {
      FoldPack(Pack<T, 1>::Load(x, start + stretch.Loose(i)), statistic, found);
    }
  }

  int team, member, index, run;
  int64_t within, start;
  Stretch<T> stretch;
};

// Writes each piece's keys.
template <typename T, bool kTwoSided>
FQ_KERNEL(kThreads, kLeanThreads / kThreads)
void RunKeysKernel(const T* x, bool sees_non_finite, KeyArrays<float> partials, Runs runs) {
  const Statistic statistic = {kTwoSided, sees_non_finite};
  const RunPiece<T> piece(runs, blockIdx.x);
  GroupKeys<float> found[1] = {};
  FQ_UNROLL_BY(1)
  for (int first = piece.member; first < piece.stretch.vectors; first += kVectorDepth * runs.team) {
    VectorPack<T> packs[kVectorDepth];
    piece.Load(x, first, packs);
    FQ_EACH(d, kVectorDepth) {
      if (first + d * runs.team < piece.stretch.vectors) FoldPack(packs[d], statistic, found);
    }
  }
  piece.FoldLoose(x, statistic, found);
  int32_t keys[kTwoSided ? 2 : 1];
  FQ_EACH(side, kTwoSided ? 2 : 1) keys[side] = side == 0 ? found[0].high : found[0].low;
  LargestInTeam(keys, runs.team);
  if (piece.member != 0 || piece.index >= runs.pieces) return;
  partials.high[piece.index] = keys[0];
  if constexpr (kTwoSided) partials.low[piece.index] = keys[1];
}

// If the plan needs keys and has no source of them, each piece is a whole group, and stays in
// registers while its team finds them. It starts from the end, which a reduction left in cache.
template <typename T, typename AnyPath>
FQ_KERNEL(kMostThreads, (kResidentThreads<T, AnyPath> / kMostThreads))
void RunKernel(Job<float> parameter, Sources<float> sources, Runs runs) {
  const unsigned block = gridDim.x - 1 - blockIdx.x;
  const unsigned copy = block & ((1U << runs.copy_shift) - 1);
  const RunPiece<T> piece(runs, block >> runs.copy_shift);
  VectorPack<T> packs[kFlatDepth<T>];
  piece.Load(parameter.x, piece.member, packs);

  Solved<float> solved = {{}, true};
  if constexpr (AnyPath::kIsScaled) {
    const ScalePlan<float> plan = Pinned<AnyPath>(parameter).scales;
    const int repeat = runs.groups.Quotient(piece.run);
    const int group = piece.run - repeat * runs.groups.value();
    solved = Solve(plan, sources, group, [&] {
      GroupKeys<float> found[1] = {{LargestKey<kFlatDepth<T>, T>(packs, false), 0}};
      piece.FoldLoose(parameter.x, plan.statistic, found);
      int32_t key[1] = {found[0].high};
      LargestInTeam(key, runs.team);
      return GroupKeys<float>{key[0], 0};
    });
    const bool leads = piece.member == 0 && piece.within == 0 && repeat == 0 && copy == 0;
    if (leads) ReportGroup(plan, group, solved.step);
  }

  Stretch<T> stretch = piece.stretch;
  if (solved.tame) {
    const Job<float> job = From<T, true>(Pinned<AnyPath>(parameter), piece.At(piece.member));
    const Step<float> step = Tamed(solved.step, AnyPath::Tame::scaling);
    const int skipped = static_cast<int>(copy) * runs.copy_slots;
    const auto own = static_cast<unsigned>(Clamp(stretch.vectors - skipped, 0, runs.copy_slots));
    FQ_EACH(d, kFlatDepth<T>) {
      if (static_cast<unsigned>(piece.member - skipped + d * runs.team) >= own) continue;
      const SlotAccess<T, kVectorWidth<T>, 1> access = {job.random, {piece.Ahead(d)}, {true}};
      MapTame<AnyPath>(job, packs[d], access, [&](int /*i*/) { return step; });
    }
  } else {
    stretch.vectors = 0;
  }
  FQ_UNROLL_BY(1)
  for (int i = piece.member; copy == 0 && i < stretch.loose(); i += runs.team) {
    const Job<float> job = Pinned<AnyPath>(parameter);
    const SlotAccess<T, 1, 1> access = {job.random, {piece.start + stretch.Loose(i)}, {true}};
    MapOne<AnyPath>(job, access, solved.step);
  }
}

}  // namespace fakequant::FAKEQUANT_BACKEND

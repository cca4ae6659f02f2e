#pragma once

// The step of each group of a panel, a packet of groups at a time.

#include "funcs/cpu/columns.h"
#include "funcs/cpu/packet.h"
#include "funcs/cpu/panel.h"
#include "funcs/cpu/prefetch.h"
#include "funcs/cpu/subnormals.h"
#include "funcs/math/quotient.h"
#include "funcs/math/scales.h"
#include "funcs/math/usual_scales.h"

namespace fakequant::FAKEQUANT_BACKEND {

// Of a panel's steps, lane by lane: the least among groups that hold more than zeros, and the
// largest of all.
template <typename V>
struct StepSizes {
  V least, largest;
};

// `count` groups from entry `i` on.
template <typename W, typename V = Packet<W>>
FQ_INLINE void SolvePacket(const ScalePlan<W>& plan, W tensor_scale, const Panel& panel,
                           const Key<W>* high, const Key<W>* low, int64_t i, int count,
                           Tables<W>& tables, StepSizes<V>& sizes) {
  constexpr int kSize = kLanes<W>;
  const auto real = Iota<Key<W>, kSize>() < count;
  const auto keys = [&](bool present, const Key<W>* table, KeysOf<V> padding) {
    return present ? (real ? LoadVector<KeysOf<V>>(table + i, count) : padding) : padding;
  };
  // A padding lane of zeros would get a subnormal scale, which is slow to invert.
  const auto high_keys = keys(plan.computed, high, BitCast<KeysOf<V>>(Splat<V>(1)));
  const auto low_keys = keys(plan.statistic.two_sided, low, KeysOf<V>{});
  const Step<V> step = SolveStep<V>(plan, high_keys, low_keys, tensor_scale, [&](const W* array) {
    return LoadVector<V>(array + panel.first_group + i, count);
  });
  StoreVector(tables.to_level + i, step.to_level, kSize);
  StoreVector(tables.to_value + i, step.to_value, kSize);
  StoreVector(tables.zero_point + i, step.zero_point, kSize);
  const V size = Abs(step.to_value);
  sizes.largest = Max(sizes.largest, size);
  // A group of zeros has the least step there is, but holds no subnormal.
  const auto widest = plan.statistic.two_sided ? MaxKey(high_keys, low_keys) : high_keys;
  const auto zero_key = static_cast<Key<W>>(KeyOffset<W>(plan.statistic));
  auto counts = (real ? widest : KeysOf<V>{}) > zero_key;
  // So does a range of 0, under which any value gives 0.
  if (plan.method == ScaleMethod::kPaddle) counts &= size > 0;
  sizes.least = Min(sizes.least, BitCast<V>(ToBits(size) | ~BitCast<BitsOf<V>>(counts)));
}

template <Scaled kScaled, typename W, typename V = Packet<W>>
__attribute__((noinline)) StepSizes<V> SolvePackets(const ScalePlan<W>& any_plan,
                                                    const Panel& any_panel, const Key<W>* high,
                                                    const Key<W>* low, const void* upcoming,
                                                    Tables<W>& tables) {
  constexpr int kSize = kLanes<W>;
  // Copies, which the compiler knows that no store changes.
  const Panel panel = any_panel;
  ScalePlan<W> plan = any_plan;
  DescribeScales<kScaled>(plan, Pin{});
  const W tensor_scale = GivenTensorScale(plan);
  StepSizes<V> sizes = {Splat<V>(1), Splat<V>(0)};
  int64_t i = 0;
  for (; i + kSize <= panel.groups; i += kSize) {
    // About what memory delivers in the time that a packet of groups takes.
    constexpr int64_t kFetched = (kScaled == Scaled::kAnyhow ? 8 : 2) * kCacheLine;
    if (upcoming != nullptr) Prefetch<kFetched>(AddressOf(upcoming, i / kSize * kFetched));
    SolvePacket(plan, tensor_scale, panel, high, low, i, kSize, tables, sizes);
  }
  const auto rest = static_cast<int>(panel.groups - i);
  if (rest > 0) SolvePacket(plan, tensor_scale, panel, high, low, i, rest, tables, sizes);
  return sizes;
}

template <typename W>
void SolvePanel(const Job<W>& __restrict job, const Panel& __restrict panel, const Key<W>* high,
                const Key<W>* low, const void* upcoming, Shortcuts shortcuts, Tables<W>& tables) {
  using V = Packet<W>;
  const ScalePlan<W>& plan = job.scales;
  auto* solve = SolvePackets<Scaled::kAnyhow, W>;
  if constexpr (sizeof(W) == 4) {
    if (IsScaled<Scaled::kByRatio>(plan)) {
      solve = SolvePackets<Scaled::kByRatio, W>;
    } else if (IsScaled<Scaled::kByPower>(plan)) {
      solve = SolvePackets<Scaled::kByPower, W>;
    } else if (IsScaled<Scaled::kInTwoLevels>(plan)) {
      solve = SolvePackets<Scaled::kInTwoLevels, W>;
    } else if (IsScaled<Scaled::kAsGiven>(plan)) {
      solve = SolvePackets<Scaled::kAsGiven, W>;
    }
  }
  const auto [least, largest] = solve(plan, panel, high, low, upcoming, tables);
  const auto report = [&](W* used, const W* table) {
    if (!panel.leads || used == nullptr) return;
    __builtin_memcpy(used + panel.first_group, table, panel.groups * sizeof(W));
  };
  report(plan.used_scale, tables.to_value);
  report(plan.used_zero_point, tables.zero_point);

  tables.may_overflow = Lane<V>::AnyAbove(largest, Splat<V>(plan.safe_scale));
  tables.subnormals = shortcuts.avoids_subnormals
                          ? AvoidSubnormals(job.element, least, largest, panel.groups, tables)
                          : Subnormals::kKept;
  tables.tame = kTames && shortcuts.tames && tables.subnormals < Subnormals::kLifted &&
                !Lane<V>::AnyAbove(largest, Splat<V>(plan.most_tame)) &&
                !Lane<V>::AnyAbove(Splat<V>(plan.least_tame), least);
  if (tables.tame && job.element.branches.scaling == Scaling::kDivide) {
    for (int64_t i = 0, groups = panel.groups; i < groups; i += kLanes<W>) {
      const Step<V> step = {LoadPacket(tables.to_level + i, kLanes<W>), {}, {}};
      StoreVector(tables.to_level + i, Tamed(step, Scaling::kDivide).to_level, kLanes<W>);
    }
  }
  if (!panel.by_column) return;
  SpreadOverColumns(panel, tables.runs, tables.to_level, tables.to_value);
  const bool asymmetric = plan.method == ScaleMethod::kCover || plan.method == ScaleMethod::kNudge;
  if (asymmetric) SpreadOverColumns(panel, tables.runs, tables.zero_point);
}

}  // namespace fakequant::FAKEQUANT_BACKEND

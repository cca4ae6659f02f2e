#pragma once

// The step of each group of a panel, a packet of groups at a time.

#include "funcs/cpu/columns.h"
#include "funcs/cpu/packet.h"
#include "funcs/cpu/panel.h"
#include "funcs/cpu/prefetch.h"
#include "funcs/cpu/subnormals.h"
#include "funcs/math/scales.h"

namespace fakequant::FAKEQUANT_BACKEND {

template <typename W>
void SolvePanel(const Job<W>& __restrict job, const Panel& __restrict panel, const Key<W>* high,
                const Key<W>* low, const void* upcoming, bool avoids_subnormals,
                Tables<W>& tables) {
  using V = Packet<W>;
  constexpr int kSize = kLanes<W>;
  const ScalePlan<W>& plan = job.scales;
  // Up to this step, every output is a zero.
  const W void_step =
      job.element.branches.rounder == Rounder::kAwayInteger ? kTinyPaddleRange<W> : 0;
  V least = Splat<V>(1);
  V largest = Splat<V>(0);
  for (int64_t i = 0; i < panel.groups; i += kSize) {
    const int count = panel.groups - i < kSize ? static_cast<int>(panel.groups - i) : kSize;
    const int64_t group = panel.first_group + i;
    // About what memory delivers in the time that a packet of groups takes.
    constexpr int64_t kFetched = 8 * kCacheLine;
    if (upcoming != nullptr) Prefetch<kFetched>(AddressOf(upcoming, i / kSize * kFetched));
    const auto real = Iota<Key<W>, kSize>() < count;
    const auto keys = [&](bool present, const Key<W>* table, KeysOf<V> padding) {
      return present ? (real ? LoadVector<KeysOf<V>>(table + i, count) : padding) : padding;
    };
    const auto load = [&](const auto* array) {
      return LoadVector<Vector<std::decay_t<decltype(*array)>, kSize>>(array + group, count);
    };
    // A padding lane of zeros would get a subnormal scale, which is slow to invert.
    const auto high_keys = keys(plan.computed, high, BitCast<KeysOf<V>>(Splat<V>(1)));
    const auto low_keys = keys(plan.statistic.two_sided, low, KeysOf<V>{});
    const Step<V> step = SolveStep<V>(plan, high_keys, low_keys, load);
    StoreVector(tables.to_level + i, step.to_level, kSize);
    StoreVector(tables.to_value + i, step.to_value, kSize);
    StoreVector(tables.zero_point + i, step.zero_point, kSize);
    const V size = Abs(step.to_value);
    largest = Max(largest, size);
    // A group of zeros has the least step there is, but holds no subnormal.
    const auto widest = plan.statistic.two_sided ? MaxKey(high_keys, low_keys) : high_keys;
    const auto zero_key = static_cast<Key<W>>(KeyOffset<W>(plan.statistic));
    const V counted = (real ? widest : KeysOf<V>{}) > zero_key ? size : Splat<V>(0);
    least = counted > void_step ? Min(least, counted) : least;
    if (!panel.leads) continue;
    if (plan.used_scale != nullptr) StoreVector(plan.used_scale + group, step.to_value, count);
    if (plan.used_zero_point != nullptr) {
      StoreVector(plan.used_zero_point + group, step.zero_point, count);
    }
  }
  tables.may_overflow = Lane<V>::AnyAbove(largest, Splat<V>(plan.safe_scale));
  tables.subnormals = avoids_subnormals
                          ? AvoidSubnormals(job.element, least, largest, panel.groups, tables)
                          : Subnormals::kKept;
  if (!panel.by_column) return;
  SpreadOverColumns(panel, tables.runs, tables.to_level, tables.to_value);
  const bool asymmetric = plan.method == ScaleMethod::kCover || plan.method == ScaleMethod::kNudge;
  if (asymmetric) SpreadOverColumns(panel, tables.runs, tables.zero_point);
}

}  // namespace fakequant::FAKEQUANT_BACKEND

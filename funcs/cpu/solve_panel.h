#pragma once

// The step of each group of a panel, a packet of groups at a time.

#include "funcs/cpu/columns.h"
#include "funcs/cpu/packet.h"
#include "funcs/cpu/panel.h"
#include "funcs/cpu/prefetch.h"
#include "funcs/scales.h"

namespace fakequant::FAKEQUANT_BACKEND {

template <typename W>
void SolvePanel(const ScalePlan<W>& plan, const Panel& panel, const Key<W>* high, const Key<W>* low,
                const void* upcoming, Tables<W>& tables) {
  using V = Packet<W>;
  constexpr int kSize = kLanes<W>;
  V largest = Splat<V>(0);
  for (int64_t i = 0; i < panel.groups; i += kSize) {
    const int count = panel.groups - i < kSize ? static_cast<int>(panel.groups - i) : kSize;
    const int64_t group = panel.first_group + i;
    // About what memory delivers in the time that a packet of groups takes.
    constexpr int64_t kFetched = 8 * kCacheLine;
    if (upcoming != nullptr) Prefetch<kFetched>(AddressOf(upcoming, i / kSize * kFetched));
    const auto keys = [&](bool present, const Key<W>* table) {
      // A padding lane of zeros would get a subnormal scale, which is slow to invert.
      const auto padding = BitCast<KeysOf<V>>(Splat<V>(1));
      if (!present) return padding;
      return Iota<Key<W>, kSize>() < count ? LoadVector<KeysOf<V>>(table + i, count) : padding;
    };
    const auto load = [&](const auto* array) {
      return LoadVector<Vector<std::decay_t<decltype(*array)>, kSize>>(array + group, count);
    };
    const Step<V> step =
        SolveStep<V>(plan, keys(plan.computed, high), keys(plan.statistic.two_sided, low), load);
    StoreVector(tables.forward + i, step.forward, kSize);
    StoreVector(tables.backward + i, step.backward, kSize);
    StoreVector(tables.zero_point + i, step.zero_point, kSize);
    largest = Max(largest, step.backward);
    if (!panel.leads) continue;
    if (plan.used_scale != nullptr) StoreVector(plan.used_scale + group, step.backward, count);
    if (plan.used_zero_point != nullptr) {
      StoreVector(plan.used_zero_point + group, step.zero_point, count);
    }
  }
  tables.may_overflow = Lane<V>::AnyAbove(largest, Splat<V>(plan.safe_scale));
  if (!panel.by_column) return;
  SpreadOverColumns(panel, tables.forward);
  SpreadOverColumns(panel, tables.backward);
  const bool asymmetric = plan.method == ScaleMethod::kCover || plan.method == ScaleMethod::kNudge;
  if (asymmetric) SpreadOverColumns(panel, tables.zero_point);
}

}  // namespace fakequant::FAKEQUANT_BACKEND

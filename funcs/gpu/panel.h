#pragma once

// One thread's view of its block's panel: where its slots lie, and the block's table of groups.

#include "funcs/gpu/pack.h"
#include "funcs/gpu/partition.h"
#include "funcs/math/keys.h"
#include "funcs/math/scales.h"

namespace fakequant::FAKEQUANT_BACKEND {

// One of a panel's groups, in shared memory.
template <typename W>
struct Entry {
  Key<W> high, low;
  Step<W> step;
  // What Tamed makes of its `to_level`, if it is `tame`.
  W tamed;
  bool tame;
  // Where its scale was reported, for MarkNan.
  W* reported;
};

// A gap after every 32 entries spreads the columns of a warp's vectors over the banks.
FQ_INLINE unsigned EntryIndex(unsigned group) { return group + group / 32; }

template <typename W>
size_t TableBytes(const Partition& partition) {
  return (EntryIndex(partition.groups - 1) + size_t{1}) * sizeof(Entry<W>);
}

struct Slot {
  // In the panel, in elements.
  int row, col;
  // In the tensor.
  int64_t at;
  // False beyond the panel's edge.
  bool real;
};

template <typename T, Route kRoute>
class Panel {
 public:
  using W = ScaleType<T>;
  static constexpr int kWidth = kSlotWidth<T, kRoute>;
  static constexpr int kDepth = kSlotDepth<kRoute>;
  // The groups that one slot may touch.
  static constexpr int kSlotGroups = kRoute == Route::kColumns ? kWidth : 1;
  using Packs = Pack<T, kWidth>[kDepth];

  FQ_DEVICE explicit Panel(const Partition& partition) : partition_(partition) {
    const int panel = partition.first_panel + static_cast<int>(blockIdx.x) * partition.direction;
    const int strip = partition.across.pieces.Quotient(panel);
    across_ = PieceOf(partition.across, panel - strip * partition.across.pieces.value());
    origin_ = across_.start;
    first_group_ = across_.first_tile;
    // The first strip is the only one of a flat tensor.
    if (strip == 0) {
      down_ = {0, 0, partition.down.span, partition.down.tiles_per_piece, true};
      return;
    }
    const int batch = partition.down.pieces.Quotient(strip);
    down_ = PieceOf(partition.down, strip - batch * partition.down.pieces.value());
    origin_ += (batch * partition.down.length + down_.start) * partition.across.length;
    first_group_ += (batch * partition.down.tiles + down_.first_tile) * partition.across.tiles;
  }

  // True for the one panel that holds its groups' first elements.
  FQ_DEVICE bool leads() const { return down_.leads && across_.leads; }

  FQ_DEVICE Slot Locate(int round, int depth) const {
    const int slot = (round * kDepth + depth) * partition_.stride + thread();
    const int row = partition_.row_slots.Quotient(slot);
    const int col = (slot - row * partition_.row_slots.value()) * kWidth;
    const uint64_t within = uint64_t{static_cast<unsigned>(row)} * partition_.across.length +
                            static_cast<unsigned>(col);
    return {row, col, origin_ + static_cast<int64_t>(within),
            thread() < partition_.stride && row < down_.length && col < across_.length};
  }

  // That of the slot's element `i` or, if the slot is not real, some entry that exists.
  FQ_DEVICE Entry<W>& EntryOf(const Slot& slot, int i) const {
    const int band = kRoute == Route::kColumns ? 0 : partition_.tile_rows.Quotient(slot.row);
    const int group =
        band * partition_.row_groups.value() + partition_.tile_cols.Quotient(slot.col + i);
    return EntryAt(slot.real ? group : 0);
  }

  // Gives a NaN scale to the group of each NaN in the slot.
  FQ_DEVICE void MarkNan(const Job<W>& job, const Slot& slot) const {
    FQ_UNROLL_BY(1)
    for (int i = 0; slot.real && i < kWidth; ++i) {
      W value;
      Widen(Pack<T, 1>::Load(job.x, slot.at + i), &value);
      if (IsNan(value)) *EntryOf(slot, i).reported = value;
    }
  }

  // Calls visit(entry, its group's number in the tensor) once for each group, across the block.
  template <typename Visit>
  FQ_DEVICE void ForEachGroup(Visit visit) const {
    FQ_UNROLL_BY(1)
    for (int group = thread(); group < partition_.groups; group += partition_.threads) {
      const int band = partition_.row_groups.Quotient(group);
      const int column = group - band * partition_.row_groups.value();
      if (band < down_.tiles && column < across_.tiles) {
        visit(EntryAt(group), first_group_ + band * partition_.across.tiles + column);
      }
    }
  }

  // Every load is issued before any is used.
  FQ_DEVICE void Load(const void* x, int round, Packs& packs) const {
    FQ_EACH(d, kDepth) {
      const Slot slot = Locate(round, d);
      packs[d] = {};
      if (slot.real) packs[d] = Pack<T, kWidth>::Load(x, slot.at);
    }
  }

  // Leaves the panel's keys in the table, and its last round in `packs`. The whole block calls it.
  FQ_DEVICE void FindKeys(const void* x, Statistic statistic, Packs& packs) const {
    FQ_UNROLL_BY(1)
    for (int group = thread(); group < partition_.groups; group += partition_.threads) {
      EntryAt(group).high = EntryAt(group).low = 0;
    }
    __syncthreads();
    if (statistic.two_sided) {
      FoldRounds<true>(x, statistic.sees_non_finite, packs);
    } else {
      FoldRounds<false>(x, statistic.sees_non_finite, packs);
    }
    __syncthreads();
  }

 private:
  struct Extremes {
    Key<W> high, low;
  };

  static FQ_DEVICE int thread() { return static_cast<int>(threadIdx.x); }

  static FQ_DEVICE Entry<W>& EntryAt(int group) {
    return reinterpret_cast<Entry<W>*>(shared_memory)[EntryIndex(group)];
  }

  template <bool kTwoSided>
  FQ_DEVICE void FoldRounds(const void* x, bool sees_non_finite, Packs& packs) const {
    const Statistic statistic = {kTwoSided, sees_non_finite};
    const bool steady = kRoute == Route::kColumns || partition_.steady;
    Extremes found[kSlotGroups] = {};
    int round = 0;
    FQ_UNROLL_BY(1)
    do {
      Load(x, round, packs);
      FQ_EACH(d, kDepth) {
        const Slot slot = Locate(round, d);
        W values[kWidth];
        Widen(packs[d], values);
        if (slot.real) {
          FQ_EACH(i, kWidth) {
            Extremes& into = found[i % kSlotGroups];
            into.high = MaxKey(into.high, HighKey(values[i], statistic));
            if (kTwoSided) into.low = MaxKey(into.low, LowKey(values[i], statistic));
          }
        }
        if (!steady) {
          Publish<kTwoSided>(found[0], EntryOf(slot, 0));
          found[0] = {};
        }
      }
    } while (++round < partition_.rounds);
    if (!steady) return;
    const Slot first = Locate(0, 0);
    FQ_EACH(i, kSlotGroups) Publish<kTwoSided>(found[i], EntryOf(first, i));
  }

  // Shuffles merge a team's keys, so that one lane in each goes to the table.
  template <bool kTwoSided>
  FQ_DEVICE void Publish(Extremes found, Entry<W>& entry) const {
    const int team = kRoute == Route::kColumns ? 1 : partition_.team;
    FQ_UNROLL_BY(1)
    for (int distance = team >> 1; distance > 0; distance >>= 1) {
      found.high = MaxKey(found.high, ShuffleXor(found.high, distance));
      if (kTwoSided) found.low = MaxKey(found.low, ShuffleXor(found.low, distance));
    }
    if ((thread() & (team - 1)) != 0) return;
    AtomicMaxKey(&entry.high, found.high);
    if (kTwoSided) AtomicMaxKey(&entry.low, found.low);
  }

  const Partition& partition_;
  Piece down_, across_;
  // Of the panel's first element.
  int64_t origin_, first_group_;
};

}  // namespace fakequant::FAKEQUANT_BACKEND

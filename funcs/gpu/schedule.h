#pragma once

// Chooses a tiling's route, panels and launches, from its shape and alignment alone.

#include <algorithm>
#include <numeric>

#include "core/checks.h"
#include "funcs/gpu/flat.h"
#include "funcs/gpu/partition.h"
#include "funcs/plan/job.h"

namespace fakequant::FAKEQUANT_BACKEND {

enum class Pass {
  kReduce,
  kMap,
  // Both at once, which needs whole groups.
  kFused,
};

class Schedule {
 public:
  // `aligned` says that every tensor starts at a multiple of kVectorBytes.
  Schedule(const Tiling& tiling, int element_bytes, bool aligned, Pass pass)
      : tiling_(tiling),
        element_bytes_(element_bytes),
        route_(aligned ? ChooseRoute(tiling, kVectorBytes / element_bytes) : Route::kScalars) {
    if (!TakeWholeTiles(pass)) SplitTiles(pass);
  }

  bool holds_whole_groups() const {
    return down_.span >= tiling_.tile_rows && across_.span >= tiling_.tile_cols;
  }

  // Calls launch(partition, blocks) until every panel is covered. `backward` starts at the end,
  // which is what an earlier pass left in cache.
  template <typename Launcher>
  void ForEachLaunch(bool backward, const Launcher& launch,
                     int64_t most_blocks = kMostBlocks) const {
    int64_t panels = tiling_.batches * down_.pieces.value() * across_.pieces.value();
    if (panels > INT32_MAX) Fail("x has too many elements for a GPU: ", tiling_.size);
    // Only a tensor of one row can end inside a vector. Its last panel goes by scalars.
    if (tiling_.cols % Width(route_) != 0) launch(Arrange(Route::kScalars, --panels, 1), 1);
    for (int64_t done = 0; done < panels; done += most_blocks) {
      launch(backward ? Arrange(route_, panels - 1 - done, -1) : Arrange(route_, done, 1),
             std::min(most_blocks, panels - done));
    }
  }

 private:
  static int64_t RoundUp(int64_t count, int64_t unit) { return CeilDivide(count, unit) * unit; }

  static Route ChooseRoute(const Tiling& tiling, int64_t width) {
    const bool aligned_rows = tiling.cols % width == 0;
    const bool aligned_tiles = tiling.tile_cols % width == 0 || tiling.columns == 1;
    // One row's last, short vector takes a launch of its own.
    const bool repays = tiling.size == tiling.cols && tiling.size > kLeastSplit * 2;
    if (aligned_tiles && (aligned_rows || repays)) return Route::kRuns;
    const bool fits_block = std::lcm(tiling.tile_cols, width) <= kMostThreads * width;
    const bool fills_warp = tiling.tile_rows >= kLeastColumnRows &&
                            tiling.tile_rows * tiling.cols >= width * kWarp * kVectorDepth;
    return aligned_rows && fits_block && fills_warp ? Route::kColumns : Route::kScalars;
  }

  static Cut MakeCut(int64_t length, int64_t tile, int64_t span) {
    const int64_t tiles = CeilDivide(length, tile);
    const int64_t per_piece = std::clamp<int64_t>(span / tile, 1, tiles);
    const int64_t per_tile = CeilDivide(tile, span);
    const int64_t last_tile = length - (tiles - 1) * tile;
    const int64_t pieces = per_tile > 1 ? (tiles - 1) * per_tile + CeilDivide(last_tile, span)
                                        : CeilDivide(tiles, per_piece);
    return {length,
            tile,
            tiles,
            static_cast<int>(std::min({span, per_piece * tile, length})),
            static_cast<int>(per_piece),
            Divisor<int>(per_tile),
            Divisor<int>(pieces)};
  }

  static int64_t Depth(Route route) {
    return route == Route::kScalars ? kScalarDepth : kVectorDepth;
  }
  int64_t Width(Route route) const {
    return route == Route::kScalars ? 1 : kVectorBytes / element_bytes_;
  }
  // The elements that one thread takes in one round.
  int64_t Share() const { return Width(route_) * Depth(route_); }
  // What a block takes in one round. It is less in a small tensor, which then has enough blocks.
  int64_t Usual() const {
    const BlockShare share(tiling_.size / Share() * kVectorDepth);
    return Share() / kVectorDepth * share.depth * share.warps * kWarp;
  }
  // The narrowest strip of whole tiles and whole slots.
  int64_t Unit() const {
    return route_ == Route::kColumns ? std::lcm(tiling_.tile_cols, Width(route_))
                                     : tiling_.tile_cols;
  }

  void CutInto(int64_t rows, int64_t cols) {
    down_ = MakeCut(tiling_.rows, tiling_.tile_rows, rows);
    across_ = MakeCut(tiling_.cols, tiling_.tile_cols, cols);
  }

  // As many tiles as fill a block, unless even the fewest are too much for one.
  bool TakeWholeTiles(Pass pass) {
    const int64_t usual = Usual();
    const int64_t fusable = Share() * kMostThreads * kMostFusedRounds;
    // A few large groups would leave most of the device idle.
    const int64_t fair = tiling_.size < kLeastSplit ? fusable : tiling_.size / kMultiprocessors;
    const int64_t most = pass == Pass::kMap ? usual : std::min(fusable, fair);
    const int64_t rows = tiling_.tile_rows;
    const int64_t least = RoundUp(rows == 1 ? 1 : kLineBytes / element_bytes_, Unit());
    if (rows * std::min(least, tiling_.cols) > most) return false;

    const int64_t room = std::min(usual / rows, kMostGroups * tiling_.tile_cols);
    const int64_t cols = std::max(least, room / Unit() * Unit());
    const int64_t tiles = std::min(cols / tiling_.tile_cols, tiling_.columns);
    const int64_t bands =
        route_ == Route::kColumns
            ? 1
            : std::min(usual / (rows * std::min(cols, tiling_.cols)), kMostGroups / tiles);
    CutInto(rows * std::max<int64_t>(bands, 1), cols);
    return true;
  }

  void SplitTiles(Pass pass) {
    const int64_t most_rounds = pass == Pass::kReduce       ? kMostReduceRounds
                                : route_ == Route::kColumns ? kMostColumnRounds
                                                            : 1;
    const int64_t usual = Usual();
    rounds_ = std::clamp<int64_t>(tiling_.size / (usual * kEnoughBlocks), 1, most_rounds);
    const int64_t room = usual * rounds_;
    const int64_t strip = Width(route_) * kWarp;
    if (tiling_.tile_cols > room) {
      // Equal parts, so that no block is left with a sliver.
      const int64_t parts = CeilDivide(tiling_.tile_cols, room);
      return CutInto(1, RoundUp(CeilDivide(tiling_.tile_cols, parts), strip));
    }
    const int64_t cols = RoundUp(strip, Unit());
    CutInto(std::clamp<int64_t>(room / std::min(cols, tiling_.cols), 1, tiling_.tile_rows), cols);
  }

  Partition Arrange(Route route, int64_t first_panel, int direction) const {
    Partition partition{};
    partition.route = route;
    partition.down = down_;
    partition.across = across_;
    partition.whole_groups = holds_whole_groups();
    partition.first_panel = static_cast<int>(first_panel);
    partition.direction = direction;
    const int64_t row_slots = CeilDivide(across_.span, Width(route));
    partition.row_slots = Divisor<int>(row_slots);
    partition.row_groups = Divisor<int>(across_.tiles_per_piece);
    partition.groups = down_.tiles_per_piece * across_.tiles_per_piece;
    partition.tile_rows = Divisor<int>(std::min<int64_t>(tiling_.tile_rows, down_.span));
    partition.tile_cols = Divisor<int>(std::min<int64_t>(tiling_.tile_cols, across_.span));

    const int64_t slots = down_.span * row_slots;
    const int64_t wanted = CeilDivide(slots, Depth(route) * rounds_);
    int64_t stride = std::min<int64_t>(RoundUp(wanted, kWarp), kMostThreads);
    // A stride of whole rows keeps each thread in its columns.
    const bool by_rows = partition.groups > 1 && down_.tiles_per_piece == 1 &&
                         (route == Route::kColumns || (down_.span > 1 && row_slots <= stride));
    if (by_rows) {
      stride = row_slots *
               std::min(CeilDivide(down_.span, Depth(route) * rounds_), kMostThreads / row_slots);
    }
    partition.stride = static_cast<int>(stride);
    partition.threads = static_cast<int>(RoundUp(stride, kWarp));
    partition.rounds = static_cast<int>(CeilDivide(slots, stride * Depth(route)));
    partition.steady = by_rows || partition.groups == 1;
    const int64_t common = std::gcd(row_slots, partition.tile_cols.value() / Width(route));
    partition.team = route == Route::kColumns ? 1
                     : partition.groups == 1  ? kWarp
                                              : static_cast<int>(std::gcd(common, int64_t{kWarp}));
    return partition;
  }

  Tiling tiling_;
  int element_bytes_;
  Route route_;
  Cut down_{}, across_{};
  // What the panels were sized for. Arrange adds more if a block cannot be that large.
  int64_t rounds_ = 1;
};

}  // namespace fakequant::FAKEQUANT_BACKEND

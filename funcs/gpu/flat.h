#pragma once

// How the kernels with flat addressing share a tensor among threads. The host chooses from the
// shape alone, and gives none for a tiling that they do not take.

#include <algorithm>
#include <numeric>
#include <optional>

#include "core/checks.h"
#include "funcs/gpu/divisor.h"
#include "funcs/gpu/tuning.h"
#include "funcs/plan/job.h"

namespace fakequant::FAKEQUANT_BACKEND {

// Up to here, an int counts the slots of a tensor whose rows are padded to whole blocks.
constexpr int64_t kLargestFlat = int64_t{1} << 32;

inline int Log2(int64_t count) { return 63 - __builtin_clzll(count); }
inline int CeilLog2(int64_t count) { return count > 1 ? Log2(count - 1) + 1 : 0; }

// A block's warps, and the slots that each of their threads takes. A small tensor gets smaller
// blocks, and so enough of them.
struct BlockShare {
  explicit BlockShare(int64_t slots, int most_depth = kVectorDepth) {
    constexpr int kWarps = kThreads / kWarp;
    const int64_t each =
        std::clamp<int64_t>(slots / kWarp / kLeastBlocks, 1, int64_t{kWarps} * most_depth);
    warps = std::min(1 << Log2(each), kWarps);
    depth = (1 << Log2(each)) / warps;
  }

  int warps, depth;
};

// A matrix of keys that reductions have left, in which a group has `tile_cols` columns.
struct Partials {
  int64_t rows, cols, tile_cols;
};

// x as runs that follow each other, of which run r belongs to group r % groups. A team of threads
// takes one piece of a run.
struct Runs {
  int64_t length;
  // A piece's elements, and the pieces in all.
  int span, pieces;
  Divisor<int> pieces_per_run, groups;
  // A team is part of a warp, or a whole block. Thread t is in team t >> team_shift.
  int team, team_shift, teams;
  // 2^copy_shift blocks each read the same pieces, and write so many slots of each.
  int copy_shift, copy_slots;

  int threads() const { return team * teams; }
  int64_t blocks() const { return CeilDivide(pieces, teams) << copy_shift; }
  Partials partials() const {
    const int64_t cols = int64_t{groups.value()} * pieces_per_run.value();
    return {pieces / cols, cols, pieces_per_run.value()};
  }
};

// With `whole`, a piece is all of its group. With `rounds`, a team goes round so many times.
inline std::optional<Runs> ChooseRuns(const Tiling& tiling, int width, bool whole, bool rounds) {
  const int64_t length = tiling.tile_cols;
  const bool repeats = tiling.tile_rows > 1;
  const bool are_runs = tiling.cols % length == 0 && (!repeats || tiling.groups == tiling.columns);
  const int64_t vectors = CeilDivide(length, width);
  const int depth = rounds ? kVectorDepth : kFlatShare / width;
  if (!are_runs || vectors < (repeats ? kWarp : kLeastRunSlots) || tiling.size > kLargestFlat ||
      (whole && (repeats || vectors > int64_t{kMostThreads} * depth))) {
    return std::nullopt;
  }
  const int64_t count = tiling.size / length;
  const BlockShare share(count * vectors, depth);
  const int64_t usual = share.warps * kWarp * share.depth;
  const int64_t most = rounds ? std::max<int64_t>(kReducingBlocks / count, 1) : vectors;
  const int64_t wanted = whole ? 1 : std::min(CeilDivide(vectors, usual), most);
  // Whole lines of the cache.
  const int64_t span = std::min(CeilDivide(CeilDivide(vectors, wanted), kWarp) * kWarp, vectors);
  const int64_t per_run = CeilDivide(vectors, span);
  if (span * width > INT32_MAX / 2) return std::nullopt;

  const int64_t least_team = rounds ? 1 : CeilDivide(span, depth);
  const int64_t team =
      std::max(std::min<int64_t>(CeilDivide(span, share.depth), kThreads), least_team);
  Runs runs{};
  runs.length = length;
  runs.span = static_cast<int>(span * width);
  runs.copy_slots = static_cast<int>(span);
  runs.pieces = static_cast<int>(count * per_run);
  runs.pieces_per_run = Divisor<int>(per_run);
  runs.groups = Divisor<int>(tiling.groups);
  runs.team_shift = CeilLog2(team);
  runs.team =
      static_cast<int>(team > kWarp ? CeilDivide(team, kWarp) * kWarp : 1 << CeilLog2(team));
  runs.teams = team > kWarp ? 1 : share.warps * kWarp / runs.team;
  return runs;
}

// For a job that finds its own keys, in one launch. There is none if a few blocks would have to
// do it all, as they do in place.
inline std::optional<Runs> ChooseWholeRuns(const Tiling& tiling, int width, bool in_place) {
  std::optional<Runs> runs = ChooseRuns(tiling, width, /*whole=*/true, /*rounds=*/false);
  if (!runs || runs->blocks() >= kMultiprocessors) return runs;
  if (in_place) return tiling.size < kLeastSplit ? runs : std::nullopt;
  runs->copy_shift = std::min(CeilLog2(CeilDivide(kMultiprocessors, runs->blocks())),
                              CeilLog2(CeilDivide(runs->span, int64_t{width} * kWarp)));
  runs->copy_slots =
      static_cast<int>(CeilDivide(runs->copy_slots, kWarp << runs->copy_shift) * kWarp);
  return runs;
}

// x as rows of `length` elements, which is a multiple both of a vector and of x's own rows, so
// that a thread's columns keep their channels. A block takes a strip as wide as a warp's slots.
struct Columns {
  int64_t size;
  int length, rows, warps, rows_per_block;
  Divisor<int> strips, tile_cols, groups;

  int threads() const { return warps * kWarp; }
  int64_t bands() const { return CeilDivide(rows, rows_per_block); }
  int64_t blocks() const { return bands() * strips.value(); }
  Partials partials() const {
    const int64_t cols = int64_t{groups.value()} * tile_cols.value();
    return {bands() * (length / cols), cols, tile_cols.value()};
  }
};

// For channels whose runs are too short for ChooseRuns.
inline std::optional<Columns> ChooseColumns(const Tiling& tiling, int width, bool rounds) {
  const int strip = kWarp * width;
  int64_t length = std::lcm<int64_t>(tiling.cols, width);
  while (length % strip != 0 && length < 8 * strip) length *= 2;
  if (tiling.tile_rows < kLeastColumnRows || tiling.groups != tiling.columns ||
      tiling.cols % tiling.tile_cols != 0 ||
      length > std::min<int64_t>(tiling.size, INT32_MAX / 2) || tiling.size > kLargestFlat) {
    return std::nullopt;
  }
  const int64_t rows = CeilDivide(tiling.size, length);
  const int64_t strips = CeilDivide(length, strip);
  const BlockShare share(tiling.size / width, rounds ? kVectorDepth : kFlatShare / width);
  const int64_t usual = int64_t{share.warps} * share.depth;
  const int64_t turns = rounds ? CeilDivide(CeilDivide(rows, usual) * strips, kReducingBlocks) : 1;
  return Columns{tiling.size,
                 static_cast<int>(length),
                 static_cast<int>(rows),
                 share.warps,
                 static_cast<int>(usual * turns),
                 Divisor<int>(strips),
                 Divisor<int>(tiling.tile_cols),
                 Divisor<int>(tiling.groups)};
}

// x as rows of groups, each of 2^team_shift slots. A row is padded to whole groups.
struct Blocks {
  int64_t cols;
  // The elements that pad a row, and the slots in all.
  int padding, slots, team_shift, warps, depth;
  Divisor<int> row_slots;

  int threads() const { return warps * kWarp; }
  int64_t blocks() const { return CeilDivide(slots, int64_t{threads()} * depth); }
};

inline std::optional<Blocks> ChooseBlocks(const Tiling& tiling, int width) {
  const int64_t team = tiling.tile_cols / width;
  if (tiling.tile_rows > 1 || team < 1 || team > kWarp || tiling.tile_cols != width << Log2(team) ||
      tiling.groups * team > INT32_MAX - kThreads * kFlatShare) {
    return std::nullopt;
  }
  const BlockShare share(tiling.groups * team, kFlatShare / width);
  return Blocks{tiling.cols,
                static_cast<int>(tiling.columns * tiling.tile_cols - tiling.cols),
                static_cast<int>(tiling.groups * team),
                Log2(team),
                share.warps,
                share.depth,
                Divisor<int>(tiling.columns * team)};
}

}  // namespace fakequant::FAKEQUANT_BACKEND

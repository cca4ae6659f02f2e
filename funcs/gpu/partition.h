#pragma once

// How a tiling is shared among blocks and threads. funcs/gpu/schedule.h chooses it on the host.
//
// Each block takes one panel: a rectangle of x that is either part of one tile or several whole
// tiles, along each axis. Its slots are numbered in row-major order, and neighbouring threads take
// neighbouring slots, so access is coalesced whichever way the groups run.

#include <cstdint>

#include "funcs/gpu/divisor.h"
#include "funcs/gpu/tuning.h"

namespace fakequant::FAKEQUANT_BACKEND {

enum class Route {
  kRuns,     // A slot is a vector within one group.
  kColumns,  // A slot is a vector across groups, and a thread stays in its columns.
  kScalars,  // A slot is one element: for unaligned views and rows.
};

template <typename T, Route kRoute>
inline constexpr int kSlotWidth = kRoute == Route::kScalars ? 1 : kVectorBytes / int{sizeof(T)};

template <Route kRoute>
inline constexpr int kSlotDepth = kRoute == Route::kScalars ? kScalarDepth : kVectorDepth;

// One axis, in pieces of `span` elements.
struct Cut {
  int64_t length, tile, tiles;
  int span;
  // At least one of these two is 1.
  int tiles_per_piece;
  Divisor<int> pieces_per_tile;
  Divisor<int> pieces;
};

struct Piece {
  int64_t start, first_tile;
  int length, tiles;
  // True if it holds its tiles' first elements.
  bool leads;
};

FQ_INLINE Piece PieceOf(const Cut& cut, int index) {
  const int whole = cut.pieces_per_tile.Quotient(index);
  const int64_t within = int64_t{index - whole * cut.pieces_per_tile.value()} * cut.span;
  const int64_t first_tile = int64_t{whole} * cut.tiles_per_piece;
  const int64_t start = first_tile * cut.tile + within;
  const auto least = [](int64_t a, int64_t b) { return a < b ? a : b; };
  const int64_t room = least(cut.tiles_per_piece * cut.tile - within, cut.length - start);
  return {start, first_tile, static_cast<int>(least(cut.span, room)),
          static_cast<int>(least(cut.tiles_per_piece, cut.tiles - first_tile)), within == 0};
}

struct Partition {
  Route route;
  Cut down, across;
  // True if no group is shared between panels.
  bool whole_groups;
  // Block b takes panel first_panel + b * direction.
  int first_panel, direction;

  // Thread t, if below `stride`, takes slots t, t + stride and so on, for `rounds` rounds.
  int threads, stride, rounds;
  // Of a panel that is not at an edge: its slots and groups in a row, and all its groups.
  Divisor<int> row_slots, row_groups;
  int groups;
  // The part of a tile that lies in a panel, in elements.
  Divisor<int> tile_rows, tile_cols;
  // True if all of a thread's slots have the same groups.
  bool steady;
  // This many neighbouring lanes always share a group. A power of two, up to kWarp.
  int team;
};

}  // namespace fakequant::FAKEQUANT_BACKEND

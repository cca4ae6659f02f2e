#pragma once

// Cuts a tiling into panels, and shares them among threads. The cuts depend on the shape alone.

#include <cstdint>
#include <functional>

#include "funcs/cpu/panel.h"

namespace fakequant::internal {

class Schedule {
 public:
  // If `fuse`, panels hold whole groups wherever those fit in cache.
  Schedule(const Tiling& tiling, bool fuse, int64_t element_bytes);
  // Panels hold whole chunks of `order`.
  Schedule(const Tiling& tiling, const SumOrder& order);

  bool holds_whole_groups() const { return !rows_.splits_tiles() && !cols_.splits_tiles(); }

  // Calls visit(panel) for each panel, from several threads. `backward` starts at the end, which
  // is what an earlier pass left in cache. `prepare` is ParallelFor's.
  void ForEachPanel(bool backward, void (*prepare)(),
                    const std::function<void(const Panel&)>& visit) const;

 private:
  // Cuts one axis into pieces of `span`, each either part of one tile or several whole tiles.
  class Cut {
   public:
    struct Piece {
      int64_t start, length, first_tile, tiles;
      bool leads;
    };

    Cut() = default;
    Cut(int64_t length, int64_t tile, int64_t span);

    bool splits_tiles() const { return span_ < tile_; }
    int64_t span() const { return span_; }
    int64_t pieces() const { return pieces_; }
    Piece operator[](int64_t index) const;

   private:
    int64_t length_ = 0, tile_ = 0, span_ = 0, tiles_ = 0, pieces_ = 0;
    // Pieces to a tile, or tiles to a piece.
    int64_t ratio_ = 0;
  };

  // A `fused_row` of 0 fuses nothing. If `joins_rows`, the cuts treat each row of groups as one
  // tile.
  Schedule(const Tiling& groups, int64_t fused_row, bool joins_rows);

  Tiling tiling_;
  int64_t run_, runs_per_tile_;
  bool by_column_;
  Cut rows_, cols_;
};

}  // namespace fakequant::internal

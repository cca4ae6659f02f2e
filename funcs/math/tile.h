#pragma once

// Where a group lies.

#include "fakequant/detail/lane.h"
#include "funcs/plan/job.h"

namespace fakequant::FAKEQUANT_BACKEND {

struct Tile {
  // Its first element, and its own lengths, which are short at an edge.
  int64_t origin, rows, cols;
};

FQ_INLINE Tile TileOf(const Tiling& tiling, int64_t group) {
  const int64_t strip = group / tiling.columns;
  const int64_t top = strip % tiling.bands * tiling.tile_rows;
  const int64_t left = group % tiling.columns * tiling.tile_cols;
  return {(strip / tiling.bands * tiling.rows + top) * tiling.cols + left,
          Min(tiling.tile_rows, tiling.rows - top), Min(tiling.tile_cols, tiling.cols - left)};
}

}  // namespace fakequant::FAKEQUANT_BACKEND

#include "funcs/plan/sum_order.h"

#include "core/checks.h"

namespace fakequant::internal {
namespace {

// The groups of `tiling`, with tiles of another size.
Tiling Retile(Tiling tiling, int64_t rows, int64_t cols, int64_t tile_rows, int64_t tile_cols) {
  tiling.rows = rows;
  tiling.cols = cols;
  tiling.tile_rows = tile_rows;
  tiling.tile_cols = tile_cols;
  tiling.size = tiling.batches * rows * cols;
  return tiling;
}

SumOrder Along(const Tiling& tiling) {
  int64_t width = 1;
  while (width < tiling.tile_cols && width < kSumLanes) width *= 2;
  const int64_t chunks = CeilDivide(tiling.tile_cols, kLinesAlong * width);
  const Tiling partials =
      Retile(tiling, tiling.rows, tiling.columns * chunks, tiling.tile_rows, chunks);
  return {false,  tiling.cols, tiling.columns, tiling.tile_cols,
          chunks, kLinesAlong, width,          partials};
}

SumOrder Down(const Tiling& tiling) {
  const bool joins = tiling.cols <= kNarrowRow && tiling.tile_rows >= 16 * kJoinedRows;
  const int64_t line_rows = joins ? kJoinedRows : 1;
  const int64_t chunks = CeilDivide(tiling.tile_rows, kLinesDown * line_rows);
  const int64_t tile_rows = chunks * line_rows;
  return {true,
          tiling.rows * tiling.cols,
          tiling.bands,
          tiling.tile_rows * tiling.cols,
          chunks,
          kLinesDown,
          line_rows * tiling.cols,
          Retile(tiling, tiling.bands * tile_rows, tiling.cols, tile_rows, tiling.tile_cols)};
}

}  // namespace

SumOrder OrderSums(const Tiling& tiling) {
  // A short run wastes lanes, and a short column leaves too many partial sums.
  const bool narrow = tiling.tile_cols < 2 * kSumLanes && tiling.tile_cols <= 2 * tiling.tile_rows;
  return narrow && tiling.tile_rows > 1 ? Down(tiling) : Along(tiling);
}

}  // namespace fakequant::internal

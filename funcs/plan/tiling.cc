#include "funcs/plan/tiling.h"

#include <algorithm>

#include "core/checks.h"

namespace fakequant::internal {
namespace {

int64_t Product(const Shape& shape, size_t first, size_t last) {
  int64_t product = 1;
  for (size_t i = first; i < last; ++i) product *= shape[i];
  return product;
}

// Merges every pair of axes that can be merged, so that traversals see long rows.
Tiling Tile(int64_t batches, int64_t rows, int64_t cols, int64_t tile_rows, int64_t tile_cols) {
  tile_rows = std::min(tile_rows, rows);
  tile_cols = std::min(tile_cols, cols);
  for (int pass = 0; pass < 2; ++pass) {
    if (rows % tile_rows == 0) rows *= std::exchange(batches, 1);
    if (tile_cols == cols || (tile_rows == 1 && cols % tile_cols == 0)) {
      tile_cols *= std::exchange(tile_rows, 1);
      cols *= std::exchange(rows, 1);
    }
  }
  const int64_t bands = CeilDivide(rows, tile_rows);
  const int64_t columns = CeilDivide(cols, tile_cols);
  return {batches,
          rows,
          cols,
          tile_rows,
          tile_cols,
          bands,
          columns,
          batches * bands * columns,
          batches * rows * cols};
}

// An empty tensor can still have groups. Only `groups` and `size` count.
Tiling Empty(int64_t groups) { return {0, 0, 0, 1, 1, 0, 0, groups, 0}; }

void CheckLengths(const Shape& shape) {
  if (std::any_of(shape.begin(), shape.end(), [](int64_t length) { return length < 0; })) {
    Fail("a shape cannot hold negative lengths, got ", ShapeText(shape));
  }
}

}  // namespace

Tiling TileChannels(const Shape& shape, std::optional<int> axis) {
  CheckLengths(shape);
  const int64_t size = ElementCount(shape);
  if (!axis) return size == 0 ? Empty(1) : Tile(1, 1, size, 1, size);
  const size_t at = ResolveAxis(*axis, shape);
  if (size == 0) return Empty(shape[at]);
  const int64_t outer = Product(shape, 0, at);
  const int64_t inner = Product(shape, at + 1, shape.size());
  return Tile(1, outer, shape[at] * inner, outer, inner);
}

Tiling TileScheme(const Shape& shape, const Scheme& scheme) {
  CheckLengths(shape);
  const int64_t groups = ElementCount(scheme.ScaleShape(shape));
  if (scheme.block.empty()) return TileChannels(shape, scheme.axis);
  if (ElementCount(shape) == 0) return Empty(groups);
  const size_t rank = shape.size();
  if (scheme.block.size() == 2) {
    return Tile(Product(shape, 0, rank - 2), shape[rank - 2], shape[rank - 1], scheme.block[0],
                scheme.block[1]);
  }
  const size_t at = ResolveAxis(scheme.axis.value_or(-1), shape);
  const int64_t block = scheme.block[0] == -1 ? shape[at] : scheme.block[0];
  return Tile(Product(shape, 0, at), shape[at], Product(shape, at + 1, rank), block, 1);
}

}  // namespace fakequant::internal

#include "funcs/cpu/schedule.h"

#include <algorithm>

#include "core/checks.h"
#include "core/thread_pool.h"

namespace fakequant::internal {
namespace {

// A fused panel of one row stays in the first-level cache, beside its output and the next panel.
constexpr int64_t kFusedBytes = 8192;

// The rest are in elements.
// What one thread takes at a time.
constexpr int64_t kTask = 1 << 16;
// A fused row that goes by column leaves room for its tables.
constexpr int64_t kFusedColumns = 1 << 9;
// Any fused panel stays in the second-level cache.
constexpr int64_t kFusedMost = 1 << 17;
// Narrower strips of a wide matrix waste the memory's bandwidth.
constexpr int64_t kLeastStrip = 1 << 10;
// Enough rows to repay a panel's table of steps.
constexpr int64_t kLeastRows = 64;

// Below these lengths, setting up a loop for each run or row costs more than a table of columns.
constexpr int64_t kShortRun = 128;
constexpr int64_t kShortRow = 384;
constexpr int64_t kWidestPacket = 16;

bool GoesByColumn(const Tiling& tiling) {
  const int64_t run = tiling.tile_cols;
  const bool has_tail = run != kWidestPacket && run % (2 * kWidestPacket) != 0;
  // Spreading the steps over columns costs about a row's work, so more rows repay longer runs.
  const int64_t short_run = tiling.tile_rows > 1 ? 2 * kShortRun : kShortRun;
  return run < kShortestRun || (has_tail && run < short_run && tiling.size > run);
}

// Rows that end in a short block, and are so short that a panel should take several.
bool HasRaggedRows(const Tiling& tiling, int64_t element_bytes) {
  const int64_t longest = GoesByColumn(tiling) ? kShortRow : kFusedBytes / element_bytes;
  return tiling.tile_rows == 1 && tiling.size > tiling.cols && tiling.cols < longest;
}

// One row, with a tile for each of `tiling`'s rows.
Tiling JoinRows(const Tiling& tiling) {
  const int64_t rows = tiling.batches * tiling.rows;
  return {1, 1, tiling.size, 1, tiling.cols, 1, rows, rows, tiling.size};
}

}  // namespace

Schedule::Cut::Cut(int64_t length, int64_t tile, int64_t span)
    : length_(length), tile_(tile), span_(span), tiles_(CeilDivide(length, tile)) {
  ratio_ = splits_tiles() ? CeilDivide(tile, span) : span / tile;
  if (!splits_tiles()) span_ = ratio_ * tile;
  const int64_t last_tile = length - (tiles_ - 1) * tile;
  pieces_ = splits_tiles() ? (tiles_ - 1) * ratio_ + CeilDivide(last_tile, span)
                           : CeilDivide(tiles_, ratio_);
}

Schedule::Cut::Piece Schedule::Cut::operator[](int64_t index) const {
  if (!splits_tiles()) {
    const int64_t start = index * span_;
    const int64_t first = index * ratio_;
    return {start, std::min(span_, length_ - start), first, std::min(ratio_, tiles_ - first), true};
  }
  const int64_t tile = index / ratio_;
  const int64_t within = (index - tile * ratio_) * span_;
  const int64_t start = tile * tile_ + within;
  return {start, std::min({span_, tile_ - within, length_ - start}), tile, 1, within == 0};
}

Schedule::Schedule(const Tiling& tiling, bool fuse, int64_t element_bytes)
    : Schedule(tiling, fuse ? kFusedBytes / element_bytes : 0,
               HasRaggedRows(tiling, element_bytes)) {}

Schedule::Schedule(const Tiling& groups, int64_t fused_row, bool joins_rows)
    : tiling_(joins_rows ? JoinRows(groups) : groups),
      run_(groups.tile_cols),
      runs_per_tile_(joins_rows ? groups.columns : 1),
      by_column_((joins_rows && groups.cols < kShortRow) || GoesByColumn(groups)) {
  const Tiling& tiling = tiling_;
  const int64_t run = tiling.tile_cols;
  const int64_t widest =
      by_column_ ? kPanelWidth : std::min(run, kTask) * (kPanelWidth / runs_per_tile_);
  // A multiple of 16 groups fills the packets that solve them.
  const int64_t bunch = run <= (by_column_ ? kShortRun / 2 : kShortRun) ? kWidestPacket : 1;
  const int64_t one_row =
      run * bunch * CeilDivide(by_column_ ? kFusedColumns : fused_row, bunch * run);
  const int64_t strip = tiling.tile_rows == 1 ? one_row : run * CeilDivide(kLeastStrip, run);
  int64_t span_cols = std::min({strip, widest, run * tiling.columns});
  int64_t span_rows = tiling.tile_rows;
  if (fused_row == 0 || span_rows * span_cols > kFusedMost) {
    span_cols = std::min({kTask, widest, run * tiling.columns});
    span_rows = std::min(span_rows, std::max(kTask / span_cols, by_column_ ? kLeastRows : 1));
  }
  rows_ = Cut(tiling.rows, tiling.tile_rows, span_rows);
  cols_ = Cut(tiling.cols, run, span_cols);
}

Schedule::Schedule(const Tiling& tiling, const SumOrder& order)
    : Schedule(tiling, /*fused_row=*/0, /*joins_rows=*/false) {
  // A run is cut only every kTask elements, and the lanes of that many fit their tables.
  static_assert(kTask % (kLinesAlong * kSumLanes) == 0 && kTask / kLinesAlong <= kPanelWidth);
  if (!order.down) return;
  by_column_ = true;
  const int64_t chunk_rows = order.lines * order.width / tiling.cols;
  rows_ = Cut(tiling.rows, tiling.tile_rows, std::min(chunk_rows, tiling.tile_rows));
  cols_ =
      Cut(tiling.cols, tiling.tile_cols, std::min(kLeastStrip, tiling.tile_cols * tiling.columns));
}

void Schedule::ForEachPanel(bool backward, void (*prepare)(),
                            const std::function<void(const Panel&)>& visit) const {
  const int64_t panels = tiling_.batches * rows_.pieces() * cols_.pieces();
  const int64_t per_task = CeilDivide(kTask, rows_.span() * cols_.span());
  const int64_t tasks = CeilDivide(panels, per_task);
  const auto run = [&](int64_t task) {
    const int64_t first = (backward ? tasks - 1 - task : task) * per_task;
    int64_t col = first % cols_.pieces();
    int64_t row = first / cols_.pieces() % rows_.pieces();
    int64_t batch = first / cols_.pieces() / rows_.pieces();
    for (int64_t left = std::min(per_task, panels - first); left > 0; --left) {
      const Cut::Piece down = rows_[row];
      const Cut::Piece across = cols_[col];
      const int64_t band = batch * tiling_.bands + down.first_tile;
      visit({(batch * tiling_.rows + down.start) * tiling_.cols + across.start, tiling_.cols,
             down.length, across.length, std::min(run_, across.length), tiling_.tile_cols,
             (band * tiling_.columns + across.first_tile) * runs_per_tile_,
             across.tiles * runs_per_tile_, down.leads && across.leads, by_column_});
      if (++col < cols_.pieces()) continue;
      col = 0;
      if (++row < rows_.pieces()) continue;
      row = 0;
      ++batch;
    }
  };
  ParallelFor(tasks, tiling_.size / kLeastElementsPerThread, run, prepare);
}

}  // namespace fakequant::internal

#include "funcs/cpu/count.h"

#include <algorithm>
#include <vector>

#include "core/checks.h"
#include "core/thread_pool.h"

namespace fakequant::host {
namespace {

// With fewer channels, threads share them, and each counts into its own copy of the histograms.
constexpr int64_t kLeastChannelsPerThread = 8;
constexpr int64_t kLeastRun = 32;

template <typename T>
auto CountSlabFor([[maybe_unused]] const CPUContext& context) {
#ifdef __x86_64__
  if (context.isa_level() == 2) return avx512::CountSlab<T>;
  if (context.isa_level() == 1) return avx2::CountSlab<T>;
#endif
  return baseline::CountSlab<T>;
}

// The widest packet holds 32 cells.
int64_t WholePackets(int64_t count) { return CeilDivide(count, 32) * 32; }

// Narrows `length` to one of its parts, and returns where that starts.
int64_t TakePart(int64_t& length, int64_t part, int64_t parts) {
  const int64_t start = length * part / parts;
  length = length * (part + 1) / parts - start;
  return start;
}

}  // namespace

template <typename T>
void Count(const CPUContext& context, const CountJob<ScaleType<T>>& job) {
  using W = ScaleType<T>;
  const Tiling& tiling = job.tiling;
  const int64_t width = job.binning.width;
  const int64_t parts =
      std::clamp<int64_t>(tiling.size / kLeastElementsPerThread, 1, GetNumThreads());
  const bool shares_channels = tiling.groups < kLeastChannelsPerThread * parts;
  const bool by_columns = tiling.tile_cols < std::min(kLeastRun, tiling.rows);

  // Memory comes first, so that a lack of it changes nothing.
  const int64_t pitch = WholePackets(std::min(tiling.cols, kStripColumns)) + 1;
  const int64_t strip_size = pitch * WholePackets(std::min(tiling.rows, kStripRows));
  const Scratch strips =
      by_columns ? context.Allocate(parts * strip_size * sizeof(uint16_t)) : nullptr;
  const int64_t cells = tiling.groups * width;
  std::vector<int64_t> copies(shares_channels ? (parts - 1) * cells : 0);

  for (int64_t i = 0; i < tiling.groups; ++i) WidenChannel<W>{job}(i);
  for (size_t at = 0; at < copies.size(); at += width) {
    std::copy_n(job.cells + at % cells, kZeroCell, &copies[at]);
  }
  ParallelFor(parts, parts, [&](int64_t part) {
    Slab slab = {0,           tiling.rows,      tiling.groups, tiling.tile_cols,
                 tiling.cols, tiling.tile_cols, job.cells};
    if (!shares_channels) {
      const int64_t first = TakePart(slab.channels, part, parts);
      slab.offset = first * slab.channel_stride;
      slab.cells += first * width;
    } else {
      slab.offset = slab.rows > slab.run ? TakePart(slab.rows, part, parts) * slab.row_stride
                                         : TakePart(slab.run, part, parts);
      if (part > 0) slab.cells = &copies[(part - 1) * cells];
    }
    Strip strip = {static_cast<uint16_t*>(strips.get()), pitch};
    if (by_columns) strip.cells += part * strip_size;
    CountSlabFor<T>(context)(static_cast<const T*>(job.x), slab, job.binning, strip);
  });
  for (size_t at = 0; at < copies.size(); at += width) {
    int64_t* const row = job.cells + at % cells;
    for (int64_t cell = kZeroCell; cell < width; ++cell) row[cell] += copies[at + cell];
  }
}

template void Count<float16>(const CPUContext&, const CountJob<float>&);
template void Count<bfloat16>(const CPUContext&, const CountJob<float>&);
template void Count<float>(const CPUContext&, const CountJob<float>&);
template void Count<double>(const CPUContext&, const CountJob<double>&);

}  // namespace fakequant::host

// Compiled once for each instruction set, under the same rules as isa.cc.

#include "funcs/cpu/count.h"
#include "funcs/cpu/packet.h"
#include "funcs/cpu/prefetch.h"

namespace fakequant::FAKEQUANT_BACKEND {
namespace {

// Cells are found a packet at a time, and then counted one by one.
constexpr int kBatch = 256;
constexpr int64_t kRowsAhead = 16;

FQ_INLINE int64_t Fewer(int64_t a, int64_t b) { return a < b ? a : b; }

template <typename T>
void CountRun(const T* x, int64_t length, const Binning binning, int64_t* row) {
  using W = ScaleType<T>;
  constexpr int kSize = kLanes<W>;
  const int rung_offset = RungOffset(row, binning);
  alignas(kCacheLine) Key<W> cells[kBatch];
  for (int64_t start = 0; start < length; start += kBatch) {
    const auto count = static_cast<int>(Fewer(kBatch, length - start));
    const auto find = [&](int at, int lanes) {
      Prefetch<1>(AddressOf(x + start + at, kStreamAheadBytes));
      const Packet<W> values = LoadPacket(x + start + at, lanes);
      StoreVector(cells + at, CellOfValue(values, binning, rung_offset), kSize);
    };
    int at = 0;
    for (; at + kSize <= count; at += kSize) find(at, kSize);
    if (at < count) find(at, count - at);
    FQ_UNROLL
    for (int i = 0; i < count; ++i) ++row[cells[i]];
  }
}

// Zipping the first half of the packets with the second, log2(size) times, transposes them.
template <typename V, size_t... kIndex>
FQ_INLINE void Transpose(V (&packets)[sizeof...(kIndex)],
                         std::index_sequence<kIndex...> /*lanes*/) {
  constexpr int kSize = sizeof...(kIndex);
  FQ_EACH(round, __builtin_ctz(kSize)) {
    V zipped[kSize];
    FQ_EACH(i, kSize / 2) {
      const auto a = ToBits(packets[i]);
      const auto b = ToBits(packets[i + kSize / 2]);
      zipped[2 * i] = BitCast<V>(Shuffle<kIndex % 2 * kSize + kIndex / 2 ...>(a, b));
      zipped[2 * i + 1] = BitCast<V>(Shuffle<kIndex % 2 * kSize + (kSize + kIndex) / 2 ...>(a, b));
    }
    FQ_EACH(i, kSize) packets[i] = zipped[i];
  }
}

template <typename T, typename W>
void FillStrip(const T* x, int64_t stride, int64_t rows, int64_t cols, W* strip) {
  constexpr int kSize = kLanes<W>;
  for (int64_t row = 0; row < rows; row += kSize) {
    for (int64_t col = 0; col < cols; col += kSize) {
      Packet<W> packets[kSize];
      const auto lanes = static_cast<int>(Fewer(kSize, cols - col));
      FQ_EACH(i, kSize) {
        // Past the end, the last row repeats into the strip's padding.
        const T* const from = x + Fewer(row + i, rows - 1) * stride + col;
        Prefetch<1>(AddressOf(from + lanes - 1, kRowsAhead * stride * int64_t{sizeof(T)}));
        packets[i] = LoadPacket(from, lanes);
      }
      Transpose(packets, std::make_index_sequence<kSize>());
      FQ_EACH(i, kSize) StoreVector(strip + (col + i) * kStripPitch + row, packets[i], kSize);
    }
  }
}

}  // namespace

template <typename T>
void CountSlab(const T* x, const Slab& slab, const Binning& binning, ScaleType<T>* strip) {
  x += slab.offset;
  if (strip == nullptr) {
    for (int64_t channel = 0; channel < slab.channels; ++channel) {
      for (int64_t row = 0; row < slab.rows; ++row) {
        CountRun(x + row * slab.row_stride + channel * slab.channel_stride, slab.run, binning,
                 slab.cells + channel * binning.width);
      }
    }
    return;
  }
  const int64_t columns = slab.channels * slab.run;
  for (int64_t first = 0; first < columns; first += kStripColumns) {
    const int64_t cols = Fewer(kStripColumns, columns - first);
    for (int64_t row = 0; row < slab.rows; row += kStripRows) {
      const int64_t rows = Fewer(kStripRows, slab.rows - row);
      FillStrip(x + row * slab.row_stride + first, slab.row_stride, rows, cols, strip);
      for (int64_t col = 0; col < cols; ++col) {
        CountRun(strip + col * kStripPitch, rows, binning,
                 slab.cells + (first + col) / slab.run * binning.width);
      }
    }
  }
}

template void CountSlab(const float16*, const Slab&, const Binning&, float*);
template void CountSlab(const bfloat16*, const Slab&, const Binning&, float*);
template void CountSlab(const float*, const Slab&, const Binning&, float*);
template void CountSlab(const double*, const Slab&, const Binning&, double*);

}  // namespace fakequant::FAKEQUANT_BACKEND

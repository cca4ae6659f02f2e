// Compiled once for each instruction set, under the same rules as isa.cc.

#include "funcs/cpu/count.h"
#include "funcs/cpu/packet.h"
#include "funcs/cpu/prefetch.h"

namespace fakequant::FAKEQUANT_BACKEND {
namespace {

// Cells are found a packet at a time, and then counted one by one.
constexpr int kBatch = 256;
constexpr int64_t kRowsAhead = 2;
// A whole strip fetches 2048 cells of each histogram.
constexpr int64_t kHistogramBytesPerRow = 4;

FQ_INLINE int64_t Fewer(int64_t a, int64_t b) { return a < b ? a : b; }

template <typename Index>
FQ_INLINE void Tally(const Index* cells, int64_t count, int64_t* row) {
  FQ_UNROLL
  for (int64_t i = 0; i < count; ++i) ++row[cells[i]];
}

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
    Tally(cells, count, row);
  }
}

// Zipping the first half of the packets with the second, log2(size) times, transposes them.
template <typename Bits, size_t... kIndex>
FQ_INLINE void Transpose(Bits (&packets)[sizeof...(kIndex)],
                         std::index_sequence<kIndex...> /*lanes*/) {
  constexpr int kSize = sizeof...(kIndex);
  FQ_EACH(round, __builtin_ctz(kSize)) {
    Bits zipped[kSize];
    FQ_EACH(i, kSize / 2) {
      const Bits a = packets[i];
      const Bits b = packets[i + kSize / 2];
      zipped[2 * i] = Shuffle<kIndex % 2 * kSize + kIndex / 2 ...>(a, b);
      zipped[2 * i + 1] = Shuffle<kIndex % 2 * kSize + (kSize + kIndex) / 2 ...>(a, b);
    }
    FQ_EACH(i, kSize) packets[i] = zipped[i];
  }
}

// A band is the rows whose cells, of 16 bits, fill one packet for each column.
template <typename W>
constexpr int kBandRows = sizeof(Packet<W>) / sizeof(uint16_t);

// Writes each column's cells together. A lane takes those of a few rows, and then each square of
// lanes is turned.
template <typename T, typename W = ScaleType<T>>
void FillBand(const T* x, int64_t stride, int rows, int64_t cols, const Binning binning,
              const Key<W>* rung_offsets, uint16_t* band) {
  using Bits = BitsOf<Packet<W>>;
  constexpr int kSize = kLanes<W>;
  constexpr int kPerLane = kBandRows<W> / kSize;
  for (int row = 0; row < rows; ++row, x += stride) {
    const int shift = row % kPerLane * 16;
    const auto find = [&](int64_t col, int lanes) {
      uint16_t* const to = band + (col + row / kPerLane) * kBandRows<W>;
      Prefetch<1>(AddressOf(x + col, kRowsAhead * stride * sizeof(T)));
      const auto offsets = LoadVector<KeysOf<Packet<W>>>(rung_offsets + col, kSize);
      const auto cells = BitCast<Bits>(CellOfValue(LoadPacket(x + col, lanes), binning, offsets));
      StoreVector(to, shift == 0 ? cells : LoadVector<Bits>(to, kBandRows<W>) | cells << shift,
                  kBandRows<W>);
    };
    int64_t col = 0;
    for (; col + kSize <= cols; col += kSize) find(col, kSize);
    if (col < cols) find(col, static_cast<int>(cols - col));
  }
  for (int64_t col = 0; col < cols; col += kSize) {
    uint16_t* const at = band + col * kBandRows<W>;
    Bits square[kSize];
    FQ_EACH(i, kSize) square[i] = LoadVector<Bits>(at + i * kBandRows<W>, kBandRows<W>);
    Transpose(square, std::make_index_sequence<kSize>());
    FQ_EACH(i, kSize) StoreVector(at + i * kBandRows<W>, square[i], kBandRows<W>);
  }
}

// Meanwhile it fetches the next column's cells, and the start of the next histogram.
template <typename W>
void TallyColumn(const uint16_t* cells, int64_t pitch, int64_t rows, int64_t* histogram,
                 int width) {
  constexpr int kRows = kBandRows<W>;
  int64_t row = 0;
  for (; row + kRows <= rows; row += kRows, cells += pitch * kRows) {
    Prefetch<1>(AddressOf(cells, kCacheLine));
    Prefetch<kRows * kHistogramBytesPerRow>(
        AddressOf(histogram + width, row * kHistogramBytesPerRow));
    Tally(cells, kRows, histogram);
  }
  Tally(cells, rows - row, histogram);
}

template <typename T, typename W = ScaleType<T>>
void CountColumns(const T* x, const Slab& slab, const Binning& binning, const Strip& strip) {
  const int64_t columns = slab.channels * slab.run;
  for (int64_t first = 0; first < columns; first += kStripColumns) {
    const int64_t cols = Fewer(kStripColumns, columns - first);
    const auto histogram = [&](int64_t col) {
      return slab.cells + (first + col) / slab.run * binning.width;
    };
    Key<W> rung_offsets[kStripColumns] = {};
    for (int64_t col = 0; col < cols; ++col)
      rung_offsets[col] = RungOffset(histogram(col), binning);
    for (int64_t top = 0; top < slab.rows; top += kStripRows) {
      const int64_t rows = Fewer(kStripRows, slab.rows - top);
      for (int64_t row = 0; row < rows; row += kBandRows<W>) {
        FillBand(x + (top + row) * slab.row_stride + first, slab.row_stride,
                 static_cast<int>(Fewer(kBandRows<W>, rows - row)), cols, binning, rung_offsets,
                 strip.cells + row * strip.pitch);
      }
      for (int64_t col = 0; col < cols; ++col) {
        TallyColumn<W>(strip.cells + col * kBandRows<W>, strip.pitch, rows, histogram(col),
                       binning.width);
      }
    }
  }
}

}  // namespace

template <typename T>
void CountSlab(const T* x, const Slab& slab, const Binning& binning, const Strip& strip) {
  x += slab.offset;
  if (strip.cells != nullptr) return CountColumns(x, slab, binning, strip);
  for (int64_t channel = 0; channel < slab.channels; ++channel) {
    for (int64_t row = 0; row < slab.rows; ++row) {
      CountRun(x + row * slab.row_stride + channel * slab.channel_stride, slab.run, binning,
               slab.cells + channel * binning.width);
    }
  }
}

template void CountSlab(const float16*, const Slab&, const Binning&, const Strip&);
template void CountSlab(const bfloat16*, const Slab&, const Binning&, const Strip&);
template void CountSlab(const float*, const Slab&, const Binning&, const Strip&);
template void CountSlab(const double*, const Slab&, const Binning&, const Strip&);

}  // namespace fakequant::FAKEQUANT_BACKEND

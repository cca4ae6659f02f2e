#include "kernels/measure.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "core/checks.h"
#include "core/float_environment.h"
#include "core/thread_pool.h"
#include "fakequant/detail/lane.h"
#include "funcs/plan/tiling.h"

namespace fakequant::kernels {
namespace {

using host::BitCast;
using host::ToBits;
using internal::Word;

// Sums go by lane within a run, by run within a chunk, and then by chunk, whoever computes them.
constexpr int kLanes = 8;
constexpr int kRun = 1024;
constexpr int64_t kChunk = 256 * kRun;

float Widen(float value) { return value; }
double Widen(double value) { return value; }
float Widen(bfloat16 value) { return host::FromBfloat16<float>(value.bits); }

// In a float's fields the value is 2^112 too small. The top exponent must stay the top one.
float Widen(float16 value) {
  const uint32_t bits = value.bits;
  const uint32_t top = (bits & 0x7c00) == 0x7c00 ? 0x7f800000 : 0;
  return BitCast<float>((bits & 0x8000) << 16 | (bits & 0x7fff) << 13 | top) * 0x1p112F;
}

// All ones for a finite value, and 0 for any other.
template <typename W>
Word<W> FiniteMask(W value) {
  constexpr Word<W> kExponent = host::Ieee<W>::kExponent;
  return -Word<W>{(ToBits(value) & kExponent) != kExponent};
}

struct Partial {
  long double signal = 0, noise = 0;
  int64_t finite = 0, zeroed = 0;

  Partial operator+(const Partial& other) const {
    return {signal + other.signal, noise + other.noise, finite + other.finite,
            zeroed + other.zeroed};
  }
};

// Up to kRun values. The compiler makes vectors of tests on bits, but not of tests on floats.
template <bool kWithSums, typename T>
Partial CompareRun(const T* x, const T* y, int count) {
  using W = ScaleType<T>;
  W before[kRun], after[kRun];
  int finite = 0, zeroed = 0;
  for (int i = 0; i < count; ++i) {
    const W from = Widen(x[i]), to = Widen(y[i]);
    const Word<W> from_bits = ToBits(from) & FiniteMask(from);
    const Word<W> to_bits = ToBits(to) & FiniteMask(from) & FiniteMask(to);
    before[i] = BitCast<W>(from_bits);
    after[i] = BitCast<W>(to_bits);
    finite += FiniteMask(from) & 1;
    // The shifts drop the signs.
    zeroed += (from_bits << 1 != 0) & (to_bits << 1 == 0);
  }
  Partial partial = {0, 0, finite, zeroed};
  if (!kWithSums) return partial;

  for (; count % kLanes != 0; ++count) before[count] = after[count] = 0;
  // Its exponent has room for any square.
  using Sum = std::conditional_t<std::is_same_v<W, float>, double, long double>;
  Sum signal[kLanes] = {}, noise[kLanes] = {};
  for (int i = 0; i < count; i += kLanes) {
    // Unrolled, it would no longer become vectors.
#pragma GCC unroll 1
    for (int lane = 0; lane < kLanes; ++lane) {
      const Sum value = before[i + lane], error = value - after[i + lane];
      signal[lane] += value * value;
      noise[lane] += error * error;
    }
  }
  partial.signal = std::accumulate(signal, signal + kLanes, Sum{0});
  partial.noise = std::accumulate(noise, noise + kLanes, Sum{0});
  return partial;
}

template <bool kWithSums>
Partial Compare(const Buffer& x, const Buffer& y) {
  const int64_t size = ElementCount(x.shape);
  std::vector<Partial> chunks(internal::CeilDivide(size, kChunk));
  Dispatch(CPUContext(), "x", x.dtype, [&](const auto& /*context*/, auto type) {
    using T = const decltype(type);
    T* const from = View<T>("x", x).data;
    T* const to = View<T>("scratch", y).data;
    internal::ParallelFor(chunks.size(), GetNumThreads(), [&](int64_t chunk) {
      const internal::DefaultFloatEnvironment environment;
      const int64_t end = std::min(size, (chunk + 1) * kChunk);
      for (int64_t at = chunk * kChunk; at < end; at += kRun) {
        const int count = std::min<int64_t>(kRun, end - at);
        chunks[chunk] = chunks[chunk] + CompareRun<kWithSums>(from + at, to + at, count);
      }
    });
  });
  return std::accumulate(chunks.begin(), chunks.end(), Partial{});
}

// Calls body(first, last, group) for each stretch of elements that lie in one group.
template <typename Body>
void ForEachStretch(const internal::Tiling& tiling, const Body& body) {
  for (int64_t row = 0; row < tiling.batches * tiling.rows; ++row) {
    const int64_t band = row / tiling.rows * tiling.bands + row % tiling.rows / tiling.tile_rows;
    const int64_t end = (row + 1) * tiling.cols;
    int64_t group = band * tiling.columns;
    for (int64_t first = row * tiling.cols; first < end; first += tiling.tile_cols) {
      body(first, std::min(end, first + tiling.tile_cols), group++);
    }
  }
}

}  // namespace

ErrorSums MeasureError(const Buffer& x, const Scheme& scheme, const Buffer& scratch) {
  FakeQuantize(CPUContext(), x, scheme, {}, {}, false, scratch, std::nullopt);
  const Partial rounded = Compare<true>(x, scratch);
  // With x as its own gradient, the clipped estimator zeroes the values that were clamped.
  ClippedGradient(CPUContext(), x, x, scheme, {}, {}, scratch);
  return {static_cast<double>(std::log(rounded.signal)),
          static_cast<double>(std::log(rounded.noise)), rounded.finite,
          Compare<false>(x, scratch).zeroed, rounded.zeroed};
}

std::vector<int64_t> CountOnGrid(const Buffer& x, const Scheme& scheme, const ScaleBuffers& scales,
                                 const Bins& bins) {
  const internal::DefaultFloatEnvironment environment;
  const internal::Tiling tiling = internal::TileScheme(x.shape, scheme);
  const double density = bins.count / (bins.high - bins.low), last_bin = bins.count - 1;
  // Under Paddle's arithmetic a group has a range, which is this many steps.
  const double steps = scales.range ? scheme.format.max() : 1;
  std::vector<int64_t> counts(bins.count);
  Dispatch(CPUContext(), "x", x.dtype, [&](const auto& /*context*/, auto type) {
    using T = const decltype(type);
    using W = const ScaleType<decltype(type)>;
    T* const values = View<T>("x", x).data;
    W* const scale = View<W>("scale", scales.range ? scales.range : scales.scale).value().data;
    const auto zero_point = View<W>("zero_point", scales.zero_point);
    ForEachStretch(tiling, [&](int64_t first, int64_t last, int64_t group) {
      const double shift = zero_point ? zero_point->data[group] : 0;
      for (int64_t i = first; i < last; ++i) {
        const double value = Widen(values[i]);
        const double level = value / scale[group] * steps + shift;
        if (value == 0 || std::isnan(level)) continue;
        const double place = bins.logarithmic ? std::log2(std::abs(level)) : level;
        ++counts[static_cast<int>(std::clamp((place - bins.low) * density, 0.0, last_bin))];
      }
    });
  });
  return counts;
}

}  // namespace fakequant::kernels

// AbsPercentileFunctor on the CPU. Magnitudes have the order of their bits, so it selects on those.

#include <algorithm>
#include <cmath>
#include <vector>

#include "core/checks.h"
#include "core/thread_pool.h"
#include "funcs/calibration/rank.h"
#include "funcs/plan/grid.h"

namespace fakequant::host {
namespace {

// Channels are gathered together until they fill a cache line.
constexpr int64_t kLineBytes = 64;

template <typename T>
using BitsFor = std::conditional_t<sizeof(T) == 2, uint16_t, Word<T>>;

template <typename T, typename Bits>
double SelectAmong(Bits* first, Bits* last, double percentile) {
  constexpr int kMantissaBits = kPrecision<T>.mantissa_bits;
  constexpr Bits kUnit = Bits{1} << kMantissaBits;
  constexpr Bits kInfinity = (Bits{1} << (8 * sizeof(Bits) - 1)) - kUnit;
  const int64_t finite = std::count_if(first, last, [](Bits bits) { return bits < kInfinity; });
  if (finite == 0) return 0;
  Bits* const chosen = first + RankOf(percentile, finite);
  std::nth_element(first, chosen, last);
  const Bits above_least = std::max<Bits>(*chosen / kUnit, 1) - 1;
  return std::ldexp(
      static_cast<double>(*chosen - above_least * kUnit),
      static_cast<int>(above_least) + kPrecision<T>.least_normal_exponent - kMantissaBits);
}

}  // namespace

template <typename T>
void Select(const CPUContext& /*context*/, const T* x, const Tiling& tiling, double percentile,
            ScaleType<T>* out) {
  using Bits = BitsFor<T>;
  const int64_t run = tiling.tile_cols;
  const int64_t length = tiling.size / tiling.groups;
  const int64_t together = CeilDivide(kLineBytes, run * int64_t{sizeof(T)});
  const int64_t threads = tiling.size / kLeastElementsPerThread;
  ParallelFor(CeilDivide(tiling.groups, together), threads, [&](int64_t task) {
    const int64_t first = task * together;
    const int64_t channels = std::min(together, tiling.groups - first);
    std::vector<Bits> magnitudes(channels * length);
    for (int64_t row = 0; row < tiling.rows; ++row) {
      for (int64_t i = 0; i < channels; ++i) {
        const T* const from = x + row * tiling.cols + (first + i) * run;
        std::transform(from, from + run, &magnitudes[i * length + row * run], [](T value) {
          return BitCast<Bits>(value) & (std::numeric_limits<Bits>::max() >> 1);
        });
      }
    }
    for (int64_t i = 0; i < channels; ++i) {
      Bits* const start = magnitudes.data() + i * length;
      out[first + i] = static_cast<ScaleType<T>>(SelectAmong<T>(start, start + length, percentile));
    }
  });
}

}  // namespace fakequant::host

#include "funcs/calibration/percentile_body.h"

namespace fakequant {

FAKEQUANT_INSTANTIATE_PERCENTILE(CPUContext);

}  // namespace fakequant

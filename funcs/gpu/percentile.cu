// AbsPercentileFunctor on a GPU. The sorting libraries are slow to compile, so no other file has
// them. Two stable sorts, by magnitude and then by channel, leave each channel's values in order.

#if defined(__HIPCC__)
#include <rocprim/device/device_radix_sort.hpp>
#else
#include <thrust/execution_policy.h>
#include <thrust/sort.h>
#include <thrust/system_error.h>
#endif

#include "funcs/gpu/platform.h"

#include <limits>
#include <list>

#include "funcs/calibration/rank.h"
#include "funcs/gpu/divisor.h"
#include "funcs/gpu/for_each.h"
#include "funcs/gpu/pack.h"
#include "funcs/plan/job.h"

namespace fakequant::FAKEQUANT_BACKEND {

#if defined(__HIPCC__)

template <typename Bits>
void SortPairs(const Context& context, Bits* keys, Bits* values, int64_t count) {
  auto* const stream = static_cast<hipStream_t>(context.stream());
  const size_t bytes = count * sizeof(Bits);
  const Scratch sorted = context.Allocate(2 * bytes);
  Bits* const sorted_keys = static_cast<Bits*>(sorted.get());
  Bits* const sorted_values = sorted_keys + count;
  const auto check = [&](hipError_t error) { Check(error, "sort on", context.device()); };
  size_t needed = 0;
  // With no storage, it only says how much it needs.
  const auto sort = [&](void* storage) {
    check(rocprim::radix_sort_pairs(storage, needed, keys, sorted_keys, values, sorted_values,
                                    static_cast<size_t>(count), 0, 8 * sizeof(Bits), stream));
  };
  sort(nullptr);
  sort(context.Allocate(needed).get());
  check(hipMemcpyAsync(keys, sorted_keys, bytes, hipMemcpyDeviceToDevice, stream));
  check(hipMemcpyAsync(values, sorted_values, bytes, hipMemcpyDeviceToDevice, stream));
}

#else

// Gives Thrust the context's memory, in place of cudaMalloc's.
class ThrustAllocator {
 public:
  using value_type = char;

  explicit ThrustAllocator(const Context& context) : context_(context) {}

  char* allocate(std::ptrdiff_t bytes) {
    return static_cast<char*>(lent_.emplace_back(context_.Allocate(bytes)).get());
  }
  void deallocate(const char* memory, size_t /*bytes*/) {
    lent_.remove_if([memory](const Scratch& each) { return each.get() == memory; });
  }

 private:
  const Context& context_;
  std::list<Scratch> lent_;
};

template <typename Bits>
void SortPairs(const Context& context, Bits* keys, Bits* values, int64_t count) {
  ThrustAllocator allocator(context);
#if defined(__CUDACC__)
  auto policy = thrust::cuda::par_nosync(allocator).on(static_cast<cudaStream_t>(context.stream()));
#else
  auto policy = thrust::device(allocator);  // The tests make that Thrust's host backend.
#endif
  try {
    thrust::stable_sort_by_key(policy, keys, keys + count, values);
  } catch (const thrust::system_error& error) {
    Fail<DeviceError>("could not sort on GPU ", context.device(), ": ", error.what());
  }
}

#endif

template <typename T>
struct LabelMagnitude {
  using W = ScaleType<T>;

  const T* x;
  Divisor<int64_t> cols, run;
  Word<W>*magnitudes, *channels;

  FQ_DEVICE void operator()(int64_t i) const {
    W value;
    Widen(Pack<T, 1>::Load(x, i), &value);
    magnitudes[i] = ToBits(Abs(value));
    channels[i] = run.Quotient(i - cols.Quotient(i) * cols.value());
  }
};

template <typename W>
struct PickRank {
  const Word<W>* magnitudes;
  int64_t length;
  double percentile;
  W* out;

  FQ_DEVICE void operator()(int64_t channel) const {
    const Word<W>* const sorted = magnitudes + channel * length;
    // Inf and NaN come last.
    int64_t finite = 0;
    for (int64_t end = length; finite < end;) {
      const int64_t middle = (finite + end) / 2;
      if (sorted[middle] < Ieee<W>::kExponent) {
        finite = middle + 1;
      } else {
        end = middle;
      }
    }
    out[channel] = finite == 0 ? 0 : BitCast<W>(sorted[RankOf(percentile, finite)]);
  }
};

template <typename T>
void Select(const Context& context, const T* x, const Tiling& tiling, double percentile,
            ScaleType<T>* out) {
  using W = ScaleType<T>;
  constexpr uint32_t kMostChannels = std::numeric_limits<uint32_t>::max();
  if (tiling.groups > kMostChannels) {
    Fail("on a GPU x may have ", kMostChannels, " channels, got ", tiling.groups);
  }
  const int64_t size = tiling.size;
  const Scratch scratch = size > 0 ? context.Allocate(2 * size * sizeof(W)) : nullptr;
  auto* const magnitudes = static_cast<Word<W>*>(scratch.get());
  if (size > 0) {
    Word<W>* const channels = magnitudes + size;
    using By = Divisor<int64_t>;
    ForEach(context, size,
            LabelMagnitude<T>{x, By(tiling.cols), By(tiling.tile_cols), magnitudes, channels});
    const DeviceGuard guard(context.device());
    SortPairs(context, magnitudes, channels, size);
    if (tiling.groups > 1) SortPairs(context, channels, magnitudes, size);
  }
  ForEach(context, tiling.groups, PickRank<W>{magnitudes, size / tiling.groups, percentile, out});
}

}  // namespace fakequant::FAKEQUANT_BACKEND

#include "funcs/calibration/percentile_body.h"

namespace fakequant {

FAKEQUANT_INSTANTIATE_PERCENTILE(GPUContext<FAKEQUANT_PLATFORM>);

}  // namespace fakequant

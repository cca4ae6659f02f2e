#pragma once

// The kernels for channels that lie side by side: see Columns in funcs/gpu/flat.h.

#include "funcs/gpu/flat.h"
#include "funcs/gpu/paths.h"
#include "funcs/gpu/team.h"

namespace fakequant::FAKEQUANT_BACKEND {

// One thread's view of its block's strip. Its slots lie under each other, a block's warps apart.
template <typename T>
struct Strip {
  static constexpr int kWidth = kVectorWidth<T>;
  static constexpr int kColumns = kWarp * kWidth;

  FQ_DEVICE Strip(const Columns& columns, int block)
      : band(columns.strips.Quotient(block)),
        left((block - band * columns.strips.value()) * kColumns),
        own(static_cast<int>(threadIdx.x % kWarp) * kWidth),
        stride(int64_t{columns.warps} * columns.length) {
    const int64_t top = int64_t{band} * columns.rows_per_block * columns.length;
    first = top + int64_t{static_cast<int>(threadIdx.x / kWarp)} * columns.length + left + own;
    end = Min(top + int64_t{columns.rows_per_block} * columns.length, columns.size);
    if (left + own >= columns.length) end = 0;
  }

  // Only the tensor's last slot can be cut short.
  FQ_DEVICE bool IsWhole(int64_t at) const { return at <= end - kWidth; }

  template <int kDepth>
  FQ_DEVICE void Load(const void* x, int64_t at, VectorPack<T> (&packs)[kDepth]) const {
    FQ_EACH(d, kDepth) {
      packs[d] = {};
      if (IsWhole(at + d * stride)) packs[d] = VectorPack<T>::Load(x, at + d * stride);
    }
  }

  // The strip's first column, and this thread's first in the strip.
  int band, left, own;
  int64_t stride, first, end;
};

// Two words for each column of a strip.
template <typename T>
constexpr size_t kColumnKeysBytes = 2 * Strip<T>::kColumns * sizeof(int32_t);

// Writes the keys of each column of each band.
template <typename T, bool kTwoSided>
FQ_KERNEL(kThreads, kLeanThreads / kThreads)
void ColumnKeysKernel(const T* x, bool sees_non_finite, KeyArrays<float> partials,
                      Columns columns) {
  constexpr int kWidth = kVectorWidth<T>;
  constexpr int kColumns = Strip<T>::kColumns;
  const Statistic statistic = {kTwoSided, sees_non_finite};
  const Strip<T> strip(columns, static_cast<int>(blockIdx.x));
  const auto thread = static_cast<int>(threadIdx.x);
  const auto threads = static_cast<int>(blockDim.x);
  auto* const table = reinterpret_cast<GroupKeys<float>*>(shared_memory);
  // Neighbouring lanes get neighbouring entries, and so other banks.
  const auto entry = [table](unsigned col) { return table + col % kWidth * kWarp + col / kWidth; };
  const auto publish = [&](int i, const GroupKeys<float>& keys) {
    AtomicMaxKey(&entry(strip.own + i)->high, keys.high);
    if (kTwoSided) AtomicMaxKey(&entry(strip.own + i)->low, keys.low);
  };
  FQ_UNROLL_BY(1)
  for (int col = thread; col < kColumns; col += threads) table[col] = {};
  __syncthreads();

  GroupKeys<float> found[kWidth] = {};
  int64_t at = strip.first;
  while (strip.IsWhole(at)) {
    VectorPack<T> packs[kVectorDepth];
    strip.Load(x, at, packs);
    FQ_EACH(d, kVectorDepth) {
      if (!strip.IsWhole(at)) continue;
      FoldPack(packs[d], statistic, found);
      at += strip.stride;
    }
  }
  FQ_EACH(i, kWidth) publish(i, found[i]);
  FQ_UNROLL_BY(1)
  for (int i = 0; at + i < strip.end; ++i) {
    GroupKeys<float> last[1] = {};
    FoldPack(Pack<T, 1>::Load(x, at + i), statistic, last);
    publish(i, last[0]);
  }
  __syncthreads();
  FQ_UNROLL_BY(1)
  for (int col = thread; col < kColumns && strip.left + col < columns.length; col += threads) {
    const int64_t index = int64_t{strip.band} * columns.length + strip.left + col;
    partials.high[index] = entry(col)->high;
    if (kTwoSided) partials.low[index] = entry(col)->low;
  }
}

// The steps of a strip's columns, in shared memory.
template <typename T>
struct ColumnSteps {
  using Row = float[Strip<T>::kColumns];
  // `tamed` is what Tamed makes of `to_level`, or NaN if the step is not tame.
  Row to_level, tamed, to_value, zero_point;
};

// Its steps take more registers than a lean kernel has. It never reduces x. It starts from the end,
// which a reduction left in cache.
template <typename T, typename AnyPath>
FQ_KERNEL(kThreads, 3)
void ColumnKernel(Job<float> parameter, Sources<float> sources, Columns columns) {
  constexpr int kWidth = kVectorWidth<T>;
  const Strip<T> strip(columns, static_cast<int>(gridDim.x - 1 - blockIdx.x));
  VectorPack<T> packs[kFlatDepth<T>];
  strip.Load(parameter.x, strip.first, packs);

  auto& table = *reinterpret_cast<ColumnSteps<T>*>(shared_memory);
  FQ_UNROLL_BY(1)
  for (unsigned own = threadIdx.x; own < Strip<T>::kColumns; own += blockDim.x) {
    const ScalePlan<float> plan = Pinned<AnyPath>(parameter).scales;
    const int col = strip.left + static_cast<int>(own);
    const int tile = columns.tile_cols.Quotient(col);
    const int group = tile - columns.groups.Quotient(tile) * columns.groups.value();
    const auto [step, tame] = Solve(plan, sources, group, [] { return GroupKeys<float>{}; });
    table.to_level[own] = step.to_level;
    table.tamed[own] = NanUnless(tame, Tamed(step, AnyPath::Tame::scaling).to_level);
    table.to_value[own] = step.to_value;
    table.zero_point[own] = step.zero_point;
    if (strip.band == 0 && col == group * columns.tile_cols.value()) ReportGroup(plan, group, step);
  }
  __syncthreads();

  const auto own = [&](const float* row) {
    return Pack<float, kWidth>::Load(row, strip.own).elements();
  };
  const auto tamed = own(table.tamed);
  const auto to_value = own(table.to_value);
  const auto zero_point = own(table.zero_point);
  bool tame = true;
  FQ_EACH(i, kWidth) tame &= !IsNan(tamed.at[i]);
  int64_t at = strip.first;
  FQ_EACH(d, kFlatDepth<T>) {
    if (!tame || !strip.IsWhole(at)) continue;
    const Job<float> job = Pinned<AnyPath>(parameter);
    MapTame<AnyPath>(job, packs[d], SlotAccess<T, kWidth, 1>{job.random, {at}, {true}}, [&](int i) {
      return Step<float>{tamed.at[i], to_value.at[i], zero_point.at[i]};
    });
    at += strip.stride;
  }
  FQ_UNROLL_BY(1)
  for (int i = 0; at + i < strip.end;) {
    const Job<float> job = Pinned<AnyPath>(parameter);
    const int col = strip.own + i;
    MapOne<AnyPath>(job, SlotAccess<T, 1, 1>{job.random, {at + i}, {true}},
                    {table.to_level[col], table.to_value[col], table.zero_point[col]});
    i = (i + 1) % kWidth;
    if (i == 0) at += strip.stride;
  }
}

}  // namespace fakequant::FAKEQUANT_BACKEND

#pragma once

// The kernel for short blocks along the last axis: see Blocks in funcs/gpu/flat.h. Neighbouring
// lanes share a group, and each solves it.

#include "funcs/gpu/flat.h"
#include "funcs/gpu/paths.h"
#include "funcs/gpu/team.h"

namespace fakequant::FAKEQUANT_BACKEND {

// The first `count` elements of a slot that may start anywhere. Its results go to shared memory.
template <typename T, int kWidth>
struct StagedAccess : SlotAccess<T, kWidth, 1> {
  int count;
  T* stage;

  FQ_DEVICE Pack<T, kWidth> Gather(const void* tensor) const {
    typename Pack<T, kWidth>::Elements elements = {};
    const T* const first = static_cast<const T*>(tensor) + this->at[0];
    FQ_EACH(i, kWidth) {
      if (i < count) elements.at[i] = first[i];
    }
    return Pack<T, kWidth>::Of(elements);
  }

  FQ_DEVICE void Load(const void* tensor, float (&values)[kWidth]) const {
    Widen(Gather(tensor), values);
  }

  FQ_DEVICE void Store(void* /*tensor*/, const float (&values)[kWidth]) const {
    const auto elements = Narrow<T, kWidth>(values).elements();
    const int real = Afresh(count);
    FQ_EACH(i, kWidth) {
      if (i < real) stage[i] = elements.at[i];
    }
  }
};

struct BlockSlot {
  // From its block's first element.
  unsigned at;
  // Its real elements. It is 0 or less for a slot of padding.
  int count;
};

template <typename T>
size_t StageBytes(const Blocks& blocks) {
  return (size_t{1} + blocks.threads() * blocks.depth) * kVectorBytes;
}

// It reports no scales, and takes only a tensor's scale from `tracker`.
//
// With kStaged, neither rows nor tensors need be aligned. A block's slots fill one stretch of the
// output, which it puts together in shared memory and then writes as vectors.
template <typename T, typename AnyPath, bool kStaged>
FQ_KERNEL(kThreads,
          (sizeof(T) > 2 && AnyPath::kDraws ? 1 : kResidentThreads<T, AnyPath> / kThreads))
void BlockKernel(Job<float> parameter, Tracker tracker, Blocks blocks) {
  constexpr int kWidth = kVectorWidth<T>;
  constexpr int kDepth = kFlatDepth<T>;
  const auto thread = static_cast<int>(threadIdx.x);
  const auto threads = static_cast<int>(blockDim.x);
  // It starts from the end, which a reduction left in cache.
  const int first = static_cast<int>(gridDim.x - 1 - blockIdx.x) * threads * blocks.depth;
  const int end = Min(first + threads * blocks.depth, blocks.slots);
  const int first_row = blocks.row_slots.Quotient(first);
  const int skipped = first - first_row * blocks.row_slots.value();
  const int64_t start = first_row * blocks.cols + int64_t{skipped} * kWidth;
  const auto slot_at = [&](int index) {
    const int rows = blocks.row_slots.Quotient(skipped + index);
    const int left = (rows + 1) * blocks.row_slots.value() - (skipped + index);
    const int room = Min(left, kWarp + 1) * kWidth - blocks.padding;
    return BlockSlot{static_cast<unsigned>(index * kWidth - rows * blocks.padding),
                     Min(room, kWidth)};
  };
  const auto locate = [&](int d) {
    const BlockSlot slot = slot_at(d * threads + thread);
    return BlockSlot{slot.at, d * threads + thread < end - first ? slot.count : 0};
  };
  const T* const x = static_cast<const T*>(parameter.x) + start;
  T* const out = static_cast<T*>(parameter.out) + start;
  const auto skew =
      static_cast<unsigned>(reinterpret_cast<uintptr_t>(out) % kVectorBytes / sizeof(T));
  T* const stage = reinterpret_cast<T*>(shared_memory) + skew;
  const auto access = [&](const Job<float>& job, const BlockSlot& slot, auto width) {
    constexpr int kCount = decltype(width)::value;
    const unsigned at = kStaged ? slot.at : slot.at / kCount * kCount;
    const SlotAccess<T, kCount, 1> direct = {job.random, {at}, {true}};
    if constexpr (kStaged) {
      return StagedAccess<T, kCount>{direct, slot.count, stage + at};
    } else {
      return direct;
    }
  };
  using Whole = std::integral_constant<int, kWidth>;

  BlockSlot slots[kDepth];
  VectorPack<T> packs[kDepth] = {};
  FQ_EACH(d, kDepth) {
    slots[d] = locate(d);
    if constexpr (kStaged) {
      packs[d] = access(parameter, slots[d], Whole{}).Gather(x);
    } else if (slots[d].count > 0) {
      packs[d] = VectorPack<T>::Load(x, slots[d].at);
    }
  }

  const ScalePlan<float> plan = Pinned<AnyPath>(parameter).scales;
  int32_t keys[kDepth] = {};
  if (plan.computed) {
    FQ_EACH(d, kDepth) keys[d] = LargestKey<1, T>(&packs[d], plan.statistic.sees_non_finite);
    LargestInWarp(keys, 1 << blocks.team_shift);
  }
  const float tensor_scale = TensorScaleOf(plan, tracker);
  Step<float> steps[kDepth];
  bool tame = true;
  FQ_EACH(d, kDepth) {
    const int group = Min(first + d * threads + thread, end - 1) >> blocks.team_shift;
    const Solved<float> solved = SolveWith(plan, group, {keys[d], 0}, tensor_scale);
    steps[d] = solved.step;
    tame &= solved.tame;
  }

  Job<float> job = From<T, !kStaged>(Pinned<AnyPath>(parameter), start);
  if (kStaged) job.mask = nullptr;
  if (tame) {
    FQ_EACH(d, kDepth) {
      if (Afresh(slots[d].count) <= 0) continue;
      const Step<float> step = Tamed(steps[d], AnyPath::Tame::scaling);
      MapTame<AnyPath>(job, packs[d], access(job, slots[d], Whole{}),
                       [&](int /*i*/) { return step; });
    }
  } else {
    FQ_UNROLL_BY(1)
    for (int d = 0; d < kDepth; ++d) {
      FQ_UNROLL_BY(1)
      for (BlockSlot slot = locate(d); slot.count > 0; ++slot.at, --slot.count) {
        MapOne<AnyPath>(job, access(job, slot, std::integral_constant<int, 1>{}), steps[0]);
      }
      // Registers cannot be indexed, so the next steps move to the front.
      FQ_EACH(i, kDepth - 1) steps[i] = steps[i + 1];
    }
  }

  if constexpr (kStaged) {
    __syncthreads();
    const Stretch<T> stretch(static_cast<int>(slot_at(end - first).at), skew);
    FQ_EACH(d, kDepth) {
      const int at = stretch.head + (d * threads + thread) * kWidth;
      if (d * threads + thread < stretch.vectors) VectorPack<T>::Load(stage, at).Store(out, at);
    }
    if (thread < stretch.loose()) out[stretch.Loose(thread)] = stage[stretch.Loose(thread)];
  }
}

}  // namespace fakequant::FAKEQUANT_BACKEND

#pragma once

// What the functors' bodies share. A backend includes this after it has declared, in its own
// namespace and for its own Context:
//
//   Reduce<T>(context, x, tiling, statistic, high_keys, low_keys)
//       Writes every group's keys. `low_keys` counts only if the statistic is two-sided.
//   Map<T>(context, job)
//       Reduces x if the plan asks for it, solves each group, reports it and transforms x.
//   Learn<T>(context, learned)
//       Writes the gradient of x and every partial sum: see funcs/plan/sum_order.h.
//   Count<T>(context, job)
//       Calls WidenChannel for each channel, then counts x: see funcs/calibration/histogram.h.
//   ForEach(context, count, op)
//       Calls op(i) on the device for each i below `count`.
//
// A GPU also declares:
//
//   MapRecalled<T>(context, job, tracker)
//       Map, with an observer's ranges in place of the keys or, in two levels, the tensor's scale.
//
// It may declare a ForEachPiece and a ReduceThen of its own, in place of those below.
//
// None of them is given an empty tensor or a count of 0.

#include <algorithm>
#include <type_traits>
#include <utility>

#include "core/checks.h"
#include "core/float_environment.h"
#include "funcs/functors/group_ops.h"
#include "funcs/math/mean.h"
#include "funcs/plan/plan.h"
#include "funcs/plan/tiling.h"

namespace fakequant::FAKEQUANT_BACKEND {

// Only there can values be checked without waiting for a device.
template <typename Context>
inline constexpr bool kOnHost = std::is_same_v<Context, CPUContext>;

template <typename Element>
class ScratchArray {
 public:
  ScratchArray() = default;
  template <typename Context>
  ScratchArray(const Context& context, int64_t count)
      : memory_(count > 0 ? context.Allocate(count * sizeof(Element)) : nullptr) {}

  Element* data() const { return static_cast<Element*>(memory_.get()); }

 private:
  Scratch memory_;
};

template <typename Context, typename Op>
void ForEachIfAny(const Context& context, int64_t count, const Op& op) {
  if (count > 0) ForEach(context, count, op);
}

// ForEach, for calls that between them work on so many elements, which may repay threads.
template <typename Context, typename Op>
void ForEachPiece(const Context& context, int64_t count, int64_t /*elements*/, const Op& op) {
  ForEach(context, count, op);
}

// Reduce, and then op(group) for each group. A GPU saves a launch by it.
template <typename T, typename Context, typename Op>
void ReduceThen(const Context& context, const T* x, const Tiling& tiling, Statistic statistic,
                Key<ScaleType<T>>* high, Key<ScaleType<T>>* low, const Op& op) {
  Reduce<T>(context, x, tiling, statistic, high, low);
  ForEach(context, tiling.groups, op);
}

template <typename W>
struct ClearKey {
  Key<W>* keys;

  FQ_INLINE void operator()(int64_t i) const { keys[i] = 0; }
};

// Each group's key of the largest magnitude.
template <typename T, typename Context>
ScratchArray<Key<ScaleType<T>>> FindKeys(const Context& context, const T* x, const Tiling& tiling,
                                         bool sees_non_finite = false) {
  ScratchArray<Key<ScaleType<T>>> keys(context, tiling.groups);
  if (tiling.size == 0) {
    ForEachIfAny(context, tiling.groups, ClearKey<ScaleType<T>>{keys.data()});
  } else {
    Reduce<T>(context, x, tiling, Statistic{false, sees_non_finite}, keys.data(), nullptr);
  }
  return keys;
}

// Turns each group's key of the largest magnitude into that of the mean one. x is not empty.
template <typename T, typename Context, typename W = ScaleType<T>>
void AverageKeys(const Context& context, const T* x, const Tiling& tiling,
                 Key<ScaleType<T>>* keys) {
  const int64_t groups = tiling.groups;
  const int64_t cols = std::min(tiling.tile_cols, kLongestMeanPiece);
  const int64_t rows = std::min({tiling.tile_rows, kMostMeanRows, kLongestMeanPiece / cols});
  const int64_t across = CeilDivide(tiling.tile_cols, cols);
  int64_t pieces = CeilDivide(tiling.tile_rows, rows) * across;
  ScratchArray<MagnitudeSum> sums(context, pieces * groups);
  ForEachPiece(context, pieces * groups, tiling.size,
               SumMagnitudes<T>{x, tiling, rows, cols, across, keys, sums.data()});
  for (bool last = false; !last;) {
    last = pieces <= kMeanFanIn;
    const int64_t fewer = CeilDivide(pieces, kMeanFanIn);
    ScratchArray<MagnitudeSum> next(context, last ? 0 : fewer * groups);
    ForEach(context, fewer * groups,
            AddMagnitudeSums<W>{sums.data(), pieces, groups, next.data(), keys});
    sums = std::move(next);
    pieces = fewer;
  }
}

inline bool Overlap(const void* a, int64_t a_bytes, const void* b, int64_t b_bytes) {
  const auto first = reinterpret_cast<uintptr_t>(a);
  const auto second = reinterpret_cast<uintptr_t>(b);
  return first < second + b_bytes && second < first + a_bytes;
}

// Elements are read and written in no fixed order, so an output is its input or apart from it.
inline void CheckApart(const char* name, const void* input, int64_t input_bytes, const void* output,
                       int64_t output_bytes) {
  const bool same = input == output && input_bytes == output_bytes;
  if (!same && Overlap(input, input_bytes, output, output_bytes)) {
    Fail("out partly overlaps ", name, "; it must be the same memory or apart from it");
  }
}

// Gives the job its tensors, after checking what only they can show.
template <typename T, typename Context, typename In, typename Out>
void Attach(const Context& /*context*/, Job<ScaleType<T>>& job, const TensorView<In>& x,
            const TensorView<Out>& out, bool allow_nan_scale = false) {
  if (out.shape != x.shape) {
    Fail("out must have shape ", ShapeText(x.shape), ", got shape ", ShapeText(out.shape));
  }
  CheckData(std::is_void_v<In> ? "codes" : "x", x);
  CheckData(std::is_void_v<Out> ? "codes" : "out", out);
  const auto bytes = [&](bool codes) {
    return job.tiling.size * (codes ? job.element.coding.bytes : int64_t{sizeof(T)});
  };
  CheckApart("x", x.data, bytes(std::is_void_v<In>), out.data, bytes(std::is_void_v<Out>));
  const auto refuse_overlap = [&](const char* name, const auto& given, int64_t count) {
    const int64_t size = given.data != nullptr ? count * int64_t{sizeof(*given.data)} : 0;
    if (Overlap(given.data, size, out.data, bytes(std::is_void_v<Out>))) {
      Fail("out overlaps ", name, ", which would change while it is in use");
    }
  };
  refuse_overlap("scale", job.scales.scale, job.tiling.groups);
  refuse_overlap("range", job.scales.range, job.tiling.groups);
  refuse_overlap("zero_point", job.scales.zero_point, job.tiling.groups);
  refuse_overlap("tensor_scale", job.scales.tensor_scale, 1);
  if (kOnHost<Context>) Planner<ScaleType<T>>::CheckValues(job, allow_nan_scale);
  job.x = x.data;
  job.out = out.data;
}

template <typename T, typename Context>
void Run(const Context& context, const Job<ScaleType<T>>& job) {
  if (job.tiling.size > 0) {
    Map<T>(context, job);
  } else if (job.scales.used_scale != nullptr) {
    ForEachIfAny(context, job.tiling.groups, ReportEmptyGroup<ScaleType<T>>{job.scales});
  }
}

}  // namespace fakequant::FAKEQUANT_BACKEND

#pragma once

// A job's work on N lanes of elements. Its branches depend on the job alone, and each is taken
// once for all N. They are read from a `path`: the job's own, or a type with the same members as
// constants, with which the compiler keeps only one side of each.
//
// A backend says where the elements are with an `Access` object:
//   Load(const void* tensor, V (&values)[N])     Store(void* tensor, const V (&values)[N])
//   LoadCodes(const void* tensor, int bytes, BitsOf<V> (&codes)[N])
//   StoreCodes(void* tensor, int bytes, const BitsOf<V> (&codes)[N])
//   Draw(BitsOf<V> (&draws)[N])
// and gives lane i's Step<V> with step(i). Unless kFull, the job uses neither codes nor draws.

#include "fakequant/detail/lane.h"
#include "fakequant/detail/round.h"
#include "funcs/math/codes.h"
#include "funcs/math/scales.h"
#include "funcs/plan/job.h"

namespace fakequant::FAKEQUANT_BACKEND {

template <typename W>
FQ_INLINE bool IsStochastic(const Job<W>& job) {
  return job.recipe.path.rounder == Rounder::kStochastic;
}

template <typename W>
FQ_INLINE bool NeedsFull(const Job<W>& job) {
  return job.reads_codes || job.recipe.path.output == Output::kCode || IsStochastic(job);
}

template <typename V, int N, typename AnyPath, typename StepOf>
FQ_INLINE void ScaleEach(V (&values)[N], const AnyPath& path, StepOf step) {
  if (path.rounder == Rounder::kAwayInteger) {
    FQ_EACH(i, N) values[i] = Clamp(values[i], -step(i).backward, step(i).backward);
  }
  if (path.scaling == Scaling::kMultiply) {
    FQ_EACH(i, N) values[i] = values[i] * step(i).forward;
  } else if (path.scaling == Scaling::kDivide) {
    FQ_EACH(i, N) values[i] = values[i] / step(i).forward;
  }
}

template <bool kFull, typename V, int N, typename AnyPath, typename Access>
FQ_INLINE void RoundEach(V (&values)[N], const AnyPath& path, const Grid<ScalarOf<V>>& grid,
                         const Access& access) {
  if (path.rounder == Rounder::kEvenInteger) {
    FQ_EACH(i, N) values[i] = RoundEvenInteger(values[i], grid);
  } else if (path.rounder == Rounder::kEvenNarrowFloat) {
    FQ_EACH(i, N) values[i] = RoundEvenNarrowFloat(values[i], grid);
  } else if (path.rounder == Rounder::kEvenFloat) {
    FQ_EACH(i, N) values[i] = RoundEvenFloat(values[i], grid);
  } else if (path.rounder == Rounder::kAwayInteger) {
    FQ_EACH(i, N) values[i] = RoundAwayInteger(values[i], grid);
  } else if (path.rounder == Rounder::kThreshold) {
    FQ_EACH(i, N) values[i] = RoundByThreshold(values[i], grid);
  } else if (kFull && path.rounder == Rounder::kStochastic) {
    BitsOf<V> draws[N];
    access.Draw(draws);
    FQ_EACH(i, N) values[i] = RoundStochastically(values[i], draws[i], grid);
  }
}

template <typename V>
FQ_INLINE V Overflow(V value, const Recipe<ScalarOf<V>>& recipe) {
  const V above = value > recipe.grid.high ? Splat<V>(recipe.above) : value;
  const V bounded = value < recipe.grid.low ? Splat<V>(recipe.below) : above;
  return Abs(value) > IeeeOf<V>::kMax ? value * recipe.infinite : bounded;
}

// Brings rounded values within the format, as levels: the zero point moves the bounds instead.
template <typename V, int N, typename AnyPath, typename StepOf>
FQ_INLINE void BoundEach(V (&values)[N], const AnyPath& path, const Recipe<ScalarOf<V>>& recipe,
                         StepOf step) {
  const Grid<ScalarOf<V>>& grid = recipe.grid;
  if (path.rounder == Rounder::kNone) {
    if (path.bounds == Bounds::kShifted) FQ_EACH(i, N) values[i] = values[i] - step(i).zero_point;
  } else if (path.bounds == Bounds::kSaturate) {
    FQ_EACH(i, N) values[i] = ClampTo(values[i], grid.low, grid.high);
  } else if (path.bounds == Bounds::kShifted) {
    FQ_EACH(i, N) {
      values[i] = Clamp(values[i], grid.low - step(i).zero_point, grid.high - step(i).zero_point);
    }
  } else {
    FQ_EACH(i, N) values[i] = Overflow(values[i], recipe);
  }
}

template <typename V, typename AnyPath>
FQ_INLINE V PaddleValue(V level, V range, const AnyPath& path, const Recipe<ScalarOf<V>>& recipe) {
  const V product = level * range;
  const V value = product / recipe.max_level;
  const bool overflows = path.may_overflow && Lane<V>::AnyAbove(Abs(value), Splat<V>(recipe.limit));
  if (__builtin_expect(!overflows, 1)) return value;
  const V finite = Abs(product) > IeeeOf<V>::kMax ? level * (range / recipe.max_level) : value;
  return ClampTo(finite, -recipe.limit, recipe.limit);
}

// Whether a rounded value lies outside the format. NaN does not.
template <typename V, typename AnyPath>
FQ_INLINE auto IsOutside(V rounded, const AnyPath& path, const Step<V>& step,
                         const Grid<ScalarOf<V>>& grid) {
  const V zero_point = path.bounds == Bounds::kShifted ? step.zero_point : Splat<V>(0);
  return Max(grid.low - zero_point - rounded, rounded - (grid.high - zero_point)) > 0;
}

template <bool kFull, typename V, int N, typename Access>
FQ_INLINE void Read(const Job<ScalarOf<V>>& job, const Access& access, V (&values)[N]) {
  if (kFull && job.reads_codes) {
    BitsOf<V> codes[N];
    access.LoadCodes(job.x, job.recipe.coding.bytes, codes);
    FQ_EACH(i, N) values[i] = Decode<V>(codes[i], job.recipe.grid, job.recipe.coding);
  } else {
    access.Load(job.x, values);
  }
}

// Takes what Read gave, and stores the job's output.
template <bool kFull, typename V, int N, typename AnyPath, typename Access, typename StepOf>
FQ_INLINE void TransformAlong(const AnyPath& path, const Job<ScalarOf<V>>& job,
                              const Access& access, StepOf step, V (&values)[N]) {
  const Recipe<ScalarOf<V>>& recipe = job.recipe;
  ScaleEach(values, path, step);
  RoundEach<kFull>(values, path, recipe.grid, access);
  if (path.output != Output::kGradient) BoundEach(values, path, recipe, step);

  if (path.output == Output::kValue) {
    FQ_EACH(i, N) values[i] = values[i] * step(i).backward;
    if (path.may_overflow)
      FQ_EACH(i, N) values[i] = ClampTo(values[i], -recipe.limit, recipe.limit);
  } else if (path.output == Output::kPaddleValue) {
    FQ_EACH(i, N) values[i] = PaddleValue(values[i], step(i).backward, path, recipe);
  } else if (path.output == Output::kGradient) {
    V gradients[N];
    access.Load(job.out_grad, gradients);
    FQ_EACH(i, N) {
      values[i] = IsOutside(values[i], path, step(i), recipe.grid) ? Splat<V>(0) : gradients[i];
    }
  } else if (kFull && path.output == Output::kCode) {
    BitsOf<V> codes[N];
    FQ_EACH(i, N) {
      const V level = path.bounds == Bounds::kShifted ? values[i] + step(i).zero_point : values[i];
      codes[i] = Encode(level, recipe.grid, recipe.coding);
    }
    access.StoreCodes(job.out, recipe.coding.bytes, codes);
    return;
  }
  const bool gives_values = path.output == Output::kValue || path.output == Output::kPaddleValue;
  if (gives_values && __builtin_expect(recipe.keeps_non_finite, 0)) {
    // Read again, so that no other job has to hold x in registers.
    V inputs[N];
    access.Load(job.x, inputs);
    FQ_EACH(i, N) values[i] = Abs(inputs[i]) <= IeeeOf<V>::kMax ? values[i] : inputs[i];
  }
  access.Store(job.out, values);
}

template <bool kFull, typename V, int N, typename Access, typename StepOf>
FQ_INLINE void Transform(const Job<ScalarOf<V>>& job, const Access& access, StepOf step,
                         V (&values)[N]) {
  TransformAlong<kFull>(job.recipe.path, job, access, step, values);
}

}  // namespace fakequant::FAKEQUANT_BACKEND

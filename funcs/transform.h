#pragma once

// A job's work on N lanes of elements. Its branches depend on the job alone, and each is taken
// once for all N.
//
// A backend says where the elements are with an `Access` object:
//   Load(const void* tensor, V (&values)[N])     Store(void* tensor, const V (&values)[N])
//   LoadCodes(const void* tensor, int bytes, BitsOf<V> (&codes)[N])
//   StoreCodes(void* tensor, int bytes, const BitsOf<V> (&codes)[N])
//   Draw(BitsOf<V> (&draws)[N])
// and gives lane i's Step<V> with step(i). Unless kFull, the job uses neither codes nor draws.

#include "funcs/codes.h"
#include "funcs/lane.h"
#include "funcs/round.h"
#include "funcs/scales.h"

namespace fakequant::FAKEQUANT_BACKEND {

template <typename W>
FQ_INLINE bool IsStochastic(const Job<W>& job) {
  return job.recipe.rounds && job.recipe.grid.rounding == Rounding::kStochastic;
}

template <typename W>
FQ_INLINE bool NeedsFull(const Job<W>& job) {
  return job.reads_codes || job.recipe.output == Output::kCode || IsStochastic(job);
}

template <typename V, int N, typename StepOf>
FQ_INLINE void ScaleEach(V (&values)[N], const Recipe<ScalarOf<V>>& recipe, StepOf step) {
  if (recipe.clips) {
    FQ_EACH(i, N) values[i] = Clamp(values[i], -step(i).backward, step(i).backward);
  }
  if (recipe.scaling == Scaling::kMultiply) {
    FQ_EACH(i, N) values[i] = values[i] * step(i).forward;
  } else if (recipe.scaling == Scaling::kDivide) {
    FQ_EACH(i, N) values[i] = values[i] / step(i).forward;
  }
}

// Brings rounded values within the format. The zero point moves the bounds, never the values.
template <typename V, int N, typename StepOf>
FQ_INLINE void BoundEach(V (&values)[N], const Recipe<ScalarOf<V>>& recipe, StepOf step) {
  const Grid<ScalarOf<V>>& grid = recipe.grid;
  if (recipe.has_zero_point) {
    FQ_EACH(i, N) {
      values[i] = Clamp(values[i], grid.low - step(i).zero_point, grid.high - step(i).zero_point);
    }
  } else if (recipe.saturates) {
    FQ_EACH(i, N) values[i] = ClampTo(values[i], grid.low, grid.high);
  } else {
    FQ_EACH(i, N) {
      const V value = values[i];
      const V bounded = value > grid.high  ? Splat<V>(recipe.above)
                        : value < grid.low ? Splat<V>(recipe.below)
                                           : value;
      values[i] = Abs(value) > IeeeOf<V>::kMax ? value * recipe.infinite : bounded;
    }
  }
  FQ_EACH(i, N) values[i] = values[i] + grid.zero;
}

template <typename V>
FQ_INLINE V PaddleValue(V level, V range, ScalarOf<V> max_level) {
  const V largest = Splat<V>(IeeeOf<V>::kMax);
  const V product = level * range;
  const V value = product / max_level;
  if (__builtin_expect(!Lane<V>::AnyAbove(Abs(product), largest), 1)) return value;
  return Abs(product) > largest ? level * (range / max_level) : value;
}

template <typename V>
FQ_INLINE V ClipGradient(V gradient, V rounded, V zero_point, const Grid<ScalarOf<V>>& grid) {
  const V zero = Splat<V>(0);
  return rounded < grid.low - zero_point    ? zero
         : rounded > grid.high - zero_point ? zero
                                            : gradient;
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
template <bool kFull, typename V, int N, typename Access, typename StepOf>
FQ_INLINE void Transform(const Job<ScalarOf<V>>& job, const Access& access, StepOf step,
                         V (&values)[N]) {
  const Recipe<ScalarOf<V>>& recipe = job.recipe;
  ScaleEach(values, recipe, step);
  if (recipe.rounds) {
    if (kFull && recipe.grid.rounding == Rounding::kStochastic) {
      BitsOf<V> draws[N];
      access.Draw(draws);
      FQ_EACH(i, N) values[i] = RoundStochastically(values[i], draws[i], recipe.grid);
    } else {
      RoundEach(values, recipe.grid);
    }
    if (recipe.output != Output::kGradient) BoundEach(values, recipe, step);
  } else if (recipe.has_zero_point) {
    FQ_EACH(i, N) values[i] = values[i] - step(i).zero_point;
  }

  if (recipe.output == Output::kValue) {
    FQ_EACH(i, N) values[i] = ClampTo(values[i] * step(i).backward, -recipe.limit, recipe.limit);
  } else if (recipe.output == Output::kPaddleValue) {
    FQ_EACH(i, N) {
      const V value = PaddleValue(values[i], step(i).backward, recipe.max_level);
      values[i] = ClampTo(value, -recipe.limit, recipe.limit);
    }
  } else if (recipe.output == Output::kGradient) {
    V gradients[N];
    access.Load(job.out_grad, gradients);
    FQ_EACH(i, N)
    values[i] = ClipGradient(gradients[i], values[i], step(i).zero_point, recipe.grid);
  } else if (kFull && recipe.output == Output::kCode) {
    BitsOf<V> codes[N];
    FQ_EACH(i, N) {
      const V level = recipe.has_zero_point ? values[i] + step(i).zero_point : values[i];
      codes[i] = Encode(level, recipe.grid, recipe.coding);
    }
    access.StoreCodes(job.out, recipe.coding.bytes, codes);
    return;
  }
  access.Store(job.out, values);
}

}  // namespace fakequant::FAKEQUANT_BACKEND

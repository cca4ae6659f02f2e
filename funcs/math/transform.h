#pragma once

// A job's work on N lanes of elements. Its branches depend on the job alone, and each is taken
// once for all N. They are read from a `branches`: the job's own, or a type with the same members
// as constants, with which the compiler keeps only one side of each.
//
// A backend says where the elements are with an `Access` object:
//   Load(const void* tensor, V (&values)[N])     Store(void* tensor, const V (&values)[N])
//   LoadCodes(const void* tensor, int bytes, BitsOf<V> (&codes)[N])
//   StoreCodes(void* tensor, int bytes, const BitsOf<V> (&codes)[N])
//   Draw(BitsOf<V> (&draws)[N])
// and gives lane i's Step<V> with step(i). Unless kFull, the job uses no codes, draws or code book.

#include "fakequant/detail/lane.h"
#include "fakequant/detail/round.h"
#include "funcs/math/code_book.h"
#include "funcs/math/codes.h"
#include "funcs/math/quotient.h"
#include "funcs/math/scales.h"
#include "funcs/plan/job.h"

namespace fakequant::FAKEQUANT_BACKEND {

template <typename W>
FQ_INLINE bool IsStochastic(const Job<W>& job) {
  const Rounder rounder = job.element.branches.rounder;
  return rounder == Rounder::kStochastic || rounder == Rounder::kStochasticBook;
}

template <typename W>
FQ_INLINE bool NeedsFull(const Job<W>& job) {
  const Branches& branches = job.element.branches;
  return branches.reads_codes || branches.output == Output::kCode || IsStochastic(job) ||
         job.element.grid.code_book;
}

template <typename V, int N, typename AnyBranches, typename Low, typename High>
FQ_INLINE void ClampEach(V (&values)[N], const AnyBranches& branches, Low low, High high) {
  if (Lane<V>::kSize == 1 && branches.tame) {
    FQ_EACH(i, N) values[i] = TameClamp(values[i], low(i), high(i));
  } else {
    FQ_EACH(i, N) values[i] = Clamp(values[i], low(i), high(i));
  }
}

template <typename V, int N, typename AnyBranches, typename StepOf>
FQ_INLINE void ScaleEach(V (&values)[N], const AnyBranches& branches, StepOf step) {
  if (branches.rounder == Rounder::kAwayInteger) {
    ClampEach(
        values, branches, [&](int i) { return -step(i).to_value; },
        [&](int i) { return step(i).to_value; });
  }
  if (branches.scaling == Scaling::kMultiply) {
    FQ_EACH(i, N) values[i] = values[i] * step(i).to_level;
  } else if (branches.scaling == Scaling::kDivide && branches.tame) {
    FQ_EACH(i, N) values[i] = TameQuotient(values[i], step(i).to_value, step(i).to_level);
  } else if (branches.scaling == Scaling::kDivide) {
    FQ_EACH(i, N) values[i] = Quotient(values[i], step(i).to_level);
  }
}

// With `bounded`, nothing asks what was clamped, and a code book gives only its own values or NaN.
template <bool kFull, typename V, int N, typename AnyBranches, typename Access>
FQ_INLINE void RoundEach(V (&values)[N], const AnyBranches& branches,
                         const ElementPlan<ScalarOf<V>>& element, const Access& access,
                         bool bounded = false) {
  const Grid<ScalarOf<V>>& grid = element.grid;
  if (branches.rounder == Rounder::kEvenInteger) {
    FQ_EACH(i, N) values[i] = RoundEvenInteger(values[i]);
  } else if (branches.rounder == Rounder::kSignedInteger) {
    FQ_EACH(i, N) values[i] = RoundSignedInteger(values[i]);
  } else if (branches.rounder == Rounder::kEvenNarrowFloat) {
    FQ_EACH(i, N) values[i] = RoundEvenNarrowFloat(values[i], grid);
  } else if (branches.rounder == Rounder::kEvenFloat) {
    FQ_EACH(i, N) values[i] = RoundEvenFloat(values[i], grid);
  } else if (branches.rounder == Rounder::kAwayInteger) {
    FQ_EACH(i, N) values[i] = RoundSignedInteger(TipAway(values[i]));
  } else if (branches.rounder == Rounder::kThreshold) {
    FQ_EACH(i, N) values[i] = RoundByThreshold(values[i], grid);
  } else if (kFull && branches.rounder == Rounder::kStochastic) {
    BitsOf<V> draws[N];
    access.Draw(draws);
    FQ_EACH(i, N) values[i] = RoundStochastically(values[i], draws[i], grid);
  } else if (kFull && branches.rounder == Rounder::kBook) {
    V levels[N];
    if (Lane<V>::kSize > 1 && element.book.is_short) {
      FQ_EACH(i, N) levels[i] = ValueInBook<2>(values[i], element.book);
    } else {
      FQ_EACH(i, N) levels[i] = ValueInBook<8>(values[i], element.book);
    }
    if (bounded) {
      FQ_EACH(i, N) values[i] = IsNan(values[i]) ? values[i] : levels[i];
    } else {
      FQ_EACH(i, N) values[i] = UnlessBeyond(levels[i], values[i], element.book);
    }
  } else if (kFull && branches.rounder == Rounder::kStochasticBook) {
    BitsOf<V> draws[N];
    access.Draw(draws);
    FQ_EACH(i, N) {
      values[i] = RoundToBookStochastically(values[i], draws[i], grid.random_bits, element.book);
    }
  }
}

template <typename V>
FQ_INLINE V Overflow(V value, const ElementPlan<ScalarOf<V>>& element) {
  const V above = value > element.grid.high ? Splat<V>(element.above) : value;
  const V bounded = value < element.grid.low ? Splat<V>(element.below) : above;
  return Abs(value) > IeeeOf<V>::kMax ? value * element.infinite : bounded;
}

// Brings rounded values within the format, as levels: the zero point moves the bounds instead.
template <typename V, int N, typename AnyBranches, typename StepOf>
FQ_INLINE void BoundEach(V (&values)[N], const AnyBranches& branches,
                         const ElementPlan<ScalarOf<V>>& element, StepOf step) {
  const Grid<ScalarOf<V>>& grid = element.grid;
  if (branches.rounder == Rounder::kNone) {
    if (branches.bounds == Bounds::kShifted)
      FQ_EACH(i, N) values[i] = values[i] - step(i).zero_point;
  } else if (branches.bounds == Bounds::kSaturate && Lane<V>::kSize == 1 && branches.tame &&
             !grid.integer) {
    FQ_EACH(i, N) values[i] = TameClampSize(values[i], Splat<V>(grid.high));
  } else if (branches.bounds == Bounds::kSaturate) {
    ClampEach(
        values, branches, [&](int /*i*/) { return Splat<V>(grid.low); },
        [&](int /*i*/) { return Splat<V>(grid.high); });
  } else if (branches.bounds == Bounds::kShifted) {
    ClampEach(
        values, branches, [&](int i) { return grid.low - step(i).zero_point; },
        [&](int i) { return grid.high - step(i).zero_point; });
  } else {
    FQ_EACH(i, N) values[i] = Overflow(values[i], element);
  }
}

template <typename V, typename AnyBranches>
FQ_INLINE V PaddleValue(V level, V range, const AnyBranches& branches,
                        const ElementPlan<ScalarOf<V>>& element) {
  const V product = level * range;
  const V max_level = Splat<V>(element.max_level);
  if (branches.tame) return TameQuotient(product, max_level, Splat<V>(element.inverse_max_level));
  const V value = Quotient(product, max_level);
  const bool overflows =
      branches.may_overflow && Lane<V>::AnyAbove(Abs(value), Splat<V>(element.limit));
  if (__builtin_expect(!overflows, 1)) return value;
  // The minimum is the range where it counts. A GPU would divide the range itself ahead of need.
  const V step = Quotient(Min(range, Abs(product)), max_level);
  const V finite = Abs(product) > IeeeOf<V>::kMax ? level * step : value;
  return ClampTo(finite, -element.limit, element.limit);
}

// NaN differs from nothing.
template <typename V>
FQ_INLINE auto Differ(V a, V b) {
  if constexpr (Lane<V>::kSize == 1) {
    return a < b || b < a;
  } else {
    return Abs(a - b) > 0;
  }
}

// Whether a rounded value lies outside the format. NaN does not.
template <typename V, typename AnyBranches>
FQ_INLINE auto IsOutside(V rounded, const AnyBranches& branches, const Step<V>& step,
                         const Grid<ScalarOf<V>>& grid) {
  const V zero_point = branches.bounds == Bounds::kShifted ? step.zero_point : Splat<V>(0);
  return Max(grid.low - zero_point - rounded, rounded - (grid.high - zero_point)) > 0;
}

template <bool kFull, typename V, int N, typename AnyBranches, typename Access>
FQ_INLINE void Read(const AnyBranches& branches, const Job<ScalarOf<V>>& job, const Access& access,
                    V (&values)[N]) {
  if (kFull && branches.reads_codes) {
    BitsOf<V> codes[N];
    access.LoadCodes(job.x, job.element.coding.bytes, codes);
    if (job.element.grid.code_book) {
      FQ_EACH(i, N) values[i] = ValueOfCode<V>(codes[i], job.element.book);
    } else {
      FQ_EACH(i, N) values[i] = Decode<V>(codes[i], job.element.grid, job.element.coding);
    }
  } else {
    access.Load(job.x, values);
  }
}

// Takes what Read and then ScaleEach gave, and stores the job's output.
template <bool kFull, typename V, int N, typename AnyBranches, typename Access, typename StepOf>
FQ_INLINE void FinishEach(const AnyBranches& branches, const Job<ScalarOf<V>>& job,
                          const Access& access, StepOf step, V (&values)[N]) {
  const ElementPlan<ScalarOf<V>>& element = job.element;
  const bool gives_values =
      branches.output == Output::kValue || branches.output == Output::kPaddleValue;
  const bool masks = gives_values && branches.rounder != Rounder::kNone && job.mask != nullptr;
  const bool bounded =
      kFull && branches.rounder == Rounder::kBook && branches.output == Output::kValue && !masks;
  RoundEach<kFull>(values, branches, element, access, bounded);
  V rounded[N];
  FQ_EACH(i, N) rounded[i] = values[i];
  if (branches.output != Output::kGradient && !bounded) BoundEach(values, branches, element, step);
  if (masks) {
    BitsOf<V> inside[N];
    FQ_EACH(i, N) inside[i] = Differ(values[i], rounded[i]) ? BitsOf<V>{} : BitsOf<V>{} + 1;
    access.StoreCodes(job.mask, 1, inside);
  }

  if (branches.output == Output::kValue) {
    FQ_EACH(i, N) values[i] = values[i] * step(i).to_value;
    if (branches.may_overflow)
      FQ_EACH(i, N) values[i] = ClampTo(values[i], -element.limit, element.limit);
  } else if (branches.output == Output::kPaddleValue) {
    FQ_EACH(i, N) values[i] = PaddleValue(values[i], step(i).to_value, branches, element);
  } else if (branches.output == Output::kGradient) {
    V gradients[N];
    access.Load(job.out_grad, gradients);
    FQ_EACH(i, N) {
      values[i] =
          IsOutside(values[i], branches, step(i), element.grid) ? Splat<V>(0) : gradients[i];
    }
  } else if (branches.output == Output::kMasked) {
    BitsOf<V> inside[N];
    access.LoadCodes(job.mask, 1, inside);
    FQ_EACH(i, N) values[i] = inside[i] == 0 ? Splat<V>(0) : values[i];
  } else if (kFull && branches.output == Output::kCode) {
    BitsOf<V> codes[N];
    FQ_EACH(i, N) {
      const V level =
          branches.bounds == Bounds::kShifted ? values[i] + step(i).zero_point : values[i];
      codes[i] = element.grid.code_book ? FindCode(level, element.book)
                                        : Encode(level, element.grid, element.coding);
    }
    access.StoreCodes(job.out, element.coding.bytes, codes);
    return;
  }
  if (gives_values && !masks && __builtin_expect(element.keeps_non_finite, 0)) {
    // Read again, so that no other job has to hold x in registers.
    V inputs[N];
    access.Load(job.x, inputs);
    FQ_EACH(i, N) values[i] = Abs(inputs[i]) <= IeeeOf<V>::kMax ? values[i] : inputs[i];
  }
  access.Store(job.out, values);
}

}  // namespace fakequant::FAKEQUANT_BACKEND

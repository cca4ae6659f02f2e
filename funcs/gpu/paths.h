#pragma once

// The usual jobs, each as a constant path through the formulas, and which kernels have which.

#include "funcs/gpu/access.h"
#include "funcs/math/branches.h"
#include "funcs/math/transform.h"
#include "funcs/math/usual_scales.h"

namespace fakequant::FAKEQUANT_BACKEND {

// `kInteger` tells the two kinds of stochastic rounding apart.
template <Scaled kScaled, Scaling kScaling, Rounder kRounder, Output kOutput = Output::kValue,
          bool kInteger = false>
struct Path {
  // With a zero point of 0 these bounds are the plain ones, so one kernel serves both.
  static constexpr bool kShifts = kScaled == Scaled::kSimply && kScaling == Scaling::kDivide &&
                                  kRounder == Rounder::kEvenInteger;
  static constexpr bool kIsScaled = kScaling != Scaling::kNone;
  static constexpr bool kDraws = kRounder == Rounder::kStochastic;
  using Wary =
      FixedBranches<kScaling, kRounder, kShifts ? Bounds::kShifted : Bounds::kSaturate, kOutput>;
  using Tame = typename Wary::template Tame<true>;

  // Calls fix(field, value) for each field of a job that the path settles.
  template <typename AnyJob, typename Fix>
  static FQ_INLINE void Describe(AnyJob& job, Fix fix) {
    if (kIsScaled) {
      DescribeScales<kScaled>(job.scales, fix);
      fix(job.scales.inverts, kScaling == Scaling::kMultiply && kOutput == Output::kValue &&
                                  kScaled != Scaled::kInTwoLevels);
    }
    if (kScaled == Scaled::kSimply || kScaled == Scaled::kAsGiven) {
      fix(job.scales.method,
          kOutput == Output::kPaddleValue ? ScaleMethod::kPaddle : ScaleMethod::kRatio);
    }
    // Masks go with given scales, and what is not finite is kept in gradients.
    const bool may_mask = !kDraws && (kScaled == Scaled::kSimply || kScaled == Scaled::kAsGiven);
    if (!may_mask && kOutput != Output::kMasked) fix(job.mask, nullptr);
    if (!kDraws) fix(job.element.keeps_non_finite, false);
    if (!kShifts) fix(job.scales.zero_point.data, nullptr);
    if (kOutput == Output::kPaddleValue) fix(job.scales.scale.data, nullptr);
    if (kRounder != Rounder::kNone) {
      fix(job.element.grid.integer, kDraws ? kInteger : IsOfIntegers(kRounder));
    }
    if (kDraws) {
      fix(job.random.offset, job.random.offset / 4 * 4);
      fix(job.element.grid.has_normal_powers, !kInteger);
      if (!kInteger) fix(job.element.grid.zero, -0.0F);
    }
  }

  static bool Fits(const Job<float>& job) {
    Branches branches = job.element.branches;
    if (kShifts && branches.bounds == Bounds::kSaturate) branches.bounds = Bounds::kShifted;
    bool all = Wary::Equals(branches) && job.scales.most_tame >= 0;
    Describe(job, Match{all});
    return all;
  }
};

template <typename... Paths>
struct PathList {
  // Calls visit(the first path that fits the job), and returns whether there was one.
  template <typename Visit>
  static bool Choose(const Job<float>& job, const Visit& visit) {
    return ((Paths::Fits(job) && (visit(Paths{}), true)) || ...);
  }
};

template <Rounder kRounder, bool kInteger = false>
using CastPath = Path<Scaled::kAnyhow, Scaling::kNone, kRounder, Output::kLevel, kInteger>;
template <Rounder kRounder>
using PaddlePath = Path<Scaled::kSimply, Scaling::kMultiply, kRounder, Output::kPaddleValue>;
template <Scaled kScaled, Scaling kScaling, bool kInteger>
using EvenPath =
    Path<kScaled, kScaling, kInteger ? Rounder::kEvenInteger : Rounder::kEvenNarrowFloat>;
template <Scaled kScaled, Scaling kScaling, bool kInteger>
using StochasticPath = Path<kScaled, kScaling, Rounder::kStochastic, Output::kValue, kInteger>;

constexpr bool kOfIntegers = true;
constexpr bool kOfFloats = false;

// Each costs compile time for three dtypes and every architecture.
using RunPaths =
    PathList<CastPath<Rounder::kEvenInteger>, CastPath<Rounder::kEvenNarrowFloat>,
             CastPath<Rounder::kEvenFloat>, CastPath<Rounder::kStochastic, kOfIntegers>,
             CastPath<Rounder::kStochastic, kOfFloats>,
             EvenPath<Scaled::kSimply, Scaling::kDivide, kOfIntegers>,
             EvenPath<Scaled::kSimply, Scaling::kDivide, kOfFloats>,
             EvenPath<Scaled::kSimply, Scaling::kMultiply, kOfIntegers>,
             EvenPath<Scaled::kSimply, Scaling::kMultiply, kOfFloats>,
             StochasticPath<Scaled::kSimply, Scaling::kDivide, kOfIntegers>,
             StochasticPath<Scaled::kSimply, Scaling::kDivide, kOfFloats>,
             PaddlePath<Rounder::kSignedInteger>, PaddlePath<Rounder::kAwayInteger>,
             PaddlePath<Rounder::kEvenNarrowFloat>,
             Path<Scaled::kAnyhow, Scaling::kNone, Rounder::kNone, Output::kMasked>>;
using ColumnPaths = PathList<EvenPath<Scaled::kSimply, Scaling::kDivide, kOfIntegers>,
                             EvenPath<Scaled::kSimply, Scaling::kDivide, kOfFloats>,
                             PaddlePath<Rounder::kSignedInteger>, PaddlePath<Rounder::kAwayInteger>,
                             PaddlePath<Rounder::kEvenNarrowFloat>>;
using BlockPaths = PathList<EvenPath<Scaled::kByRatio, Scaling::kDivide, kOfIntegers>,
                            EvenPath<Scaled::kByRatio, Scaling::kDivide, kOfFloats>,
                            EvenPath<Scaled::kAsGiven, Scaling::kDivide, kOfIntegers>,
                            EvenPath<Scaled::kByPower, Scaling::kMultiply, kOfIntegers>,
                            EvenPath<Scaled::kByPower, Scaling::kMultiply, kOfFloats>,
                            EvenPath<Scaled::kInTwoLevels, Scaling::kMultiply, kOfFloats>,
                            StochasticPath<Scaled::kByPower, Scaling::kMultiply, kOfFloats>,
                            StochasticPath<Scaled::kInTwoLevels, Scaling::kMultiply, kOfFloats>>;

// A copy of a kernel's first parameter, in which the compiler sees the path's constants.
template <typename AnyPath>
FQ_DEVICE Job<float> Pinned(const Job<float>& parameter) {
  const Job<float>& source = RereadFirst(parameter);
  Job<float> job = source;
  AnyPath::Describe(job, Pin{});
  job.random.seed = AnyPath::kDraws ? SeedOf(source.random) : 0;
  job.random.device_seed = nullptr;
  return job;
}

// The job as it goes on from element `at`, so that slots have small offsets. If `kAligned`, `at`
// starts a vector.
template <typename T, bool kAligned>
FQ_DEVICE Job<float> From(Job<float> job, int64_t at) {
  job.x = static_cast<const T*>(job.x) + at;
  job.out = static_cast<T*>(job.out) + at;
  if (job.mask != nullptr) {
    job.mask += at;
    if (job.mask == nullptr) __builtin_unreachable();
  }
  job.random.offset += kAligned ? at & ~int64_t{3} : at;
  return job;
}

// Reads x again from registers.
template <typename Access, typename AnyPack>
struct HeldAccess : Access {
  const AnyPack& pack;

  FQ_DEVICE void Load(const void* /*x*/, float* values) const { Widen(pack, values); }
};

// One slot, under steps that have been through Tamed.
template <typename AnyPath, typename T, int kWidth, typename Access, typename StepOf>
FQ_DEVICE void MapTame(const Job<float>& job, const Pack<T, kWidth>& pack, const Access& access,
                       StepOf step) {
  const typename AnyPath::Tame branches;
  float values[kWidth];
  Widen(pack, values);
  ScaleEach(values, branches, step);
  const HeldAccess<Access, Pack<T, kWidth>> held = {access, pack};
  FinishEach<AnyPath::Tame::is_full>(branches, job, held, step, values);
}

// One element under any step: for the ends of an odd row, and for scales that are not tame.
template <typename AnyPath, typename Access>
FQ_DEVICE void MapOne(const Job<float>& job, const Access& access, const Step<float>& step) {
  using Wary = typename AnyPath::Wary;
  const Branches branches = {Wary::scaling, Wary::rounder,         Wary::bounds,  Wary::output,
                             false,         /*may_overflow=*/true, /*tame=*/false};
  const auto own = [&](int /*i*/) { return step; };
  float values[1];
  access.Load(job.x, values);
  ScaleEach(values, branches, own);
  FinishEach<Wary::is_full>(branches, job, access, own, values);
}

}  // namespace fakequant::FAKEQUANT_BACKEND

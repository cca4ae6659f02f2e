#pragma once

// The branches that get a loop of their own, at about twice the speed of the general loop. Each
// costs compile time for every dtype and instruction set. Formats remain data in all of them.

#include "fakequant/detail/lane.h"
#include "funcs/plan/job.h"

namespace fakequant::FAKEQUANT_BACKEND {

template <Scaling kScaling, Rounder kRounder, Bounds kBounds, Output kOutput>
struct FixedBranches {
  static constexpr Scaling scaling = kScaling;
  static constexpr Rounder rounder = kRounder;
  static constexpr Bounds bounds = kBounds;
  static constexpr Output output = kOutput;
  // Levels that we did not round can be anything.
  static constexpr bool may_overflow = kRounder == Rounder::kNone;
};

template <Scaling kScaling, Bounds kBounds, Output kOutput, Rounder... kRounders, typename Visit>
FQ_INLINE void VisitIf(const Branches& branches, const Visit& visit) {
  if (branches.scaling != kScaling || branches.bounds != kBounds || branches.output != kOutput)
    return;
  ((branches.rounder == kRounders ? visit(FixedBranches<kScaling, kRounders, kBounds, kOutput>{})
                                  : void()),
   ...);
}

// Calls visit(the FixedBranches that equals `branches`), if there is one.
template <typename Visit>
FQ_INLINE void VisitHotBranches(const Branches& branches, bool may_overflow, const Visit& visit) {
  constexpr auto kInteger = Rounder::kEvenInteger;
  constexpr auto kFloat = Rounder::kEvenNarrowFloat;
  constexpr auto kAnyFloat = Rounder::kEvenFloat;
  constexpr auto kAway = Rounder::kAwayInteger;
  constexpr auto kRandom = Rounder::kStochastic;
  constexpr auto kBook = Rounder::kBook;
  constexpr auto kSaturate = Bounds::kSaturate;
  constexpr auto kDivide = Scaling::kDivide;
  constexpr auto kMultiply = Scaling::kMultiply;

  VisitIf<Scaling::kNone, kSaturate, Output::kLevel, kInteger, kFloat, kAnyFloat, kRandom,
          Rounder::kThreshold>(branches, visit);
  VisitIf<Scaling::kNone, Bounds::kOverflow, Output::kLevel, kFloat, kAnyFloat>(branches, visit);
  VisitIf<Scaling::kNone, kSaturate, Output::kPaddleValue, Rounder::kNone>(branches, visit);
  VisitIf<kMultiply, kSaturate, Output::kLevel, kInteger, kFloat, kAway>(branches, visit);
  VisitIf<kMultiply, kSaturate, Output::kGradient, kInteger, kFloat>(branches, visit);
  VisitIf<kDivide, kSaturate, Output::kGradient, kInteger, kFloat>(branches, visit);
  if (may_overflow) return;
  VisitIf<kMultiply, kSaturate, Output::kPaddleValue, kInteger, kFloat, kAway>(branches, visit);
  VisitIf<kMultiply, kSaturate, Output::kValue, kInteger, kFloat, kRandom, kBook>(branches, visit);
  VisitIf<kDivide, kSaturate, Output::kValue, kInteger, kFloat, kRandom, kBook>(branches, visit);
  VisitIf<kMultiply, Bounds::kShifted, Output::kValue, kInteger>(branches, visit);
  VisitIf<kDivide, Bounds::kShifted, Output::kValue, kInteger>(branches, visit);
}

// The same, for the gradient of a learned scale.
template <typename Visit>
FQ_INLINE void VisitLearnedBranches(const Branches& branches, const Visit& visit) {
  constexpr auto kInteger = Rounder::kEvenInteger;
  constexpr auto kFloat = Rounder::kEvenNarrowFloat;
  constexpr auto kGradient = Output::kGradient;
  VisitIf<Scaling::kDivide, Bounds::kSaturate, kGradient, kInteger, kFloat>(branches, visit);
  VisitIf<Scaling::kMultiply, Bounds::kSaturate, kGradient, kInteger, kFloat>(branches, visit);
  VisitIf<Scaling::kDivide, Bounds::kShifted, kGradient, kInteger>(branches, visit);
}

}  // namespace fakequant::FAKEQUANT_BACKEND

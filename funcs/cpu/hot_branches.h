#pragma once

// The branches that get a loop of their own, at about twice the speed of the general loop. Each
// costs compile time for every dtype and instruction set, so only the usual ones have one.

#include "funcs/math/branches.h"

namespace fakequant::FAKEQUANT_BACKEND {

template <Scaling kScaling, Bounds kBounds, Output kOutput, Rounder... kRounders, typename Visit>
FQ_INLINE void VisitIf(const Branches& branches, const Visit& visit) {
  const auto offer = [&](auto fixed) {
    if (fixed.Equals(branches)) visit(fixed);
  };
  (offer(FixedBranches<kScaling, kRounders, kBounds, kOutput>{}), ...);
}

// Calls visit(the FixedBranches that equals `branches`), if there is one. Codes take one byte.
template <bool kByColumn, typename Visit>
FQ_INLINE void VisitHotBranches(const Branches& branches, bool may_overflow, const Visit& visit) {
  constexpr auto kInteger = Rounder::kEvenInteger;
  constexpr auto kSigned = Rounder::kSignedInteger;
  constexpr auto kAway = Rounder::kAwayInteger;
  constexpr auto kFloat = Rounder::kEvenNarrowFloat;
  constexpr auto kAnyFloat = Rounder::kEvenFloat;
  constexpr auto kRandom = Rounder::kStochastic;
  constexpr auto kBook = Rounder::kBook;
  constexpr auto kSaturate = Bounds::kSaturate;
  constexpr auto kShifted = Bounds::kShifted;
  constexpr auto kNone = Scaling::kNone;
  constexpr auto kDivide = Scaling::kDivide;
  constexpr auto kMultiply = Scaling::kMultiply;

  // These have one group.
  if constexpr (!kByColumn) {
    VisitIf<kNone, kSaturate, Output::kLevel, kInteger, kFloat, kAnyFloat, kRandom>(branches,
                                                                                    visit);
    VisitIf<kNone, Bounds::kOverflow, Output::kLevel, kFloat>(branches, visit);
    VisitIf<kNone, kSaturate, Output::kMasked, Rounder::kNone>(branches, visit);
  }
  VisitIf<kNone, kSaturate, Output::kPaddleValue, Rounder::kNone>(branches, visit);
  VisitIf<kNone, kSaturate, Output::kValue, Rounder::kNone>(branches, visit);
  VisitIf<kMultiply, kSaturate, Output::kLevel, kSigned, kAway>(branches, visit);
  VisitIf<kMultiply, kSaturate, Output::kGradient, kSigned>(branches, visit);
  VisitIf<kDivide, kSaturate, Output::kGradient, kInteger, kFloat>(branches, visit);
  VisitIf<kMultiply, kSaturate, Output::kCode, kSigned, kFloat>(branches, visit);
  VisitIf<kDivide, kSaturate, Output::kCode, kInteger, kFloat>(branches, visit);
  VisitIf<kDivide, kShifted, Output::kCode, kInteger>(branches, visit);
  VisitIf<kNone, kShifted, Output::kValue, Rounder::kNone>(branches, visit);
  if (may_overflow) return;
  VisitIf<kMultiply, kSaturate, Output::kPaddleValue, kSigned, kAway, kFloat>(branches, visit);
  VisitIf<kMultiply, kSaturate, Output::kValue, kInteger, kFloat, kBook>(branches, visit);
  VisitIf<kDivide, kSaturate, Output::kValue, kInteger, kFloat, kBook>(branches, visit);
  VisitIf<kDivide, kShifted, Output::kValue, kInteger>(branches, visit);
  if constexpr (!kByColumn) {
    VisitIf<kMultiply, kSaturate, Output::kValue, kRandom>(branches, visit);
    VisitIf<kDivide, kSaturate, Output::kValue, kRandom>(branches, visit);
  }
}

// The same, for the gradient of a learned scale.
template <typename Visit>
FQ_INLINE void VisitLearnedBranches(const Branches& branches, const Visit& visit) {
  constexpr auto kInteger = Rounder::kEvenInteger;
  constexpr auto kFloat = Rounder::kEvenNarrowFloat;
  constexpr auto kGradient = Output::kGradient;
  VisitIf<Scaling::kDivide, Bounds::kSaturate, kGradient, kInteger, kFloat>(branches, visit);
  VisitIf<Scaling::kMultiply, Bounds::kSaturate, kGradient, Rounder::kSignedInteger>(branches,
                                                                                     visit);
  VisitIf<Scaling::kDivide, Bounds::kShifted, kGradient, kInteger>(branches, visit);
}

}  // namespace fakequant::FAKEQUANT_BACKEND

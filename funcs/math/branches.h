#pragma once

// Branches as constants, with which the compiler keeps one path through funcs/math/transform.h.
// Formats remain data.

#include "fakequant/detail/lane.h"
#include "funcs/plan/job.h"

namespace fakequant::FAKEQUANT_BACKEND {

// False also for a rounder that takes any grid.
FQ_INLINE constexpr bool IsOfIntegers(Rounder rounder) {
  return rounder == Rounder::kEvenInteger || rounder == Rounder::kSignedInteger ||
         rounder == Rounder::kAwayInteger;
}

template <Scaling kScaling, Rounder kRounder, Bounds kBounds, Output kOutput, bool kTame = false>
struct FixedBranches {
  static constexpr Scaling scaling = kScaling;
  static constexpr Rounder rounder = kRounder;
  static constexpr Bounds bounds = kBounds;
  static constexpr Output output = kOutput;
  static constexpr bool reads_codes = kRounder == Rounder::kNone && kOutput == Output::kValue;
  // Levels that we did not round can be anything.
  static constexpr bool may_overflow = kRounder == Rounder::kNone && kOutput != Output::kMasked;
  static constexpr bool tame = kTame;

  static constexpr bool has_codes = reads_codes || kOutput == Output::kCode;
  static constexpr bool is_full =
      has_codes || kRounder == Rounder::kStochastic || kRounder == Rounder::kBook;
  // Whether tame steps would spare it a division.
  static constexpr bool tames = (kScaling == Scaling::kDivide || kOutput == Output::kPaddleValue) &&
                                kRounder != Rounder::kNone && kRounder != Rounder::kBook;

  // Whether a job may ask it for a mask, or to keep what is not finite.
  static constexpr bool has_extras =
      (kOutput == Output::kValue || kOutput == Output::kPaddleValue) && kRounder != Rounder::kNone;

  template <bool kIsTame>
  using Tame = FixedBranches<kScaling, kRounder, kBounds, kOutput, kIsTame>;

  // Calls fix(field, value) for what else these branches settle: see funcs/math/usual_scales.h.
  template <typename AnyJob, typename Fix>
  static FQ_INLINE void Describe(AnyJob& job, Fix fix) {
    if (has_codes) fix(job.element.coding.bytes, 1);
    if (kOutput != Output::kCode) return;
    fix(job.element.grid.code_book, kRounder == Rounder::kBook);
    fix(job.element.grid.integer, IsOfIntegers(kRounder));
  }

  static FQ_INLINE bool Equals(const Branches& branches) {
    return branches.scaling == kScaling && branches.bounds == kBounds &&
           branches.output == kOutput && branches.rounder == kRounder &&
           branches.reads_codes == reads_codes;
  }
};

}  // namespace fakequant::FAKEQUANT_BACKEND

#pragma once

// Division by a number that the host knows, as a multiplication and a shift (Granlund and
// Montgomery, 1994). A GPU has no instruction for integer division.

#include <cstdint>
#include <type_traits>

#include "fakequant/detail/lane.h"

namespace fakequant::FAKEQUANT_BACKEND {

// For a divisor that is positive and a dividend that is not negative.
template <typename Signed>
class Divisor {
  using Unsigned = std::make_unsigned_t<Signed>;
  using Wide = std::conditional_t<sizeof(Signed) == 8, __uint128_t, uint64_t>;
  static constexpr int kBits = 8 * sizeof(Signed);

 public:
  Divisor() = default;
  explicit Divisor(int64_t value) : value_(static_cast<Signed>(value)) {
    const auto divisor = static_cast<Wide>(value);
    while ((Wide{1} << shift_) < divisor) ++shift_;
    multiplier_ = static_cast<Unsigned>((((Wide{1} << shift_) - divisor) << kBits) / divisor + 1);
  }

  FQ_INLINE Signed value() const { return value_; }

  FQ_INLINE Signed Quotient(Signed dividend) const {
    const auto n = static_cast<Unsigned>(dividend);
    const auto high = static_cast<Unsigned>((Wide{n} * multiplier_) >> kBits);
    return static_cast<Signed>((high + n) >> shift_);
  }

 private:
  Signed value_ = 1;
  Unsigned multiplier_ = 1;
  int shift_ = 0;
};

}  // namespace fakequant::FAKEQUANT_BACKEND

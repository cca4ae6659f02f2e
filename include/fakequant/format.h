#pragma once

#include <array>
#include <cstdint>
#include <iosfwd>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "fakequant/export.h"

namespace fakequant {

enum class FormatKind {
  kInteger,
  kFloat,
  kCodeBook,  // A table of values, whose codes are their positions.
};

// Which codes of a float format are not numbers.
enum class Specials {
  kIeee,  // The top exponent holds inf and NaN.
  kFn,    // Only the all-ones code is NaN.
  kFnuz,  // The code of -0 is NaN, so zero has no sign.
  kNone,  // Every code is finite.
};

enum class Rounding {
  kNearestEven,
  kNearestAway,
  kNearestZero,
  kTowardZero,
  kUp,
  kDown,
  kStochastic,
};

// A number format. It is data, not a type: one compiled kernel serves them all.
class FAKEQUANT_API Format {
 public:
  static constexpr int kLongestCodeBook = 16;

  // 2 to 16 bits. `narrow` drops the lowest code.
  static Format Int(int bits, bool is_signed = true, bool narrow = false);

  // A sign, 2 to 8 exponent bits and 0 to 23 mantissa bits, with subnormals.
  // The bias is 0 to 128, by default 2^(exponent_bits - 1) - 1.
  static Format Float(int exponent_bits, int mantissa_bits, std::optional<int> bias = std::nullopt,
                      Specials specials = Specials::kIeee);

  // 2 to 16 values in ascending order, none beyond 2^100 in magnitude.
  static Format CodeBook(const std::vector<float>& values);

  // float8_e8m0fnu, for scales only: powers of two, with no sign and no zero.
  static Format E8m0();

  // Reads "int4", "uint8_narrow", "float8_e4m3fn", "e5m3b15_ieee" or "codebook(-1,0,0.5)", in any
  // letter case.
  static Format Parse(std::string_view name);

  // Every format that has a name of its own.
  static std::vector<std::string> Names();

  // The text that Parse reads back.
  std::string name() const;

  FormatKind kind() const { return kind_; }
  bool is_integer() const { return kind_ == FormatKind::kInteger; }
  bool is_float() const { return kind_ == FormatKind::kFloat; }
  bool is_code_book() const { return kind_ == FormatKind::kCodeBook; }
  // Whether it has negative values.
  bool is_signed() const { return signed_; }
  bool is_narrow() const { return narrow_; }
  bool is_scale_only() const { return is_float() && !signed_; }
  bool has_nan() const { return specials_ != Specials::kNone; }

  int bits() const { return bits_; }
  int exponent_bits() const { return exponent_bits_; }
  // For an integer format, the bits beside the sign.
  int mantissa_bits() const { return mantissa_bits_; }
  int bias() const { return bias_; }
  Specials specials() const { return specials_; }
  // A code book's table. Other kinds have none.
  std::vector<float> values() const { return {table_.begin(), table_.begin() + table_size_}; }

  // The largest and the lowest finite value.
  double max() const;
  double min() const;

  // Bytes that one code takes: 1, 2 or 4.
  int code_size() const { return bits() <= 8 ? 1 : bits() <= 16 ? 2 : 4; }

  bool operator==(const Format& other) const;
  bool operator!=(const Format& other) const { return !(*this == other); }

 private:
  Format() = default;

  FormatKind kind_ = FormatKind::kInteger;
  int bits_ = 0;
  int exponent_bits_ = 0;
  int mantissa_bits_ = 0;
  int bias_ = 0;
  Specials specials_ = Specials::kNone;
  bool signed_ = true;
  bool narrow_ = false;
  int table_size_ = 0;
  std::array<float, kLongestCodeBook> table_ = {};
};

// Writes its name.
FAKEQUANT_API std::ostream& operator<<(std::ostream& stream, const Format& format);

// The limits of a float format, under NumPy's names.
struct FloatInfo {
  int bits, nexp, iexp, nmant, machep, negep, maxexp, minexp, precision;
  double eps, epsneg, max, min, resolution, tiny, smallest_normal, smallest_subnormal;
};

FAKEQUANT_API FloatInfo Finfo(const Format& format);

// Read "nearest_even" or "fnuz" and the like, in any letter case.
FAKEQUANT_API Rounding ParseRounding(std::string_view name);
FAKEQUANT_API Specials ParseSpecials(std::string_view name);

struct UniformGrid {
  double scale;
  int32_t zero_point;
};

// The smallest step whose grid covers [low, high] and holds 0 exactly, and its zero point.
FAKEQUANT_API UniformGrid SolveUniform(double low, double high, const Format& format);

}  // namespace fakequant

#pragma once

// What each result must be, one value at a time, from <cmath>. It shares no arithmetic with the
// library. A float32 operation is a double one rounded to float, which for + - * / is the same.

#include <cstdint>

#include "tests/cpp/support/tensor.h"

namespace fakequant::testing::reference {

// Of float16, bfloat16 or float32.
const Format& FormatOf(DType dtype);
double Largest(DType dtype);
// To nearest-even, overflowing to infinity.
double Fit(double value, DType dtype);
Values Fit(Values values, DType dtype);
// The next value of `dtype`, upward if `direction` is 1 and downward if it is -1.
double Beside(double value, DType dtype, int direction);

uint64_t Encode(double value, const Format& format);
double Decode(uint64_t code, const Format& format);

uint32_t Draw(uint64_t seed, uint64_t index);

// Onto the format's grid, continued without limit. `index` is the element's.
double Round(double value, const Format& format, Rounding rounding, const Randomness& random = {},
             uint64_t index = 0);

// What lies over half a gap beyond an end of the table is left as it is.
double RoundToBook(double value, DType dtype, const Format& format, Rounding rounding,
                   const Randomness& random, uint64_t index);

Values Cast(const Values& x, DType dtype, const Format& format, const CastOptions& options);

// Paddle's arithmetic.
double Level(double x, double range, const LevelOptions& options, DType dtype);
double LevelValue(double level, double range, double max_level, DType dtype);

// Of the finite values.
double MeanMagnitude(const Values& values, DType dtype);

// Each element's position among the scheme's scales.
std::vector<int64_t> Groups(const Shape& shape, const Scheme& scheme);

struct Quantized {
  // For each group. Under Paddle's arithmetic `scale` is the range.
  Values scale, zero_point;
  double tensor_scale = 0;
  // For each element. `inside` is 1 where the rounded code needed no clamp, and else 0.
  Values values, codes, inside;
  // For each element, LSQ's d value / d scale.
  Values slopes;
};

// `scale` and `zero_point` are computed from x if `scale` is empty.
Quantized Quantize(const Values& x, const Shape& shape, DType dtype, const Scheme& scheme,
                   const Randomness& random = {}, const Values& scale = {},
                   const Values& zero_point = {});

}  // namespace fakequant::testing::reference

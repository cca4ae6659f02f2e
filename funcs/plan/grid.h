#pragma once

// From a format to the constants that the per-value formulas read.

#include <cmath>
#include <limits>

#include "fakequant/format.h"
#include "fakequant/tensor.h"
#include "funcs/plan/job.h"

namespace fakequant::internal {

// The finite values of a dtype or a float format.
struct Precision {
  const char* name;
  int mantissa_bits;
  int least_normal_exponent;
  double max;
};

template <typename T>
inline constexpr Precision kPrecision = {
    sizeof(T) == 4 ? "float32" : "float64", std::numeric_limits<T>::digits - 1,
    std::numeric_limits<T>::min_exponent - 1, std::numeric_limits<T>::max()};
template <>
inline constexpr Precision kPrecision<float16> = {"float16", 10, -14, 65504};
template <>
inline constexpr Precision kPrecision<bfloat16> = {"bfloat16", 7, -126, 0x1.fep127};

Precision PrecisionOf(const Format& format);

// The gap between `magnitude`, if it is on the grid, and the next larger value.
double SpacingAt(double magnitude, const Precision& precision);

// The grid's bounds are the outermost values that both the format and `dtype` hold.
template <typename W>
Grid<W> MakeGrid(const Format& format, Rounding rounding, const Precision& dtype = kPrecision<W>);

template <typename W>
Book<W> MakeBook(const Format& format, Rounding rounding);

template <typename W>
Coding<W> MakeCoding(const Format& format, const Grid<W>& grid);

}  // namespace fakequant::internal

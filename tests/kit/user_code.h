#pragma once

// A user's loops, each compiled with the user's flags and not with ours.

#include <vector>

#include "fakequant/quant_tensor.h"

namespace fakequant::testing {

enum class Flags { kDefault, kNative, kFastMath };

// In an Eigen unaryExpr for float and double, and in std::transform for the others.
template <Flags kFlags, typename T>
std::vector<T> Apply(QuantTensorFunctor<T> functor, const std::vector<T>& x);

// Constructs the functor where the compiler sees it.
template <Flags kFlags, typename T>
std::vector<T> ApplyQmax(ScaleType<T> qmax, ScaleType<T> range, const std::vector<T>& x);

}  // namespace fakequant::testing

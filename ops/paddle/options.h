#pragma once

// An operator's options are one attribute, "key=value;key=value". A saved model fails on an
// attribute that it lacks, but it can lack a key.

#include <memory>
#include <string>

#include "fakequant/functors.h"
#include "kernels/buffer.h"
#include "kernels/observers.h"
#include "kernels/paddle_operators.h"

namespace fakequant::plugin {

struct Options : kernels::PaddleAttributes {
  Scheme scheme;
  Rounding rounding = Rounding::kNearestEven;
  bool saturate = true;
  Randomness random;
  // For a learned scale: the estimator of x's gradient, and whether the scale is a range.
  Estimator estimator = Estimator::kClipped;
  bool by_range = false;
  // Of the values that `dequantize` returns.
  kernels::DType dtype = kernels::DType::kFloat32;
  kernels::ObserverRule observer;
  kernels::ObserverMode mode = kernels::ObserverMode::kStore;
};

// Remembers recent results, since a training step sends the same few strings again and again.
std::shared_ptr<const Options> ParseOptions(const std::string& text);

}  // namespace fakequant::plugin

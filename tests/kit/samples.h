#pragma once

#include <cmath>
#include <cstdint>
#include <limits>
#include <random>
#include <vector>

#include "fakequant/paddle_functors.h"

namespace fakequant::testing {

// Every value of a 16-bit dtype. For the others, those next to a tie once they are scaled, where a
// fused multiplication would round the other way, and many magnitudes.
template <typename T>
std::vector<T> Samples(double to_level) {
  std::vector<T> samples;
  if constexpr (sizeof(T) == 2) {
    for (uint32_t bits = 0; bits <= 0xffff; ++bits)
      samples.push_back({static_cast<uint16_t>(bits)});
  } else {
    using Limits = std::numeric_limits<T>;
    samples = {0, Limits::denorm_min(), Limits::max(), Limits::infinity(), Limits::quiet_NaN()};
    for (int exponent = -22; exponent <= 22; exponent += exponent < 12 ? 1 : 5) {
      for (int odd = 1; odd < 64; odd += 2) {
        const auto tie = static_cast<T>(std::ldexp(odd, exponent) / to_level);
        samples.insert(samples.end(),
                       {std::nextafter(tie, T{0}), tie, std::nextafter(tie, 2 * tie)});
      }
    }
    std::mt19937 random(0);
    for (int i = 0; i < 500; ++i) {
      samples.push_back(static_cast<T>(std::ldexp(random(), -(i % 50)) / to_level));
    }
    for (size_t i = samples.size(); i-- > 0;) samples.push_back(-samples[i]);
  }
  return samples;
}

// What the tensor functor gives, which the suite holds to the reference.
template <typename T>
std::vector<T> TensorLevels(std::vector<T> x, ScaleType<T> range, const LevelOptions& options) {
  const TensorView<T> view(x.data(), {static_cast<int64_t>(x.size())});
  ClipAndFakeQuantFunctor<CPUContext, T>()(CPUContext(), view, {&range, {}}, options, view);
  return x;
}

// Zeros differ by their sign, and any NaN equals any other.
template <typename T>
bool Same(T a, T b) {
  const auto x = static_cast<ScaleType<T>>(a);
  const auto y = static_cast<ScaleType<T>>(b);
  return std::isnan(x) ? std::isnan(y) : x == y && std::signbit(x) == std::signbit(y);
}

}  // namespace fakequant::testing

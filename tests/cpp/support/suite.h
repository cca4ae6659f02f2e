#pragma once

// The one typed suite, which runs over every context, and what its tests share.

#include <gtest/gtest.h>

#include <cmath>
#include <string>

#include "tests/cpp/support/device.h"
#include "tests/cpp/support/reference.h"

namespace fakequant::testing {

constexpr const char* kContextNames[] = {"baseline", "avx2",   "avx512", "cuda",
                                         "hip",      "wave32", "wave64"};

template <int kIndex>
struct ContextAt {
  static constexpr const char* kName = kContextNames[kIndex];
};

using Contexts = ::testing::Types<ContextAt<0>, ContextAt<1>, ContextAt<2>, ContextAt<3>,
                                  ContextAt<4>, ContextAt<5>, ContextAt<6>>;

struct ContextName {
  template <typename Context>
  static std::string GetName(int /*index*/) {
    return Context::kName;
  }
};

template <typename Context>
class Functors : public ::testing::Test {};

TYPED_TEST_SUITE(Functors, Contexts, ContextName);

// Skips, saying why, if this machine or this build has no such device.
void RunOn(const std::string& context, void (*test)(Device&));

// A test of the suite. Its body sees `device`, and is compiled once for all contexts.
// Those whose names start with Slow are left out of the quick part.
#define CONTEXT_TEST(name)                                            \
  void Test##name(Device& device);                                    \
  TYPED_TEST(Functors, name) { RunOn(TypeParam::kName, Test##name); } \
  void Test##name(Device& device)

// The same, with a body that sees `dtype` too and runs for all four.
#define DTYPE_TEST(name)                        \
  void Test##name(Device& device, DType dtype); \
  CONTEXT_TEST(name) {                          \
    for (const DType dtype : kFloatTypes) {     \
      SCOPED_TRACE(Name(dtype));                \
      Test##name(device, dtype);                \
    }                                           \
  }                                             \
  void Test##name(Device& device, DType dtype)

constexpr double kInf = HUGE_VAL;
constexpr double kNan = NAN;

// Zeros differ by their sign, and any NaN equals any other.
::testing::AssertionResult SameBits(const Values& actual, const Values& expected);
#define EXPECT_BITS(actual, ...) EXPECT_TRUE(SameBits(actual, __VA_ARGS__))
#define ASSERT_BITS(actual, ...) ASSERT_TRUE(SameBits(actual, __VA_ARGS__))

// That `call` throws InvalidArgument, with `part` in its message.
::testing::AssertionResult Refuses(const std::function<void()>& call, const std::string& part);

// Whether main was given --sanitized: a tool is slowing every kernel, so tests cut their sweeps.
extern bool sanitized;

enum class Mix {
  // Both signs and many magnitudes, with a few large values, so that no two groups are alike.
  kFinite,
  // Also NaN, infinities, zeros of both signs, subnormals and the largest value.
  kWild,
};

// The same on every platform, unlike <random>'s distributions.
Values RandomValues(int64_t count, DType dtype, uint64_t seed, Mix mix = Mix::kFinite);

// Each value as `dtype` holds it, with the values on either side, and all their negations.
Values WithNeighbors(const Values& values, DType dtype);

inline Shape ShapeOf(const Values& values) { return {static_cast<int64_t>(values.size())}; }

// A scheme's scales, to be written by Quantize.
ScaleTensors EmptyScales(Device& device, DType dtype, const Shape& shape, const Scheme& scheme);

}  // namespace fakequant::testing

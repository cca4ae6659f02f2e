#include "tests/cpp/support/suite.h"

#include <cstdlib>
#include <random>
#include <sstream>

namespace fakequant::testing {

bool sanitized = false;

void RunOn(const std::string& context, void (*test)(Device&)) {
  const auto found = Devices().find(context);
  const Opened opened = found != Devices().end()
                            ? found->second()
                            : Opened{nullptr, "this build leaves out the " + context + " backend"};
  if (opened.device) return test(*opened.device);
  // So that a check of a GPU cannot pass by skipping.
  const char* const required = std::getenv("FAKEQUANT_TEST_REQUIRE");
  if (required != nullptr && context == required) FAIL() << opened.absence;
  GTEST_SKIP() << opened.absence;
}

::testing::AssertionResult SameBits(const Values& actual, const Values& expected) {
  if (actual.size() != expected.size()) {
    return ::testing::AssertionFailure() << actual.size() << " values, not " << expected.size();
  }
  for (size_t i = 0; i < actual.size(); ++i) {
    const double a = actual[i];
    const double b = expected[i];
    if (std::isnan(a) ? std::isnan(b) : a == b && std::signbit(a) == std::signbit(b)) continue;
    std::ostringstream text;
    text << "element " << i << " of " << actual.size() << " is " << a << ", not " << b << " ("
         << std::hexfloat << a << ", not " << b << ")";
    return ::testing::AssertionFailure() << text.str();
  }
  return ::testing::AssertionSuccess();
}

::testing::AssertionResult Refuses(const std::function<void()>& call, const std::string& part) {
  try {
    call();
  } catch (const InvalidArgument& error) {
    const std::string message = error.what();
    if (message.find(part) != std::string::npos) return ::testing::AssertionSuccess();
    return ::testing::AssertionFailure() << "'" << part << "' is not in: " << message;
  }
  return ::testing::AssertionFailure() << "nothing was thrown about '" << part << "'";
}

Values RandomValues(int64_t count, DType dtype, uint64_t seed, Mix mix) {
  const Values specials = {kNan, kInf, 0, reference::Beside(0, dtype, 1),
                           reference::Largest(dtype)};
  std::mt19937_64 random(seed);
  Values values(count);
  for (double& value : values) {
    const uint64_t choice = random();
    // Few bits make ties likely. The exponent's tail gives groups of any size their own maximum.
    const int bits = choice % 4 == 0 ? 4 : 53;
    const int exponent = __builtin_ctzll(choice >> 40 | 1 << 20) / 2 - static_cast<int>(choice % 7);
    value = std::ldexp(static_cast<double>(random() >> (64 - bits)), exponent - bits);
    value = reference::Fit(value, dtype);
    if (mix == Mix::kWild && (choice >> 8) % 101 < specials.size()) {
      value = specials[(choice >> 8) % 101];
    }
    if ((choice & 16) != 0) value = -value;
  }
  return values;
}

Values WithNeighbors(const Values& values, DType dtype) {
  Values result;
  for (const double value : reference::Fit(values, dtype)) {
    for (const double near :
         {reference::Beside(value, dtype, -1), value, reference::Beside(value, dtype, 1)}) {
      result.push_back(reference::Fit(near, dtype));
      result.push_back(-result.back());
    }
  }
  return result;
}

ScaleTensors EmptyScales(Device& device, DType dtype, const Shape& shape, const Scheme& scheme) {
  const auto empty = [&](const Shape& of) { return Tensor(device, ScaleTypeOf(dtype), of); };
  const Shape scale_shape = scheme.ScaleShape(shape);
  ScaleTensors scales;
  (scheme.arithmetic == Arithmetic::kPaddle ? scales.range : scales.scale) = empty(scale_shape);
  if (!scheme.symmetric) scales.zero_point = empty(scale_shape);
  if (scheme.has_tensor_scale()) scales.tensor_scale = empty({});
  return scales;
}

}  // namespace fakequant::testing

// The emulators have an executable of their own, because qemu and compute-sanitizer cannot run
// under AddressSanitizer. Each executable lists only its own contexts.
int main(int argc, char** argv) {
  ::testing::InitGoogleTest(&argc, argv);
  fakequant::testing::sanitized = argc > 1 && std::string(argv[1]) == "--sanitized";
  const bool emulated = fakequant::testing::Devices().count("wave32") > 0;
  std::string& filter = ::testing::GTEST_FLAG(filter);
  for (const std::string name : fakequant::testing::kContextNames) {
    if ((name.rfind("wave", 0) == 0) == emulated) continue;
    filter += (filter.find('-') == std::string::npos ? "-Functors/" : ":Functors/") + name + ".*";
  }
  return RUN_ALL_TESTS();
}

// QuantTensorFunctor's time in a user's loop, as a multiple of the same arithmetic written by hand.

#include <Eigen/Core>
#include <cstring>

#include "benchmarks/turns.h"

namespace fakequant::bench {
namespace {

constexpr int64_t kCount = 1 << 16;

struct Arrays {
  std::shared_ptr<float> x = Gaussian(kCount), out = Allocate<float>(kCount);
};

template <typename Function>
Call Transform(const Arrays& a, Function function) {
  return [=] { std::transform(a.x.get(), a.x.get() + kCount, a.out.get(), function); };
}

template <typename Function>
Call UnaryExpr(const Arrays& a, Function function) {
  return [=] {
    using Eigen::ArrayXf;
    ArrayXf::Map(a.out.get(), kCount) = ArrayXf::Map(a.x.get(), kCount).unaryExpr(function);
  };
}

// `round` takes x, the range, and the factor from x to its level.
template <typename Round>
void AddRows(const char* format, int round_type, float range, Round round) {
  const LevelOptions options = {Format::Parse(format), round_type, {}};
  const auto low = static_cast<float>(options.format.min());
  const auto high = static_cast<float>(options.format.max());
  const auto by_hand = [=, factor = high * (1 / range)](float x) {
    return std::min(std::max(round(x, range, factor), low), high);
  };
  const QuantTensorFunctor<float> ours(range, options);
  const std::string name = std::string(format) + ", round_type " + std::to_string(round_type);
  const Arrays a;
  AddRow("std::transform  " + name, [=] {
    return Pair{Transform(a, by_hand), Transform(a, ours)};
  });
  AddRow("unaryExpr       " + name, [=] {
    return Pair{UnaryExpr(a, by_hand), UnaryExpr(a, ours)};
  });
}

float RoundToE4m3(float value) {
  uint32_t bits = 0;
  std::memcpy(&bits, &value, sizeof(bits));
  // 1.5 * 2^20 times the value's power of two, from 2^-6 to 2^8.
  bits = std::min(std::max(bits & 0x7f800000U, 121U << 23), 135U << 23) + (41U << 22);
  float magic = 0;
  std::memcpy(&magic, &bits, sizeof(magic));
  return std::copysign((value + magic) - magic, value);
}

void AddAllRows(float range) {
  AddRows("int8", 0, range, [](float x, float, float factor) { return std::rint(x * factor); });
  AddRows("int8", 1, range, [](float x, float limit, float factor) {
    return std::round(std::min(std::max(x, -limit), limit) * factor);
  });
  AddRows("float8_e4m3fn", 0, range,
          [](float x, float, float factor) { return RoundToE4m3(x * factor); });
}

}  // namespace
}  // namespace fakequant::bench

int main(int argc, char** argv) {  // NOLINT(bugprone-exception-escape)
  fakequant::bench::AddAllRows(3);
  fakequant::bench::RunRows(argc, argv);
}

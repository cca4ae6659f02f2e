// The jobs that have loops and kernels of their own, the quotient that those use, and masks.

#include <random>

#include "funcs/math/quotient.h"
#include "tests/cpp/support/suite.h"
#include "tests/cpp/support/usual.h"

namespace fakequant::testing {
namespace {

// A corrected quotient is within 2^-22 of a last place from the true one before it is rounded. So
// it can go wrong only where a * 2^k - odd * b is a small number, for the odd one that is a tie.
TEST(TameQuotient, IsTrueDivisionWhereThatIsHardestToRound) {
  constexpr int64_t kUnit = 1 << 23;
  const int64_t stride = std::getenv("FAKEQUANT_TEST_EVERY_DIVISOR") != nullptr ? 1 : 1021;
  int64_t cases = 0;
  for (int64_t b = 2 * kUnit - 1; b >= kUnit; b -= stride) {
    const int twos = __builtin_ctzll(b);
    const auto odd_part = static_cast<uint64_t>(b >> twos);
    uint64_t inverse = odd_part;
    for (int i = 0; i < 4; ++i) inverse *= 2 - odd_part * inverse;
    const auto divisor = static_cast<float>(b);
    for (int64_t miss = -15; miss <= 15 && twos < 4; miss += 2) {
      for (const int k : {24, 25}) {
        const int64_t period = int64_t{1} << (k - twos);
        for (int64_t tie = (-miss * inverse) % period; tie < 4 * kUnit; tie += period) {
          const int64_t a = (tie * b + miss * (1 << twos)) >> k;
          if (tie < 2 * kUnit || a < kUnit || a >= 2 * kUnit) continue;
          ++cases;
          const float dividend = static_cast<float>(a) / kUnit;
          ASSERT_EQ(host::TameQuotient(dividend, divisor, 1 / divisor), dividend / divisor)
              << a << " / " << b;
        }
      }
    }
  }
  EXPECT_GT(cases, 8 * kUnit / stride);
}

// Scales of every size, and so on both sides of each limit of the tame ones.
CONTEXT_TEST(SlowTiesUnderScalesOfEverySize) {
  constexpr DType kFloat = DType::kFloat32;
  constexpr Randomness kRandom = {5, nullptr, 0, 23};
  const Values marks = {0,   0x1p-140, 0x1p-26, 0x1p-10, 0x3p-10, 0.25,  0.5, 1.5,
                        2.5, 17,       63.5,    126.5,   127.5,   128.5, 464, 1e6};
  std::mt19937_64 random(3);
  for (const char* text : {"int8", "float8_e4m3fn", "int8:rounding=stochastic",
                           "int8:arithmetic=paddle", "float8_e5m2:arithmetic=paddle"}) {
    const Scheme scheme = Scheme::Parse(text);
    for (int exponent = -149; exponent < 128; exponent += sanitized ? 9 : 1) {
      const double mantissa = 1 + std::ldexp(static_cast<double>(random() >> 41), -23);
      const double scale = reference::Fit(std::ldexp(mantissa, exponent), kFloat);
      const bool by_range = scheme.arithmetic == Arithmetic::kPaddle;
      Values ties = {kInf, kNan, reference::Largest(kFloat), 0x1p-149};
      for (const double mark : marks) ties.push_back(mark * scale / (by_range ? 127 : 1));
      const Values x = WithNeighbors(ties, kFloat);
      const Tensor in_place(device, kFloat, ShapeOf(x), x);
      ScaleTensors given;
      (by_range ? given.range : given.scale) = Tensor(device, kFloat, {}, Values{scale});
      device.FakeQuantize(in_place, scheme, given, kRandom, in_place);
      ASSERT_BITS(in_place.Read(),
                  reference::Quantize(x, ShapeOf(x), kFloat, scheme, kRandom, {scale}).values)
          << text << " under " << scale;
    }
  }
}

CONTEXT_TEST(LevelsOfEverySizeAreDividedExactly) {
  constexpr DType kFloat = DType::kFloat32;
  Values levels;
  // Sixteen of a size, so that whole packets lie on each side of each limit.
  for (int i = -149 * 16; i < 100 * 16; ++i) {
    const double level = i % 5 == 0 ? 0 : std::ldexp(1 + (i * i % 997) / 997.0, i / 16);
    levels.push_back(reference::Fit(i % 2 == 0 ? level : -level, kFloat));
  }
  const Tensor range(device, kFloat, {}, Values{1.25});
  for (const float max_range : {127.0F, 0.3F, 0x1.8p40F}) {
    Values expected;
    for (const double level : levels)
      expected.push_back(static_cast<float>(level) * 1.25F / max_range);
    const Tensor in_place(device, kFloat, ShapeOf(levels), levels);
    device.DequantizeLevels(in_place, range, std::nullopt, {}, max_range, in_place);
    EXPECT_BITS(in_place.Read(), expected) << max_range;
  }
}

// As after a ReLU, with whole groups of zeros, and with stretches too small or large to be tame.
Values Activations(int64_t count, DType dtype, uint64_t seed) {
  Values x = RandomValues(count, dtype, seed, seed % 2 == 0 ? Mix::kWild : Mix::kFinite);
  const Values factors = {1, 0, 1, 0x1p-110, 1, 0x1p100, 1};
  for (int64_t i = 0; i < count; ++i) {
    const double value = seed % 3 == 0 && x[i] < 0 ? 0 : x[i];
    const bool is_even = seed % 4 < 2 || !std::isfinite(value);
    x[i] = reference::Fit(is_even ? value : value * factors[i * 7 / count], dtype);
  }
  return x;
}

DTYPE_TEST(SlowUsualJobsMatchTheBaseline) {
  if (dtype == DType::kFloat64) return;
  const Opened baseline = Devices().at("baseline")();
  uint64_t seed = static_cast<int>(dtype);
  for (const UsualJob& job : UsualJobs()) {
    if (++seed % (sanitized ? 5 : 1) != 0) continue;
    const Values x = Activations(ElementCount(job.shape), dtype, seed);
    ASSERT_BITS(RunUsual(device, job, dtype, x, job.shift).Read(),
                RunUsual(*baseline.device, job, dtype, x, 0).Read())
        << job.text << " on " << ::testing::PrintToString(job.shape) << ", seed " << seed;
  }
}

DTYPE_TEST(MaskGivesTheClippedGradient) {
  const Shape shape = {9, 136};
  const Values x = RandomValues(ElementCount(shape), dtype, 2, Mix::kWild);
  const Values gradient = RandomValues(ElementCount(shape), dtype, 3, Mix::kWild);
  for (const char* text : {"int4", "int4:axis=1", "int4:block=32", "uint4:symmetric=false,axis=0",
                           "float4_e2m1fn:arithmetic=paddle", "int4:rounding=stochastic",
                           "int4:rounding=up,block=3x5", "nf4_codebook"}) {
    const Scheme scheme = Scheme::Parse(text);
    const Shape groups = scheme.ScaleShape(shape);
    const Values scale(ElementCount(groups), 0.09375);
    const Values zero_point(scheme.symmetric ? 0 : scale.size(), 5);
    ScaleTensors given;
    (scheme.arithmetic == Arithmetic::kPaddle ? given.range : given.scale) =
        Tensor(device, ScaleTypeOf(dtype), groups, scale);
    if (!scheme.symmetric)
      given.zero_point = Tensor(device, ScaleTypeOf(dtype), groups, zero_point);
    const auto expected = reference::Quantize(x, shape, dtype, scheme, {}, scale, zero_point);
    Values clipped = gradient;
    for (size_t i = 0; i < x.size(); ++i) clipped[i] = expected.inside[i] != 0 ? clipped[i] : 0;
    ASSERT_GT(std::count(expected.inside.begin(), expected.inside.end(), 0), 10) << text;
    for (const int shift : {0, 1}) {
      const Tensor in_place(device, dtype, shape, x);
      const Tensor mask(device, DType::kCode8, shape, shift);
      device.FakeQuantizeMasked(in_place, scheme, given, {}, in_place, mask);
      EXPECT_BITS(in_place.Read(), expected.values) << text;
      EXPECT_BITS(mask.Read(), expected.inside) << text;
      in_place.Write(gradient);
      device.MaskedGradient(in_place, mask, in_place);
      EXPECT_BITS(in_place.Read(), clipped) << text;
    }
  }
}

CONTEXT_TEST(BadMasksAreRefused) {
  const Tensor x(device, DType::kFloat32, {4}, Values(4));
  const Tensor out(device, DType::kFloat32, {4});
  const Tensor other(device, DType::kCode8, {5});
  EXPECT_TRUE(Refuses([&] { device.FakeQuantizeMasked(x, {}, {}, {}, out, other); }, "mask must"));
  EXPECT_TRUE(Refuses([&] { device.MaskedGradient(x, other, out); }, "mask must"));
  EXPECT_TRUE(Refuses([&] { device.FakeQuantizeMasked(x, {}, {}, {}, out, x); }, "mask overlaps"));
  EXPECT_TRUE(Refuses([&] { device.MaskedGradient(x, out, out); }, "mask overlaps"));
  EXPECT_TRUE(out.IsUnwritten());
}

}  // namespace
}  // namespace fakequant::testing

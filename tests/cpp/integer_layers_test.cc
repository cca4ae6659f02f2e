// The arithmetic of integer engines, against formulas that are written out here.

#include <cmath>
#include <random>

#include "tests/cpp/support/suite.h"

namespace fakequant::testing {
namespace {

// As a tensor of 32-bit codes holds them.
Values Unsigned(const std::vector<int32_t>& integers) {
  Values values;
  for (const int32_t each : integers) values.push_back(static_cast<uint32_t>(each));
  return values;
}

CONTEXT_TEST(RequantizingOnEveryAxis) {
  std::mt19937 random(1);
  const auto draw = [&](int64_t count, int most) {
    std::vector<int32_t> drawn(count);
    for (int32_t& each : drawn) each = static_cast<int32_t>(random() % (2 * most)) - most;
    return drawn;
  };
  const Shape shape = {2, 5, 1031};
  const std::vector<int32_t> sums = draw(ElementCount(shape), 40000);
  for (const auto& [axis, plane] : {std::pair{0, 5155}, {1, 1031}, {-1, 1}}) {
    const int64_t channels = shape[(axis + 3) % 3];
    const std::vector<int32_t> bias = draw(channels, 9000);
    // The first makes ties.
    Values scales = {0x1p-8};
    while (scales.size() < bias.size()) scales.push_back(1e-3F * (1.0F + random() % 7));
    for (const auto& grid : {std::optional<CodeGrid>(), {{0.25F, 131}}, {{0.7F, 9, 9, 200}}}) {
      Values expected;
      for (size_t i = 0; i < sums.size(); ++i) {
        const size_t channel = i / plane % channels;
        const auto sum = static_cast<float>(sums[i] + bias[channel]);
        const float unit = 0.5F * static_cast<float>(scales[channel]);
        if (!grid) {
          expected.push_back(sum * unit);
          continue;
        }
        const int code = static_cast<int>(std::rint(sum * (unit / grid->scale))) + grid->zero_point;
        const int level = std::clamp(code, grid->low, grid->high) - grid->zero_point;
        expected.push_back(static_cast<float>(level) * grid->scale);
      }
      const Tensor out(device, DType::kFloat32, shape);
      device.Requantize(Tensor(device, DType::kCode32, shape, Unsigned(sums)), axis,
                        Tensor(device, DType::kCode32, {channels}, Unsigned(bias)),
                        Tensor(device, DType::kFloat32, {channels}, scales), 0.5F, grid, out);
      EXPECT_BITS(out.Read(), expected) << axis;
    }
  }
}

CONTEXT_TEST(RequantizingRefusesBeforeItWrites) {
  const Tensor sums(device, DType::kCode32, {2, 3}), bias(device, DType::kCode32, {3});
  const Tensor scales(device, DType::kFloat32, {3}), out(device, DType::kFloat32, {2, 3});
  const auto refuses = [&](int axis, float scale, CodeGrid grid, const char* part) {
    return Refuses([&] { device.Requantize(sums, axis, bias, scales, scale, grid, out); }, part);
  };
  EXPECT_TRUE(refuses(0, 1, {1}, "bias must have shape (2,)"));
  EXPECT_TRUE(refuses(1, 0, {1}, "input_scale must be positive"));
  EXPECT_TRUE(refuses(1, 1, {1, 256}, "within 0 to 255"));
  EXPECT_TRUE(Refuses([&] { device.Requantize(sums, 1, bias, out.Slice(0, {3}), 1, {}, out); },
                      "overlaps"));
  EXPECT_TRUE(out.IsUnwritten());
}

TEST(IntegerLayers, FoldingKeepsCodesUnlessABiasWouldOverflow) {
  std::vector<int8_t> codes = {3, -64, -128, 5, 100, -7, 9, 9, 9, 9};
  std::vector<float> scales = {0.5F, 0.5F, 0x1p-22F, 1, 1};
  std::vector<int32_t> bias_codes(5);
  std::vector<double> factor = {2, -0.5, 1, 0, 0}, bias = {1.375, -3, 256, 0, 0.75};
  const auto fold = [&] {
    FoldIntoLayer({factor.data(), {5}}, {bias.data(), {5}}, 0.25F,
                  {{codes.data(), {5, 2}}, {scales.data(), {5}}, {bias_codes.data(), {5}}});
  };
  fold();
  const std::vector<int8_t> folded = {3, -64, 127, -5, 25, -2, 0, 0, 0, 0};
  EXPECT_EQ(codes, folded);
  EXPECT_EQ(scales, (std::vector<float>{1, 0.25F, 0x1p-20F, 0x1p-98F, 0x3p-30F}));
  EXPECT_EQ(bias_codes, (std::vector<int32_t>{6, -48, 1 << 30, 0, 1 << 30}));
  factor[0] = -1;
  bias[4] = NAN;
  EXPECT_TRUE(Refuses(fold, "output 4 has a scale or a bias that is not finite"));
  EXPECT_EQ(codes, folded);
}

// Every pair of codes, with no shortcut.
bool AddsAlike(CodeGrid a, CodeGrid b, CodeGrid sum) {
  const auto clamped = [](float code) { return std::clamp(code, 0.0F, 255.0F); };
  const auto zc = static_cast<float>(sum.zero_point);
  for (int order = 0; order < 2; ++order, std::swap(a, b)) {
    const float ra = a.scale / sum.scale, rb = b.scale / sum.scale;
    const auto za = static_cast<float>(a.zero_point), zb = static_cast<float>(b.zero_point);
    for (int pair = 0; pair < 65536; ++pair) {
      const auto x = static_cast<float>(pair >> 8), y = static_cast<float>(pair & 255);
      const float ours = std::rint(((x - za) * a.scale + (y - zb) * b.scale) / sum.scale) + zc;
      const float fused = std::fma(x, ra, std::fma(y, rb, zc - std::fma(ra, za, rb * zb)));
      const float plain = (x * ra + (zc - (ra * za + rb * zb))) + y * rb;
      if (clamped(ours) != clamped(std::rint(fused))) return false;
      if (clamped(ours) != clamped(std::rint(plain))) return false;
    }
  }
  return true;
}

TEST(IntegerLayers, SlowAnAddIsExactOnlyIfEveryPairAgrees) {
  std::mt19937 random(2);
  const auto grid = [&] {
    return CodeGrid{0.01F + 1e-6F * (random() % 40000), static_cast<int>(random() % 256)};
  };
  int exact = 0;
  for (int i = 0; i < 100; ++i) {
    const CodeGrid a = grid(), b = grid(), sum = grid();
    ASSERT_EQ(AddIsExact(a, b, sum), AddsAlike(a, b, sum)) << i;
    exact += AddIsExact(a, b, sum) ? 1 : 0;
  }
  EXPECT_TRUE(exact > 10 && exact < 90) << exact;
}

TEST(IntegerLayers, AMeanIsExactUnlessItCanMeetATie) {
  EXPECT_TRUE(MeanIsExact({0.1F}, 49, {0.1F}));
  EXPECT_FALSE(MeanIsExact({0.1F}, 4, {0.1F}));
  EXPECT_FALSE(MeanIsExact({0.1F}, 49, {0.2F}));
  EXPECT_TRUE(MeanIsExact({0.4F}, 4, {0.3F}));
  EXPECT_TRUE(Refuses([] { MeanIsExact({1}, 0, {1}); }, "count must be at least 1"));
}

}  // namespace
}  // namespace fakequant::testing

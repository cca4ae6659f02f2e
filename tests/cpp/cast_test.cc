// CastFunctor, and the rounding that every other functor shares with it.

#include <algorithm>

#include "tests/cpp/support/suite.h"

namespace fakequant::testing {
namespace {

Values Cast(Device& device, DType dtype, const Values& x, const Format& format,
            const CastOptions& options = {}, int shift = 0) {
  const Tensor out(device, dtype, ShapeOf(x), shift);
  device.Cast(Tensor(device, dtype, ShapeOf(x), x, shift), format, options, out);
  return out.Read();
}

// Codes, the ties between them and the values beside both. Wide formats give a sample.
Values HardValues(const Format& format, DType dtype) {
  const bool integer = format.is_integer();
  const auto value = [&](uint64_t code) {
    return integer ? static_cast<double>(code) : reference::Decode(code, format);
  };
  const uint64_t count = uint64_t{1} << (format.bits() - (format.is_signed() ? 1 : 0));
  Values values = {kNan, kInf, format.max(), 1.5 * format.max(), reference::Largest(dtype)};
  // Strides shorten toward both ends, where subnormals and overflow lie.
  const auto stride = [&](uint64_t code) {
    return count <= 128 ? 1 : 1 + std::min(code, count - code) / 4;
  };
  for (uint64_t code = 0; code < count; code += stride(code)) {
    const double next = code + 1 < count ? value(code + 1) : kNan;
    const double gap = std::isfinite(next) ? next - value(code) : value(code) - value(code - 1);
    values.insert(values.end(), {value(code), value(code) + gap / 2});
  }
  return WithNeighbors(values, dtype);
}

void CheckEveryMode(Device& device, DType dtype, const Format& format) {
  const Values x = HardValues(format, dtype);
  for (int mode = 0; mode <= static_cast<int>(Rounding::kStochastic); ++mode) {
    for (const bool saturate : {true, false}) {
      const CastOptions options = {static_cast<Rounding>(mode), saturate, {99}};
      ASSERT_BITS(Cast(device, dtype, x, format, options),
                  reference::Cast(x, dtype, format, options))
          << format.name() << ", rounding " << mode << ", saturate " << saturate;
      if (!format.has_nan()) break;
    }
  }
}

DTYPE_TEST(CastRoundsTiesAndTheirNeighbors) {
  for (const char* name : {"int4", "float4_e2m1fn", "e3m1b3_ieee"}) {
    CheckEveryMode(device, dtype, Format::Parse(name));
  }
}

DTYPE_TEST(SlowCastOfEveryKindOfFormat) {
  for (const char* name : {"int2",
                           "int8_narrow",
                           "uint8",
                           "int16",
                           "uint16",
                           "float16",
                           "bfloat16",
                           "float8_e4m3fn",
                           "float8_e4m3fnuz",
                           "float8_e4m3b11fnuz",
                           "float8_e5m2",
                           "float8_e5m2fnuz",
                           "float8_e4m3",
                           "float8_e3m4",
                           "float6_e2m3fn",
                           "float6_e3m2fn",
                           "e4m0b7_none",
                           "e4m0b8_fn",
                           "e5m23b15_ieee",
                           "e8m3b128_none"}) {
    CheckEveryMode(device, dtype, Format::Parse(name));
  }
}

DTYPE_TEST(CastOfLengthsAroundEveryVectorWidth) {
  const Format format = Format::Parse("float8_e4m3fn");
  for (const int width : {2, 4, 8, 16, 32, 64, 128}) {
    for (int length = width - 1; length <= width + 1; ++length) {
      const Values x = RandomValues(length, dtype, length, Mix::kWild);
      for (const int shift : {0, 1}) {
        ASSERT_BITS(Cast(device, dtype, x, format, {}, shift),
                    reference::Cast(x, dtype, format, {}))
            << "shift " << shift;
      }
    }
  }
}

DTYPE_TEST(StochasticCastFollowsTheStreamFromAnyOffset) {
  const Values x = RandomValues(136, dtype, 1);
  const Format format = Format::Int(4);
  const uint64_t last = ~uint64_t{0};
  for (const uint64_t offset :
       std::vector<uint64_t>{0, 1, 2, 3, (uint64_t{1} << 34) - 5, last - 6}) {
    for (const int bits : {1, 23}) {
      const CastOptions options = {Rounding::kStochastic, true, {last / 7, nullptr, offset, bits}};
      ASSERT_BITS(Cast(device, dtype, x, format, options, /*shift=*/bits == 1 ? 1 : 0),
                  reference::Cast(x, dtype, format, options))
          << "offset " << offset << ", bits " << bits;
    }
  }
}

CONTEXT_TEST(SeedOnTheDeviceIsReadWhenTheWorkRuns) {
  const Values x = RandomValues(200, DType::kFloat32, 2);
  const Tensor in(device, DType::kFloat32, ShapeOf(x), x);
  const Tensor out(device, DType::kFloat32, ShapeOf(x));
  const Tensor seed(device, DType::kInt64, {}, Values{0});
  const CastOptions options = {Rounding::kStochastic, true, {1, seed.As<uint64_t>().data}};
  const auto step = device.Capture([&] { device.Cast(in, Format::Int(4), options, out); });
  for (const uint64_t value : {5, 6}) {
    seed.Write({static_cast<double>(value)});
    step();
    EXPECT_BITS(out.Read(), reference::Cast(x, DType::kFloat32, Format::Int(4),
                                            {Rounding::kStochastic, true, {value}}));
  }
}

CONTEXT_TEST(CastRoundsOnce) {
  EXPECT_BITS(Cast(device, DType::kFloat64, {1.0625 + 0x1p-40}, Format::Parse("float8_e4m3fn")),
              {1.125});
  EXPECT_BITS(Cast(device, DType::kFloat32, {1 + 0x1p-11, 0x1.8p-24}, Format::Parse("float16")),
              {1, 0x1p-23});
  EXPECT_BITS(Cast(device, DType::kFloat32, {0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5},
                   Format::Parse("float4_e2m1fn")),
              {0, 1, 1, 2, 2, 4, 4});
}

CONTEXT_TEST(CastOverflows) {
  const Format format = Format::Parse("float8_e4m3fn");
  EXPECT_BITS(Cast(device, DType::kFloat32, {470, 500}, format), {448, 448});
  EXPECT_BITS(
      Cast(device, DType::kFloat32, {470, 500}, format, {Rounding::kNearestEven, false, {}}),
      {kNan, kNan});
}

CONTEXT_TEST(SlowStochasticCastIsUnbiased) {
  const Values x(1000000, 0.25);
  const Values out =
      Cast(device, DType::kFloat32, x, Format::Int(8), {Rounding::kStochastic, true, {3}});
  const int64_t ones = std::count(out.begin(), out.end(), 1.0);
  EXPECT_EQ(std::count(out.begin(), out.end(), 0.0), 1000000 - ones);
  EXPECT_NEAR(ones / 1e6, 0.25, 0.002);
}

}  // namespace
}  // namespace fakequant::testing

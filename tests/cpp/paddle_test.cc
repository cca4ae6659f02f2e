// The functors of fakequant/paddle_functors.h.

#include <algorithm>

#include "tests/cpp/support/shapes.h"
#include "tests/cpp/support/suite.h"

namespace fakequant::testing {
namespace {

Tensor Ranges(Device& device, DType dtype, const Values& values) {
  return {device, ScaleTypeOf(dtype), ShapeOf(values), values};
}

std::vector<int64_t> Channels(const Shape& shape, std::optional<int> axis) {
  Scheme scheme;
  scheme.axis = axis;
  return reference::Groups(shape, scheme);
}

Values AbsMax(const Values& x, const std::vector<int64_t>& channels) {
  Values largest(channels.back() + 1);
  for (size_t i = 0; i < x.size(); ++i) {
    if (std::isfinite(x[i])) largest[channels[i]] = std::max(largest[channels[i]], std::abs(x[i]));
  }
  return largest;
}

Values Expected(const Values& x, const Shape& shape, DType dtype, const Values& ranges,
                const AbsMaxQuantOptions& options) {
  const std::vector<int64_t> channels = Channels(shape, options.axis);
  const double max = options.levels.qmax ? *options.levels.qmax : options.levels.format.max();
  Values out(x.size());
  for (size_t i = 0; i < x.size(); ++i) {
    const double range = ranges[channels[i]];
    const double level = reference::Level(x[i], range, options.levels, dtype);
    out[i] = options.dequantize ? reference::LevelValue(level, range, max, dtype) : level;
  }
  return out;
}

Values Clip(Device& device, DType dtype, const Values& x, const Shape& shape, const Values& ranges,
            const AbsMaxQuantOptions& options) {
  const Tensor out(device, dtype, shape);
  device.ClipAndFakeQuant(Tensor(device, dtype, shape, x), Ranges(device, dtype, ranges), options,
                          out);
  return out.Read();
}

DTYPE_TEST(LevelsOfEveryBitLengthAndRoundType) {
  const int widest = dtype == DType::kFloat16 ? 12 : dtype == DType::kBfloat16 ? 9 : 16;
  for (int bits = 2; bits <= 16; ++bits) {
    const double max = Format::Int(bits).max();
    // The first range makes the ties exact.
    for (const double range : {max / 4, double{0.7F}}) {
      Values ties = {kNan, kInf, 0, range};
      for (const double level : {0.0, 1.0, 2.0, std::floor(max / 2), max - 1, max, max + 1}) {
        ties.push_back((level + 0.5) * range / max);
      }
      const Values x = WithNeighbors(ties, dtype);
      for (int choice = 0; choice < (bits <= widest ? 4 : 2); ++choice) {
        const AbsMaxQuantOptions options = {{Format::Int(bits), choice % 2, {}}, {}, choice < 2};
        ASSERT_BITS(Clip(device, dtype, x, ShapeOf(x), {range}, options),
                    Expected(x, ShapeOf(x), dtype, {range}, options))
            << bits << " bits, range " << range << ", choice " << choice;
      }
    }
  }
}

CONTEXT_TEST(TheTwoRoundTypes) {
  const auto levels = [&](int round_type) {
    return Clip(device, DType::kFloat32, {0.5, 2.5, -200, -0.25}, {4}, {127},
                {{Format::Int(8), round_type, {}}, {}, false});
  };
  EXPECT_BITS(levels(0), {0, 2, -128, -0.0});
  EXPECT_BITS(levels(1), {1, 3, -127, -0.0});
}

CONTEXT_TEST(QminIsTheLowestLevel) {
  const auto levels = [&](int round_type, int qmin) {
    return Clip(device, DType::kFloat32, {-200, -5, -2, 200}, {4}, {7},
                {{Format::Int(16), round_type, 7, qmin}, {}, false});
  };
  EXPECT_BITS(levels(0, -3), {-3, -3, -2, 7});
  EXPECT_BITS(levels(1, -3), {-3, -3, -2, 7});
  EXPECT_BITS(levels(0, -100), {-100, -5, -2, 7});
  EXPECT_BITS(levels(1, -100), {-7, -5, -2, 7});
  EXPECT_THROW(levels(0, 1), std::invalid_argument);
}

DTYPE_TEST(ChannelLevelsOnEveryAxis) {
  const Shape shape = {4, 4, 4};
  const Values x = RandomValues(64, dtype, 1, Mix::kWild);
  const Values ranges = {0, 0.375, 0x1p-110, 0x1p127};
  for (const LevelOptions& levels : {LevelOptions{}, LevelOptions{Format::Int(8), 0, 100},
                                     LevelOptions{Format::Parse("float8_e4m3fn"), 1, {}},
                                     LevelOptions{Format::Parse("float8_e5m2"), 0, {}}}) {
    for (int axis = -1; axis < 2; ++axis) {
      for (const bool dequantize : {false, true}) {
        const AbsMaxQuantOptions options = {levels, axis, dequantize};
        ASSERT_BITS(Clip(device, dtype, x, shape, ranges, options),
                    Expected(x, shape, dtype, ranges, options))
            << levels.format.name() << ", axis " << axis << ", dequantize " << dequantize;
      }
    }
  }
}

void CheckAbsMax(Device& device, DType dtype, const Shape& shape, std::optional<int> axis,
                 int shift) {
  SCOPED_TRACE(::testing::PrintToString(shape));
  Values x = RandomValues(ElementCount(shape), dtype, ElementCount(shape));
  for (size_t i = 1; i < x.size(); i += 37) x[i] = i % 2 == 0 ? kNan : -kInf;
  const Values ranges = AbsMax(x, Channels(shape, axis));
  const Tensor in(device, dtype, shape, x, shift);
  const Tensor found(device, ScaleTypeOf(dtype), ShapeOf(ranges));
  device.FindAbsMax(in, axis, found, {});
  ASSERT_BITS(found.Read(), ranges);

  const AbsMaxQuantOptions options = {{Format::Int(8), shift, {}}, axis, x.size() % 2 == 0};
  const Tensor used(device, ScaleTypeOf(dtype), ShapeOf(ranges));
  device.AbsMaxFakeQuant(in, options, in, used);
  ASSERT_BITS(used.Read(), ranges);
  ASSERT_BITS(in.Read(), Expected(x, shape, dtype, ranges, options));
}

DTYPE_TEST(AbsMaxOfLengthsAroundEveryVectorWidth) {
  for (const int width : {2, 4, 8, 16, 32, 64}) {
    for (int length = width - 1; length <= width + 1; ++length) {
      CheckAbsMax(device, dtype, {length}, std::nullopt, 1);
      CheckAbsMax(device, dtype, {2, length}, 0, 0);
      CheckAbsMax(device, dtype, {2, length}, 1, 0);
    }
  }
}

DTYPE_TEST(SlowAbsMaxOfEveryLaunchShape) {
  for (const Geometry& geometry : Geometries()) {
    const Scheme scheme = Scheme::Parse(std::string("int8:") + geometry.groups);
    const bool affordable = dtype == DType::kBfloat16 || ElementCount(geometry.shape) < 30000;
    if (scheme.block.empty() && affordable)
      CheckAbsMax(device, dtype, geometry.shape, scheme.axis, 0);
  }
}

DTYPE_TEST(AbsMaxKeepsNoValueApartFromZero) {
  const double least = reference::Beside(0, dtype, 1);
  const double largest = reference::Largest(dtype);
  const Tensor x(device, dtype, {4, 2}, {kNan, kInf, -0.0, kNan, -least, 0, kInf, -largest});
  const Tensor found(device, ScaleTypeOf(dtype), {4});
  device.FindAbsMax(x, 0, found, {kNan});
  EXPECT_BITS(found.Read(), {kNan, 0, least, largest});
}

DTYPE_TEST(DequantizeLevelsWithOneRangeOrTwo) {
  const Tensor levels(device, dtype, {2, 3}, {-127, 3, 0, 100, -0.0, 64});
  const Tensor out(device, dtype, {2, 3});
  const Values ranges = {0.3F, 5, 1.1F};
  Values once = levels.Read();
  Values twice = once;
  for (size_t i = 0; i < once.size(); ++i) {
    const double product = reference::Fit(once[i] * ranges[i % 3], ScaleTypeOf(dtype));
    once[i] = reference::LevelValue(once[i], ranges[i % 3], 127, dtype);
    twice[i] = reference::LevelValue(product, 0.9F, 127 * 127, dtype);
  }
  device.DequantizeLevels(levels, Ranges(device, dtype, ranges), 1, {}, 127, out);
  EXPECT_BITS(out.Read(), once);
  device.DequantizeLevels(levels, Ranges(device, dtype, ranges), 1, Ranges(device, dtype, {0.9F}),
                          127 * 127, out);
  EXPECT_BITS(out.Read(), twice);
}

DTYPE_TEST(MovingAverageFollowsItsRecurrence) {
  const auto fit = [&](double value) { return reference::Fit(value, ScaleTypeOf(dtype)); };
  const auto zeros = [&] { return Ranges(device, dtype, {0, 0}); };
  const AverageTensors average = {zeros(), zeros(), zeros()};
  Values accum(2), state(2), range(2);
  for (const Values& abs_max : {Values{1, kNan}, {0.25, 3}, {kNan, 7}, {2, 0}}) {
    device.FindMovingAverageAbsMax(dtype, Ranges(device, dtype, abs_max), average, 0.9, average);
    for (size_t i = 0; i < 2; ++i) {
      if (std::isnan(abs_max[i])) continue;
      state[i] = fit(fit(fit(0.9) * state[i]) + 1);
      accum[i] = fit(fit(fit(0.9) * accum[i]) + abs_max[i]);
      range[i] = fit(accum[i] / state[i]);
    }
    EXPECT_BITS(average.accum.Read(), accum);
    EXPECT_BITS(average.state.Read(), state);
    EXPECT_BITS(average.range->Read(), range);
  }
}

DTYPE_TEST(RangeIsTheMaximumOfItsWindow) {
  const DType type = ScaleTypeOf(dtype);
  const WindowTensors state = {Tensor(device, type, {3, 2}), Ranges(device, dtype, {0, 0})};
  const std::vector<Values> batches = {{5, 1}, {2, 2}, {3, 3}, {1, 4}, {1, kNan}, {0.5, 1}, {9, 1}};
  const std::vector<Values> ranges = {{5, 1}, {5, 2}, {5, 3}, {3, 4}, {3, 4}, {1, 4}, {9, 2}};
  for (size_t i = 0; i < batches.size(); ++i) {
    const Tensor iteration(device, DType::kInt64, {1}, Values{static_cast<double>(i)});
    const WindowTensors last = {i == 0 ? OptionalTensor() : state.window, state.range};
    device.FindRangeAbsMax(dtype, Ranges(device, dtype, batches[i]), last, iteration, state);
    EXPECT_BITS(state.range.Read(), ranges[i]) << "iteration " << i;
  }
  EXPECT_BITS(state.window->Read(), {9, 1, 1, 2, 0.5, 1});
}

// On a GPU it is one graph, so the capture fails if any part waits for the device.
CONTEXT_TEST(SlowCapturedStepSeesNewInput) {
  constexpr DType kFloat = DType::kFloat32;
  const Shape shape = {3, 16384};
  const auto zero = [&] { return Ranges(device, kFloat, {0}); };
  const Tensor x(device, kFloat, shape);
  const Tensor out(device, kFloat, shape);
  const Tensor blocks(device, kFloat, shape);
  const Tensor abs_max = zero();
  const Tensor iteration(device, DType::kInt64, {1}, Values{0});
  const AverageTensors average = {zero(), zero(), zero()};
  const WindowTensors window = {Ranges(device, kFloat, {0}), zero()};
  const Scheme nvfp4 = Scheme::Parse("nvfp4");
  const auto step = device.Capture([&] {
    device.FindAbsMax(x, std::nullopt, abs_max, {kNan});
    device.FindMovingAverageAbsMax(kFloat, abs_max, average, 0, average);
    device.FindRangeAbsMax(kFloat, *average.range, window, iteration, window);
    device.ClipAndFakeQuant(x, window.range, {}, out);
    device.FakeQuantize(x, nvfp4, {}, {}, blocks);
  });
  EXPECT_TRUE(out.IsUnwritten());
  for (const double largest : {4096, 2048}) {
    Values values = RandomValues(ElementCount(shape), kFloat, static_cast<uint64_t>(largest));
    values[777] = largest;
    x.Write(values);
    step();
    EXPECT_BITS(out.Read(), Expected(values, shape, kFloat, {largest}, {}));
    EXPECT_BITS(blocks.Read(), reference::Quantize(values, shape, kFloat, nvfp4).values);
  }
}

TEST(QuantTensorFunctor, GivesTheLevelOfOneValue) {
  const LevelOptions to_even = {Format::Int(8), 0, {}};
  EXPECT_EQ(QuantTensorFunctor<float>(127, to_even)(2.5F), 2);
  EXPECT_EQ(QuantTensorFunctor<float>(127, {})(2.5F), 3);
  EXPECT_EQ(QuantTensorFunctor<double>(127, to_even)(-200), -128);
  // 2.5 becomes 3 in each.
  EXPECT_EQ(QuantTensorFunctor<float16>(127, {})({0x4100}).bits, 0x4200);
  EXPECT_EQ(QuantTensorFunctor<bfloat16>(127, {})({0x4020}).bits, 0x4040);
  EXPECT_TRUE(Refuses([] { QuantTensorFunctor<float>(-1, {}); }, "range"));
}

TEST(CheckLevelOptions, KnowsWhichLevelsADtypeHolds) {
  const LevelOptions wide = {Format::Int(12), 1, {}};
  EXPECT_NO_THROW(CheckLevelOptions<bfloat16>(wide, /*stores_levels=*/false));
  EXPECT_NO_THROW(CheckLevelOptions<float16>(wide, /*stores_levels=*/true));
  EXPECT_TRUE(Refuses([&] { CheckLevelOptions<bfloat16>(wide, true); }, "every level"));
}

}  // namespace
}  // namespace fakequant::testing

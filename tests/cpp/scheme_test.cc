// FakeQuantizeFunctor, ClippedGradientFunctor, QuantizeFunctor and DequantizeFunctor, against the
// reference and against the baseline instruction set.

#include <random>

#include "tests/cpp/support/shapes.h"
#include "tests/cpp/support/suite.h"

namespace fakequant::testing {
namespace {

constexpr Randomness kRandom = {0x123456789abcdef, nullptr, 6, 23};

// Each takes a geometry's options after it.
const std::vector<std::string> kSchemes = {
    "int8:",
    "uint4:symmetric=false,",
    "int4:arithmetic=reciprocal,scale_format=bfloat16,",
    "float8_e4m3fn:arithmetic=paddle,",
    "float4_e2m1fn:scale_format=float8_e8m0fnu,",
    "float4_e2m1fn:scale_format=float8_e4m3fn,",
    "int8:symmetric=false,scale_rule=nudge,scale_format=float16,",
    "uint8:",
    "int12:arithmetic=paddle,",
    "float8_e5m2fnuz:scale_format=float8_e8m0fnu,scale_rule=rceil,",
    "int8:scale_format=float8_e8m0fnu,scale_rule=even,",
    "float6_e3m2fn:scale_format=float8_e8m0fnu,scale_rule=ceil,",
    "e5m14b15_ieee:",
    "int4:scale_rule=full,",
    "int4:scale_rule=signed,scale_format=float16,",
    "float4_e2m1fn:scale_rule=signed,",
    "nf4_codebook:arithmetic=reciprocal,",
    "iq4_nl_codebook:scale_rule=signed,scale_format=float16,",
    "codebook(0.5,1,4):scale_format=float8_e8m0fnu,",
    "codebook(-3,0,0.25,0.5,2):scale_format=float8_e4m3fn,",
    "binary:",
    "ternary:scale_format=bfloat16,",
};

void CheckAgainstReference(Device& device, DType dtype, const Shape& shape, const Scheme& scheme) {
  SCOPED_TRACE(scheme.ToString());
  const Values x = RandomValues(ElementCount(shape), dtype, 7);
  const reference::Quantized expected = reference::Quantize(x, shape, dtype, scheme, kRandom);
  const Tensor in(device, dtype, shape, x);
  const Tensor out(device, dtype, shape);
  device.FakeQuantize(in, scheme, {}, kRandom, out);
  ASSERT_BITS(out.Read(), expected.values);

  const Tensor codes(device, CodeTypeOf(scheme.format), shape);
  const ScaleTensors used = EmptyScales(device, dtype, shape, scheme);
  device.Quantize(in, scheme, {}, kRandom, codes, used);
  EXPECT_BITS(codes.Read(), expected.codes);
  EXPECT_BITS((used.scale ? used.scale : used.range)->Read(), expected.scale);
  if (used.zero_point) {
    EXPECT_EQ(used.zero_point->Read(), expected.zero_point);
  }
  if (used.tensor_scale) {
    EXPECT_BITS(used.tensor_scale->Read(), {expected.tensor_scale});
  }
  // Not by bits: an integer code has no sign of zero, which Paddle's arithmetic keeps.
  const Tensor restored(device, dtype, shape);
  device.Dequantize(codes, scheme, used, restored);
  EXPECT_EQ(restored.Read(), expected.values);
}

DTYPE_TEST(ComputedScalesOfEveryKind) {
  for (const std::string& head : kSchemes) {
    CheckAgainstReference(device, dtype, {3, 40}, Scheme::Parse(head + "block=16"));
  }
}

DTYPE_TEST(EveryGranularity) {
  for (const char* groups :
       {"", "axis=0", "axis=1", "axis=-1", "block=-1", "block=3", "axis=1,block=2", "block=2x3"}) {
    CheckAgainstReference(device, dtype, {2, 5, 8}, Scheme::Parse(std::string("int8:") + groups));
  }
}

DTYPE_TEST(GivenScalesAtTiesInEveryMode) {
  Values ties = {kNan, kInf, 0, 1e30};
  for (int level = 0; level < 10; ++level) ties.push_back((level + 0.5) * 0.75);
  const Values x = WithNeighbors(ties, dtype);
  const Values gradient = RandomValues(ShapeOf(x)[0], dtype, 3);
  const Tensor in(device, dtype, ShapeOf(x), x);
  const Tensor out(device, dtype, ShapeOf(x));
  for (const char* text : {"int4", "int4:arithmetic=reciprocal", "uint4:symmetric=false"}) {
    Scheme scheme = Scheme::Parse(text);
    const Values zero_point = scheme.symmetric ? Values{} : Values{7};
    ScaleTensors given = {Tensor(device, ScaleTypeOf(dtype), {}, Values{0.75})};
    if (!scheme.symmetric) given.zero_point = Tensor(device, ScaleTypeOf(dtype), {}, zero_point);
    for (int mode = 0; mode <= static_cast<int>(Rounding::kStochastic); ++mode) {
      scheme.rounding = static_cast<Rounding>(mode);
      SCOPED_TRACE(scheme.ToString());
      const auto expected =
          reference::Quantize(x, ShapeOf(x), dtype, scheme, kRandom, {0.75}, zero_point);
      device.FakeQuantize(in, scheme, given, kRandom, out);
      EXPECT_BITS(out.Read(), expected.values);

      Values clipped = gradient;
      for (size_t i = 0; i < x.size(); ++i) clipped[i] = expected.inside[i] != 0 ? clipped[i] : 0;
      device.ClippedGradient(in, Tensor(device, dtype, ShapeOf(x), gradient), scheme, given,
                             kRandom, out);
      EXPECT_BITS(out.Read(), clipped);
    }
  }
}

DTYPE_TEST(CodeBooksAtTiesInEveryMode) {
  for (const char* text :
       {"nf4_codebook", "iq4_nl_codebook", "codebook(-1,1)", "codebook(1,2,8)"}) {
    Scheme scheme = Scheme::Parse(text);
    const std::vector<float> table = scheme.format.values();
    // Every value, middle and edge.
    Values marks = {kNan, kInf, 0};
    for (size_t i = 1; i < table.size(); ++i) {
      const double half = (double{table[i]} - table[i - 1]) / 2;
      for (int step = -1; step <= 3; ++step) marks.push_back(table[i - 1] + step * half);
    }
    const Values x = WithNeighbors(marks, dtype);
    const Tensor in(device, dtype, ShapeOf(x), x);
    const Tensor ones(device, dtype, ShapeOf(x), Values(x.size(), 1));
    const Tensor out(device, dtype, ShapeOf(x));
    const ScaleTensors given = {Tensor(device, ScaleTypeOf(dtype), {}, Values{1})};
    for (int mode = 0; mode <= static_cast<int>(Rounding::kStochastic); ++mode) {
      scheme.rounding = static_cast<Rounding>(mode);
      SCOPED_TRACE(scheme);
      const auto expected = reference::Quantize(x, ShapeOf(x), dtype, scheme, kRandom, {1});
      device.FakeQuantize(in, scheme, given, kRandom, out);
      EXPECT_BITS(out.Read(), expected.values);
      device.Cast(in, scheme.format, {scheme.rounding, true, kRandom}, out);
      EXPECT_BITS(out.Read(), expected.values);
      device.ClippedGradient(in, ones, scheme, given, kRandom, out);
      EXPECT_BITS(out.Read(), expected.inside);
    }
  }
}

DTYPE_TEST(SignedScalesAndZeros) {
  const auto rounded = [&](const char* text, const Values& x, const ScaleTensors& given = {}) {
    const Tensor in_place(device, dtype, ShapeOf(x), x);
    device.FakeQuantize(in_place, Scheme::Parse(text), given, {}, in_place);
    return in_place.Read();
  };
  // The farthest value is exact on either side. Of two as far, the negative one is.
  EXPECT_BITS(rounded("q4_0:block=2", {8, -7.25, -8, 7.25, 8, -8}), {8, -7, -8, 7, 7, -8});
  EXPECT_EQ(rounded("iq4_nl:block=2", {0, 0, 127, 0}), (Values{0, 0, 127, -1}));
  EXPECT_EQ(rounded("binary:block=2", {0, 0, 3, -1}), (Values{0, 0, 2, -2}));
  const Tensor scales(device, ScaleTypeOf(dtype), {2}, Values{-0.5, 0});
  EXPECT_EQ(rounded("q4_0:block=2", {9, -9, 1, 0}, {scales}), (Values{4, -3.5, 0, 0}));
  const Tensor range(device, ScaleTypeOf(dtype), {1}, Values{7.5});
  EXPECT_EQ(rounded("q4_0", {7.5, -7.5}, {{}, range}), (Values{7, -8}));
}

DTYPE_TEST(MeansOfEveryGranularity) {
  const Shape shape = {2, 37, 20};
  const Values x = RandomValues(ElementCount(shape), dtype, 5, Mix::kWild);
  for (const char* groups : {"", "axis=1", "axis=-1", "block=3", "axis=1,block=35", "block=33x7"}) {
    const Scheme scheme = Scheme::Parse(std::string("binary:") + groups);
    const Tensor in_place(device, dtype, shape, x);
    device.FakeQuantize(in_place, scheme, {}, {}, in_place);
    EXPECT_BITS(in_place.Read(), reference::Quantize(x, shape, dtype, scheme).values) << scheme;
  }
}

CONTEXT_TEST(SlowMeansOfLongGroups) {
  const int before = GetNumThreads();
  SetNumThreads(3);
  for (const char* text : {"ternary", "ternary:axis=1"}) {
    CheckAgainstReference(device, DType::kFloat64, {device.is_gpu() ? 2100 : 16000, 17},
                          Scheme::Parse(text));
  }
  SetNumThreads(before);
}

DTYPE_TEST(RangeStandsForTheLargestMagnitude) {
  const Values x = RandomValues(50, dtype, 4);
  const Tensor out(device, dtype, {50});
  const Scheme scheme = Scheme::Parse("int4");
  device.FakeQuantize(Tensor(device, dtype, {50}, x), scheme,
                      {{}, Tensor(device, ScaleTypeOf(dtype), {}, Values{0.875})}, {}, out);
  EXPECT_BITS(out.Read(), reference::Quantize(x, {50}, dtype, scheme, {}, {0.125}).values);
}

// Under a sanitizer of real kernels, the largest shapes would take minutes.
bool IsAffordable(const Geometry& geometry, DType dtype) {
  return !sanitized || dtype == DType::kFloat32 || ElementCount(geometry.shape) < 30000;
}

DTYPE_TEST(SlowEveryLaunchShapeMatchesTheReference) {
  size_t turn = static_cast<size_t>(dtype);
  for (const Geometry& geometry : Geometries()) {
    if (!IsAffordable(geometry, dtype)) continue;
    const Shape& shape = geometry.shape;
    const Scheme scheme = Scheme::Parse(kSchemes[turn++ % 2] + geometry.groups);
    const Values x = RandomValues(ElementCount(shape), dtype, turn, Mix::kFinite);
    const Tensor in_place(device, dtype, shape, x);
    device.FakeQuantize(in_place, scheme, {}, {}, in_place);
    ASSERT_BITS(in_place.Read(), reference::Quantize(x, shape, dtype, scheme).values)
        << scheme.ToString() << " on " << ::testing::PrintToString(shape);
  }
}

struct Trial {
  DType dtype;
  Shape shape;
  Scheme scheme;
  Values x;
  // 0: values; 1: codes and back; 2: codes, then a gradient with their scales.
  int functors;
  int in_shift, out_shift;
  Randomness random;
};

// Every output, one after another.
Values Outputs(Device& device, const Trial& trial) {
  const auto& [dtype, shape, scheme, x, functors, in_shift, out_shift, random] = trial;
  const Tensor in(device, dtype, shape, x, in_shift);
  const Tensor out(device, dtype, shape, out_shift);
  if (functors == 0) {
    device.FakeQuantize(in, scheme, {}, random, out);
    return out.Read();
  }
  const Tensor codes(device, CodeTypeOf(scheme.format), shape, out_shift);
  const ScaleTensors used = EmptyScales(device, dtype, shape, scheme);
  device.Quantize(in, scheme, {}, random, codes, used);
  if (functors == 1) {
    device.Dequantize(codes, scheme, used, out);
  } else {
    device.ClippedGradient(in, in, scheme, used, random, out);
  }
  Values all = out.Read();
  for (const OptionalTensor& tensor :
       {OptionalTensor(codes), used.scale, used.range, used.zero_point, used.tensor_scale}) {
    const Values values = tensor ? tensor->Read() : Values();
    all.insert(all.end(), values.begin(), values.end());
  }
  return all;
}

Trial DrawTrial(std::mt19937_64& random, DType dtype, const Geometry& geometry) {
  const auto below = [&](size_t limit) { return static_cast<int>(random() % limit); };
  Scheme scheme = Scheme::Parse(kSchemes[below(kSchemes.size())] + geometry.groups);
  const int mode = below(12);
  scheme.rounding = mode < 7   ? static_cast<Rounding>(mode)
                    : mode < 9 ? Rounding::kStochastic
                               : Rounding::kNearestEven;
  const int functors = std::max(below(4) - 1, 0);
  // The CPU refuses what a GPU marks with NaN.
  const Mix mix = functors == 0 && below(2) == 0 ? Mix::kWild : Mix::kFinite;
  return {dtype,
          geometry.shape,
          scheme,
          RandomValues(ElementCount(geometry.shape), dtype, random(), mix),
          functors,
          below(8) == 0 ? 1 + below(3) : 0,
          below(8) == 0 ? 1 : 0,
          {random(), nullptr, random(), 1 + below(23)}};
}

void CheckTrial(Device& device, const Trial& trial) {
  const Opened baseline = Devices().at("baseline")();
  // Aligned there, so that this compares something on the baseline itself.
  Trial aligned = trial;
  aligned.in_shift = aligned.out_shift = 0;
  EXPECT_BITS(Outputs(device, trial), Outputs(*baseline.device, aligned))
      << trial.scheme.ToString() << " on " << ::testing::PrintToString(trial.shape) << ", functors "
      << trial.functors << ", shifts " << trial.in_shift << trial.out_shift;
}

DTYPE_TEST(SlowEveryLaunchShapeMatchesTheBaseline) {
  std::mt19937_64 random(static_cast<int>(dtype));
  for (const Geometry& geometry : Geometries()) {
    if (!IsAffordable(geometry, dtype)) continue;
    const int trials = sanitized || ElementCount(geometry.shape) > 30000 ? 1 : 4;
    for (int i = 0; i < trials; ++i) CheckTrial(device, DrawTrial(random, dtype, geometry));
  }
}

DTYPE_TEST(SlowRandomShapesMatchTheBaseline) {
  std::mt19937_64 random(10 + static_cast<int>(dtype));
  const auto length = [&](int most) -> int64_t {
    const auto drawn = static_cast<int64_t>(1 + random() % most);
    return random() % 2 == 0 ? drawn : (drawn + 7) / 8 * 8;
  };
  for (int i = 0; i < (sanitized ? 10 : 100); ++i) {
    const std::string axis = "axis=" + std::to_string(random() % 3);
    const std::string block = "block=" + std::to_string(length(40));
    const std::string choices[] = {axis, block, std::string(axis).append(",").append(block),
                                   block + "x" + std::to_string(length(40))};
    const Shape shape = {static_cast<int64_t>(1 + random() % 4), length(40), length(90)};
    CheckTrial(device, DrawTrial(random, dtype, {shape, choices[random() % 4].c_str()}));
  }
}

}  // namespace
}  // namespace fakequant::testing

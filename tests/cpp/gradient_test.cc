// LearnedGradientFunctor, and FakeQuantizeFunctor's keep_non_finite.

#include <algorithm>
#include <random>

#include "tests/cpp/support/shapes.h"
#include "tests/cpp/support/suite.h"

namespace fakequant::testing {
namespace {

constexpr Randomness kRandom = {0xfedcba987654321, nullptr, 3, 23};

struct Problem {
  DType dtype;
  Shape shape;
  Scheme scheme;
  Values x, upstream;
  // One for each group. `zero_point` is empty if the scheme is symmetric.
  Values scale, zero_point = {};
  bool by_range = false;
  Estimator estimator = Estimator::kClipped;
  int shift = 0;
};

struct Gradients {
  Values x, scale, zero_point;
};

Gradients Learned(Device& device, const Problem& p) {
  const DType wide = ScaleTypeOf(p.dtype);
  const Shape groups = p.scheme.ScaleShape(p.shape);
  ScaleTensors given;
  ScaleTensors grads;
  const Tensor scale_grad(device, wide, groups);
  (p.by_range ? given.range : given.scale) = Tensor(device, wide, groups, p.scale);
  (p.by_range ? grads.range : grads.scale) = scale_grad;
  if (!p.scheme.symmetric) {
    given.zero_point = Tensor(device, wide, groups, p.zero_point);
    grads.zero_point = Tensor(device, wide, groups);
  }
  const Tensor x_grad(device, p.dtype, p.shape);
  device.LearnedGradient(Tensor(device, p.dtype, p.shape, p.x),
                         Tensor(device, p.dtype, p.shape, p.upstream, p.shift), p.scheme, given,
                         kRandom, p.estimator, x_grad, grads);
  return {x_grad.Read(), scale_grad.Read(), grads.zero_point ? grads.zero_point->Read() : Values()};
}

// Sums are in double. `spread` receives each scale's sum of magnitudes, which bounds its error.
Gradients Expected(const Problem& p, const reference::Quantized& forward, Values& spread) {
  const std::vector<int64_t> groups = reference::Groups(p.shape, p.scheme);
  const double steps = p.by_range ? p.scheme.format.max() : 1;
  Gradients expected = {p.upstream, Values(p.scale.size()), Values(p.zero_point.size())};
  spread = expected.scale;
  for (size_t i = 0; i < p.x.size(); ++i) {
    if (std::isnan(p.x[i])) continue;
    const double term = p.upstream[i] * forward.slopes[i] / steps;
    expected.scale[groups[i]] += term;
    spread[groups[i]] += std::abs(term);
    if (forward.inside[i] != 0) continue;
    if (p.estimator == Estimator::kClipped) expected.x[i] = 0;
    if (!p.scheme.symmetric) expected.zero_point[groups[i]] -= p.upstream[i] * p.scale[groups[i]];
  }
  return expected;
}

reference::Quantized Forward(const Problem& p, const Values& scale) {
  return reference::Quantize(p.x, p.shape, p.dtype, p.scheme, kRandom, scale, p.zero_point);
}

void ExpectNear(Device& device, const Problem& p, const reference::Quantized& forward) {
  SCOPED_TRACE(p.scheme.ToString());
  Values spread;
  const Gradients expected = Expected(p, forward, spread);
  const Gradients actual = Learned(device, p);
  EXPECT_BITS(actual.x, expected.x);
  const double tolerance = p.dtype == DType::kFloat64 ? 0x1p-49 : 0x1p-20;
  for (size_t i = 0; i < spread.size(); ++i) {
    EXPECT_NEAR(actual.scale[i], expected.scale[i], spread[i] * tolerance + 1e-40) << i;
  }
  // The upstream gradients and the scales have so few bits that these sums are exact.
  EXPECT_EQ(actual.zero_point, expected.zero_point);
}

Values WholeNumbers(int64_t count, int low, int high, uint64_t seed) {
  std::mt19937_64 random(seed);
  Values values(count);
  for (double& value : values) value = low + static_cast<int>(random() % (high - low + 1));
  return values;
}

Values Times(Values values, double factor) {
  for (double& value : values) value *= factor;
  return values;
}

// Scales are 1 to 3 quarters, so that a good part of x is clamped.
Problem RandomProblem(DType dtype, const Shape& shape, const std::string& text, Mix mix) {
  const Scheme scheme = Scheme::Parse(text);
  const int64_t size = ElementCount(shape);
  const int64_t groups = ElementCount(scheme.ScaleShape(shape));
  return {dtype,
          shape,
          scheme,
          RandomValues(size, dtype, 1, mix),
          WholeNumbers(size, -3, 3, 2),
          Times(WholeNumbers(groups, 1, 3, 3), 0.25),
          scheme.symmetric ? Values() : WholeNumbers(groups, 0, 7, 4)};
}

// Every product and sum is exact, so that one missing or misplaced term shows in any group.
Problem ExactProblem(DType dtype, const Shape& shape, const std::string& text) {
  Problem p = RandomProblem(dtype, shape, text, Mix::kFinite);
  p.x = Times(WholeNumbers(ElementCount(shape), -40, 40, 5), 0.125);
  for (double& scale : p.scale) scale = scale == 0.75 ? 1 : scale;
  return p;
}

DTYPE_TEST(LearnedGradientOfSingleValues) {
  Problem p = {dtype,
               {6},
               Scheme::Parse("int4:axis=0,symmetric=false"),
               {0.25, 7.25, 7.75, -kInf, kNan, 9},
               {1, 1, 1, 1, kInf, 2},
               {1, 1, 1, 1, 1, 0.5},
               {0, 0, 0, 0, 0, 3}};
  const Gradients clipped = Learned(device, p);
  EXPECT_BITS(clipped.x, {1, 1, 0, 0, kInf, 0});
  EXPECT_BITS(clipped.scale, {-0.25, -0.25, 7, -8, 0, 8});
  EXPECT_BITS(clipped.zero_point, {0, 0, -1, -1, 0, -1});

  p.estimator = Estimator::kIdentity;
  const Gradients copied = Learned(device, p);
  EXPECT_BITS(copied.x, p.upstream);
  EXPECT_BITS(copied.scale, clipped.scale);
  EXPECT_BITS(copied.zero_point, clipped.zero_point);
}

DTYPE_TEST(LearnedGradientOutgrowsTheDtypeAndShowsOverflow) {
  Problem p = {dtype, {300}, Scheme::Parse("int8"), Values(300, 512), Values(300, 1024), {1}};
  EXPECT_BITS(Learned(device, p).scale, {300 * 1024 * 127});
  p.upstream[299] = kInf;
  EXPECT_BITS(Learned(device, p).scale, {kInf});
}

DTYPE_TEST(LearnedScaleOfEveryKind) {
  for (const char* head :
       {"int4:", "int3:arithmetic=reciprocal,", "uint3:symmetric=false,", "float4_e2m1fn:",
        "int4:symmetric=false,arithmetic=reciprocal,", "float6_e2m3fn:arithmetic=reciprocal,",
        "e5m14b15_ieee:", "int4:rounding=stochastic,", "float4_e2m1fn:rounding=stochastic,",
        "uint3:symmetric=false,rounding=up,", "nf4_codebook:", "binary:rounding=stochastic,"}) {
    for (const char* groups : {"block=48", "axis=1"}) {
      const Problem p = RandomProblem(dtype, {5, 72}, std::string(head) + groups, Mix::kWild);
      ExpectNear(device, p, Forward(p, p.scale));
    }
  }
}

DTYPE_TEST(LearnedScaleWithASign) {
  Problem p = RandomProblem(dtype, {3, 64}, "q4_0", Mix::kFinite);
  p.scale = {0.25, -0.25, -0.5, 0, 0.75, -0.75};
  ExpectNear(device, p, Forward(p, p.scale));
  // 7.5 steps make a range, so the clamped value adds 7 / 7.5 of its gradient.
  p = {dtype, {2}, Scheme::Parse("int4:scale_rule=full"), {20, 1}, {15, 1}, {7.5}, {}, true};
  EXPECT_BITS(Learned(device, p).scale, {14});
}

DTYPE_TEST(LearnedRangeOfEveryKind) {
  Problem p = RandomProblem(dtype, {3, 64}, "int4:axis=0", Mix::kFinite);
  const Values scale = p.scale;
  p.by_range = true;
  p.scale = Times(scale, 7);
  ExpectNear(device, p, Forward(p, scale));
  p.scheme = Scheme::Parse("int4:axis=0,arithmetic=paddle");
  ExpectNear(device, p, Forward(p, p.scale));

  // With each block's abs-max as its range, the step is the computed one.
  for (const char* text : {"mxfp4", "nvfp4", "int4:block=8,scale_format=bfloat16"}) {
    p.scheme = Scheme::Parse(text);
    const std::vector<int64_t> groups = reference::Groups(p.shape, p.scheme);
    p.scale = Values(groups.back() + 1);
    for (size_t i = 0; i < p.x.size(); ++i) {
      p.scale[groups[i]] = std::max(p.scale[groups[i]], std::abs(p.x[i]));
    }
    ExpectNear(device, p, Forward(p, {}));
  }
}

void CheckSums(Device& device, DType dtype, const Shape& shape, const std::string& groups,
               size_t turn) {
  const char* const heads[] = {"int4:", "uint3:symmetric=false,", "int4:rounding=stochastic,"};
  const std::string text = heads[turn % 3] + groups;
  SCOPED_TRACE(text + " on " + ::testing::PrintToString(shape));
  const Problem exact = ExactProblem(dtype, shape, text);
  Values spread;
  const Gradients expected = Expected(exact, Forward(exact, exact.scale), spread);
  const Gradients actual = Learned(device, exact);
  EXPECT_BITS(actual.x, expected.x);
  EXPECT_BITS(actual.scale, expected.scale);
  EXPECT_BITS(actual.zero_point, expected.zero_point);

  // These sums round, so any other order would give other bits.
  Problem rounding = RandomProblem(dtype, shape, text, Mix::kFinite);
  rounding.upstream = RandomValues(ElementCount(shape), dtype, 6);
  const Gradients baseline = Learned(*Devices().at("baseline")().device, rounding);
  rounding.shift = turn % 4 == 0 ? 1 : 0;
  const Gradients ours = Learned(device, rounding);
  EXPECT_BITS(ours.scale, baseline.scale);
  EXPECT_BITS(ours.zero_point, baseline.zero_point);
}

DTYPE_TEST(LearnedSumsOfEveryGranularity) {
  size_t turn = static_cast<size_t>(dtype);
  for (const char* groups : {"", "axis=0", "axis=1", "axis=-1", "block=-1", "block=3", "block=8",
                             "axis=1,block=2", "block=2x3"}) {
    CheckSums(device, dtype, {2, 5, 16}, groups, turn++);
  }
}

DTYPE_TEST(SlowLearnedSumsOfEveryLaunchShape) {
  std::vector<Geometry> geometries = Geometries();
  // Joined rows with a short last chunk, bands and runs whose last has empty chunks, and a run of a
  // power of two that is cut between threads.
  geometries.insert(geometries.end(), {{{2053, 8}, "axis=1"},
                                       {{2, 1100, 6}, "block=600x2"},
                                       {{2, 210, 40}, "axis=1,block=200"},
                                       {{3, 2056}, "block=2048"},
                                       {{2, 3008}, "block=3000"},
                                       {{131072}, ""}});
  size_t turn = static_cast<size_t>(dtype);
  for (const Geometry& geometry : geometries) {
    ++turn;
    // The order of sums is the same for every dtype, so one is enough for the largest.
    if (dtype != DType::kFloat32 && ElementCount(geometry.shape) > 30000) continue;
    CheckSums(device, dtype, geometry.shape, geometry.groups, turn);
  }
}

TEST(LearnedGradient, SlowAnyThreadCountGivesTheSameBits) {
  const int before = GetNumThreads();
  const Opened cpu = Devices().at(CPUContext().isa())();
  for (const char* text : {"int4", "int4:axis=0", "uint3:axis=1,symmetric=false"}) {
    Problem p = RandomProblem(DType::kFloat32, {701, 600}, text, Mix::kFinite);
    p.upstream = RandomValues(ElementCount(p.shape), p.dtype, 6);
    SetNumThreads(1);
    const Gradients alone = Learned(*cpu.device, p);
    SetNumThreads(3);
    const Gradients shared = Learned(*cpu.device, p);
    EXPECT_BITS(shared.x, alone.x);
    EXPECT_BITS(shared.scale, alone.scale);
    EXPECT_BITS(shared.zero_point, alone.zero_point);
  }
  SetNumThreads(before);
}

CONTEXT_TEST(LearnedGradientInPlaceAndCaptured) {
  constexpr DType kFloat = DType::kFloat32;
  Problem p = ExactProblem(kFloat, {3, 1500}, "uint3:symmetric=false");
  const Tensor x(device, kFloat, p.shape, p.x);
  const Tensor gradient(device, kFloat, p.shape);
  const Tensor scale(device, kFloat, {});
  const ScaleTensors given = {scale, {}, Tensor(device, kFloat, {}, p.zero_point)};
  // The zero point is given, but not learned.
  const Tensor scale_grad(device, kFloat, {});
  const auto step = device.Capture([&] {
    device.LearnedGradient(x, gradient, p.scheme, given, {}, p.estimator, gradient, {scale_grad});
  });
  for (const double value : {0.5, 2.0}) {
    p.scale = {value};
    scale.Write(p.scale);
    gradient.Write(p.upstream);
    step();
    Values spread;
    const Gradients expected = Expected(p, Forward(p, p.scale), spread);
    EXPECT_BITS(gradient.Read(), expected.x);
    EXPECT_BITS(scale_grad.Read(), expected.scale);
  }
}

DTYPE_TEST(LearnedGradientOfNothingIsZero) {
  const Gradients actual = Learned(
      device,
      {dtype, {0, 2}, Scheme::Parse("uint4:axis=1,symmetric=false"), {}, {}, {1, 2}, {3, 4}});
  EXPECT_BITS(actual.scale, {0, 0});
  EXPECT_BITS(actual.zero_point, {0, 0});
}

CONTEXT_TEST(LearnedGradientRefusesBadArguments) {
  constexpr DType kFloat = DType::kFloat32;
  const Tensor x(device, kFloat, {2}, {0.25, 9});
  const Tensor scale(device, kFloat, {2}, {1, 1});
  const Tensor x_grad(device, kFloat, {2});
  const Tensor grad(device, kFloat, {2});
  const auto call = [&](const ScaleTensors& given, const ScaleTensors& grads) {
    return [&, given, grads] {
      device.LearnedGradient(x, x, Scheme::Parse("int4:axis=0"), given, {}, Estimator::kClipped,
                             x_grad, grads);
    };
  };
  EXPECT_TRUE(Refuses(call({}, {grad}), "needs a given scale or range"));
  EXPECT_TRUE(Refuses(call({scale}, {}), "needs the gradient of scale"));
  EXPECT_TRUE(Refuses(call({{}, scale}, {grad}), "that is given"));
  EXPECT_TRUE(Refuses(call({scale}, {grad, {}, {}, grad}), "tensor_scale has no gradient"));
  EXPECT_TRUE(Refuses(call({scale}, {grad.Slice(0, {1})}), "must have shape"));
  for (const Tensor& other : {scale, x, x_grad}) {
    EXPECT_TRUE(Refuses(call({scale}, {other}), "apart"));
  }
  scale.Write({1, -1});
  if (device.is_gpu()) {
    call({scale}, {grad})();
    EXPECT_BITS(grad.Read(), {-0.0625, kNan});
    return;
  }
  EXPECT_TRUE(Refuses(call({scale}, {grad}), "finite and positive"));
  EXPECT_TRUE(x_grad.IsUnwritten() && grad.IsUnwritten());
}

DTYPE_TEST(KeepNonFiniteChangesNothingElse) {
  const Shape shape = {8, 136};
  const Values x = RandomValues(ElementCount(shape), dtype, 8, Mix::kWild);
  for (const double special : {kInf, -kInf}) ASSERT_GT(std::count(x.begin(), x.end(), special), 0);
  for (const char* text :
       {"int8", "float8_e5m2:axis=0", "float8_e4m3fn:axis=1,arithmetic=paddle", "mxfp8", "nvfp4",
        "uint4:block=7,symmetric=false", "float8_e5m2:block=32,rounding=stochastic"}) {
    const Scheme scheme = Scheme::Parse(text);
    Values expected = reference::Quantize(x, shape, dtype, scheme, kRandom).values;
    for (size_t i = 0; i < x.size(); ++i) expected[i] = std::isfinite(x[i]) ? expected[i] : x[i];
    const Tensor in_place(device, dtype, shape, x);
    device.FakeQuantizeFinite(in_place, scheme, {}, kRandom, in_place);
    EXPECT_BITS(in_place.Read(), expected) << text;
  }
}

TEST(KeepNonFinite, IsRefusedForCodes) {
  const float x = 1;
  float scale = 0;
  int8_t code = 0;
  Scales<float> used;
  used.scale.emplace(&scale, Shape{});
  const auto quantize = [&] {
    QuantizeFunctor<CPUContext, float>()(CPUContext(), {&x, {}}, Scheme(), {{}, {}, true},
                                         {&code, {}}, used);
  };
  EXPECT_TRUE(Refuses(quantize, "keep_non_finite"));
}

}  // namespace
}  // namespace fakequant::testing

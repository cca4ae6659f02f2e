// The scale search, GPTQ's sweep and the Hadamard transform, against loops that are written out
// here and that round one value at a time.

#include "fakequant/optimize.h"

#include <algorithm>
#include <bitset>
#include <numeric>
#include <random>

#include "tests/cpp/support/suite.h"

namespace fakequant::testing {
namespace {

using Floats = std::vector<float>;

Floats Draw(int64_t count, uint32_t seed) {
  std::mt19937 random(seed);
  Floats values(count);
  // A sum of three is near enough to normal.
  for (float& each : values) {
    for (int i = 0; i < 3; ++i) each += static_cast<float>(random() % 2001) / 1000 - 1;
  }
  return values;
}

// A weight with its usual scales.
struct Weight {
  Weight(const char* text, Shape lengths)
      : scheme(Scheme::Parse(text)),
        shape(std::move(lengths)),
        values(Draw(ElementCount(shape), 1)),
        groups(reference::Groups(shape, scheme)),
        scale(ElementCount(scheme.ScaleShape(shape))),
        zero_point(scale.size()) {
    // Many blocks then end between 6 and 8, where the usual power of two clips.
    for (float& each : values) each *= 3.5F;
    std::vector<uint8_t> codes(values.size());
    QuantizeFunctor<CPUContext, float>()(CPUContext(), View(), scheme, {}, {codes.data(), shape},
                                         At<float>(0, scheme.ScaleShape(shape)));
  }

  TensorView<const float> View() const { return {values.data(), shape}; }

  template <typename S>
  Scales<S> At(int64_t group, const Shape& lengths) {
    Scales<S> scales;
    auto& first = scheme.arithmetic == Arithmetic::kPaddle ? scales.range : scales.scale;
    first = {&scale[group], lengths};
    if (!scheme.symmetric) scales.zero_point = {&zero_point[group], lengths};
    if (scheme.has_tensor_scale()) scales.tensor_scale = {&tensor_scale, {}};
    return scales;
  }

  float Round(int64_t index, float x) {
    Scheme one = scheme;
    one.axis = std::nullopt;
    one.block = {1};
    FakeQuantizeFunctor<CPUContext, float>()(CPUContext(), {&x, {1}}, one,
                                             {At<const float>(groups[index], {1}), {}}, {&x, {1}});
    return x;
  }

  Values Errors(const Floats& importance) {
    Floats rounded(values.size());
    FakeQuantizeFunctor<CPUContext, float>()(CPUContext(), View(), scheme,
                                             {At<const float>(0, scheme.ScaleShape(shape)), {}},
                                             {rounded.data(), shape});
    Values errors(scale.size());
    for (size_t i = 0; i < values.size(); ++i) {
      errors[groups[i]] += importance[i % shape[1]] * std::pow(rounded[i] - values[i], 2);
    }
    return errors;
  }

  void Search(const CPUContext& context, const Floats& importance) {
    ScaleSearchFunctor()(context, View(), {importance.data(), {1, shape[1]}}, scheme,
                         At<float>(0, scheme.ScaleShape(shape)));
  }

  Scheme scheme;
  Shape shape;
  Floats values;
  std::vector<int64_t> groups;
  Floats scale, zero_point;
  float tensor_scale = 0;
};

constexpr const char* kSchemes[] = {"int4:block=16", "q4_0",
                                    "nvfp4",         "mxfp4",
                                    "nf4",           "uint3:block=2x9,symmetric=false",
                                    "int3:axis=1",   "int4:axis=0,arithmetic=paddle"};

Floats Importance(int64_t count) {
  Floats importance = Draw(count, 2);
  for (float& each : importance) each *= each;
  return importance;
}

TEST(ScaleSearch, LeavesLessErrorWithScalesThatTheFormatStores) {
  const Floats importance = Importance(40);
  for (const char* text : kSchemes) {
    SCOPED_TRACE(text);
    Floats first;
    for (const std::string& isa : CPUContext::SupportedIsas()) {
      Weight weight(text, {4, 40});
      const Values before = weight.Errors(importance);
      weight.Search(CPUContext(isa), importance);
      const Values after = weight.Errors(importance);
      for (size_t i = 0; i < after.size(); ++i) EXPECT_LE(after[i], before[i] * 1.00001);
      EXPECT_LT(std::accumulate(after.begin(), after.end(), 0.0),
                0.98 * std::accumulate(before.begin(), before.end(), 0.0));
      for (const float scale : weight.scale) {
        int exponent = 0;
        if (weight.scheme.scale_format == ScaleFormat::kE8m0) {
          EXPECT_EQ(std::frexp(scale, &exponent), 0.5F);
        } else if (weight.scheme.scale_format == ScaleFormat::kFloat16) {
          EXPECT_EQ(reference::Fit(scale, DType::kFloat16), scale);
        }
      }
      if (first.empty()) first = weight.scale;
      EXPECT_EQ(weight.scale, first);
    }
  }
}

TEST(ScaleSearch, FindsTheBestOfAllTheScalesOfNvfp4) {
  const Floats importance = Importance(32);
  Weight found("nvfp4", {3, 32}), tried = found;
  found.Search(CPUContext(), importance);
  Values least = tried.Errors(importance);
  for (uint64_t code = 8; code < 127; ++code) {
    const auto scale = static_cast<float>(reference::Decode(code, Format::Parse("float8_e4m3fn")));
    std::fill(tried.scale.begin(), tried.scale.end(), scale * tried.tensor_scale);
    const Values errors = tried.Errors(importance);
    for (size_t i = 0; i < least.size(); ++i) least[i] = std::min(least[i], errors[i]);
  }
  EXPECT_EQ(found.Errors(importance), least);
}

TEST(ScaleSearch, GoesAboveTheUsualScaleAndKeepsAnExactOne) {
  // The usual scale of 1 clips 7.5 to 6. With 2 it is 8, and the others stay exact.
  Floats values = {7.5F, 4, -2, 1, 6, 3, 0.5F, 0}, scale = {1, 1};
  const Floats importance(4, 1);
  ScaleSearchFunctor()(CPUContext(), {values.data(), {2, 4}}, {importance.data(), {1, 4}},
                       Scheme::Parse("mxfp4"), {{{scale.data(), {2, 1}}}, {}, {}, {}});
  EXPECT_EQ(scale, (Floats{2, 1}));
}

TEST(Gptq, GivesWhatALoopOverEachRowGives) {
  // The parts have 33 rows, which is one more than a sweep takes at once.
  const int64_t parts = 2, rows = sanitized ? 6 : 66, cols = 19;
  Floats gains = Draw(parts * cols * cols, 3);
  for (float& each : gains) each /= 4;
  std::vector<int64_t> order(parts * cols);
  for (int64_t i = 0; i < parts * cols; ++i) order[i] = (i * (i < cols ? 7 : 3) + 2) % cols;
  for (const char* text : kSchemes) {
    SCOPED_TRACE(text);
    Weight weight(text, {rows, cols});
    Floats expected(weight.values.size());
    for (int64_t row = 0; row < rows; ++row) {
      const int64_t first = row / (rows / parts) * cols;
      for (int64_t j = 0; j < cols; ++j) {
        float sum = 0;
        for (int64_t i = 0; i < j; ++i) {
          const int64_t at = row * cols + order[first + i];
          sum += (weight.values[at] - expected[at]) * gains[(first + j) * cols + i];
        }
        const int64_t at = row * cols + order[first + j];
        expected[at] = weight.Round(at, sum + weight.values[at]);
      }
    }
    for (const std::string& isa : CPUContext::SupportedIsas()) {
      Floats out = weight.values;
      GptqFunctor()(CPUContext(isa), {out.data(), weight.shape},
                    {{order.data(), {parts, cols}}, {gains.data(), {parts, cols, cols}}},
                    weight.scheme,
                    weight.At<const float>(0, weight.scheme.ScaleShape(weight.shape)),
                    {out.data(), weight.shape});
      EXPECT_EQ(out, expected);
    }
  }
}

TEST(Hadamard, IsSylvestersMatrixOnAnyAxis) {
  for (const int64_t block : {1, 2, 4, 32, 64}) {
    for (const int64_t inner : {1, 3, 20}) {
      const Shape shape = {3, block, inner};
      // Whole numbers add up exactly in any order.
      Floats x = Draw(ElementCount(shape), 4), expected(x.size()), out(x.size());
      for (float& each : x) each = std::rint(each * 100);
      for (int64_t at = 0; at < ElementCount(shape); ++at) {
        const int64_t i = at / inner % block;
        for (int64_t j = 0; j < block; ++j) {
          const float term = x[at + (j - i) * inner];
          expected[at] += std::bitset<8>(i & j).count() % 2 == 0 ? term : -term;
        }
        expected[at] *= static_cast<float>(1 / std::sqrt(static_cast<double>(block)));
      }
      for (const std::string& isa : CPUContext::SupportedIsas()) {
        HadamardFunctor()(CPUContext(isa), {x.data(), shape}, 1, block, {out.data(), shape});
        EXPECT_EQ(out, expected) << block << " " << inner << " " << isa;
      }
    }
  }
}

TEST(Hadamard, SlowFusedRoundingEqualsItsThreeSteps) {
  const CPUContext context;
  const Shape shape = {2, 700, 96};
  const Floats x = Draw(ElementCount(shape), 5);
  for (const char* text : {"mxfp4", "int8:block=-1", "nvfp4", "int4:axis=1,block=8"}) {
    Floats expected(x.size()), out(x.size());
    const TensorView<float> steps(expected.data(), shape);
    HadamardFunctor()(context, {x.data(), shape}, -1, 32, steps);
    FakeQuantizeFunctor<CPUContext, float>()(context, steps, Scheme::Parse(text), {}, steps);
    HadamardFunctor()(context, steps, -1, 32, steps);
    RotatedFakeQuantizeFunctor()(context, {x.data(), shape}, 32, Scheme::Parse(text),
                                 {out.data(), shape});
    EXPECT_EQ(out, expected) << text;
  }
}

TEST(Optimize, SlowThreadsChangeNoBit) {
  const int before = GetNumThreads();
  const Floats importance = Importance(64), gains = Draw(int64_t{64} * 64, 6);
  std::vector<int64_t> order(64);
  std::iota(order.begin(), order.end(), 0);
  std::vector<Floats> results;
  for (const int threads : {1, 3}) {
    SetNumThreads(threads);
    Weight weight("mxfp4", {160, 64});
    weight.Search(CPUContext(), importance);
    GptqFunctor()(CPUContext(), weight.View(),
                  {{order.data(), {1, 64}}, {gains.data(), {1, 64, 64}}}, weight.scheme,
                  weight.At<const float>(0, {160, 2}), {weight.values.data(), weight.shape});
    results.push_back(weight.values);
  }
  SetNumThreads(before);
  EXPECT_EQ(results[0], results[1]);
}

TEST(Optimize, RefusesWhatMakesNoSense) {
  const CPUContext context;
  Weight weight("int4:axis=0", {3, 2});
  const Floats ones(6, 1);
  std::vector<int64_t> order = {1, 1};
  Floats out(6);
  const auto sweep = [&] {
    GptqFunctor()(context, weight.View(), {{order.data(), {1, 2}}, {ones.data(), {1, 2, 2}}},
                  weight.scheme, weight.At<const float>(0, {3}), {out.data(), {3, 2}});
  };
  const auto search = [&](const Shape& shape, const Scales<float>& scales) {
    ScaleSearchFunctor()(context, weight.View(), {ones.data(), shape}, weight.scheme, scales);
  };
  EXPECT_TRUE(Refuses(sweep, "every column once"));
  EXPECT_TRUE(Refuses([&] { search({2, 2}, weight.At<float>(0, {3})); }, "a G that divides 3"));
  EXPECT_TRUE(Refuses([&] { search({1, 2}, {}); }, "needs all the scales"));
  EXPECT_TRUE(Refuses(
      [&] {
        HadamardFunctor()(context, weight.View(), 0, 3, {out.data(), {3, 2}});
      },
      "power of two"));
  EXPECT_TRUE(Refuses(
      [&] {
        HadamardFunctor()(context, {out.data(), {4}}, 0, 2, {&out[1], {4}});
      },
      "apart"));
  weight.values[4] = NAN;
  EXPECT_TRUE(Refuses(sweep, "weight must be finite"));
  EXPECT_EQ(out, Floats(6));
}

}  // namespace
}  // namespace fakequant::testing

// What needs no tensors on a device: formats, schemes, Philox and the thread pool.

#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <cfenv>
#include <future>
#include <set>

#include "core/fingerprint.h"
#include "funcs/math/philox.h"
#include "tests/cpp/support/suite.h"

namespace fakequant::testing {
namespace {

TEST(Fingerprint, TellsApartAnyOneByteAmongZeros) {
  for (const size_t size : {1, 7, 8, 513, 3001}) {
    std::vector<char> bytes(size);
    std::set<uint64_t> found = {internal::Fingerprint(bytes.data(), size)};
    for (char& each : bytes) {
      each = 1;
      const std::vector<char> copy = bytes;
      const uint64_t hash = internal::Fingerprint(bytes.data(), size);
      EXPECT_EQ(internal::Fingerprint(copy.data(), size), hash);
      found.insert(hash);
      each = 0;
    }
    EXPECT_EQ(found.size(), size + 1);
  }
}

TEST(Format, NamesReadBack) {
  for (const std::string& name : Format::Names()) EXPECT_EQ(Format::Parse(name).name(), name);
  EXPECT_TRUE(Format::Parse("Float8_E4M3FN") == Format::Float(4, 3, 7, Specials::kFn));
  EXPECT_EQ(Format::Float(5, 3).name(), "e5m3b15_ieee");
  EXPECT_TRUE(Refuses([] { Format::Parse("e4m3"); }, "float8_e4m3fn"));
  EXPECT_TRUE(Refuses([] { Format::Parse("half"); }, "write float16"));
  EXPECT_TRUE(Refuses([] { Format::Parse("e5m3"); }, "e5m3b15_ieee"));
  EXPECT_TRUE(Refuses([] { Format::Parse("bflot16"); }, "bfloat16"));
  EXPECT_TRUE(Refuses([] { Format::Int(17); }, "bits"));
}

TEST(Format, Limits) {
  const std::vector<std::tuple<const char*, double, double>> rows = {
      {"int8", -128, 127},           {"int8_narrow", -127, 127},     {"uint4", 0, 15},
      {"float8_e4m3fn", -448, 448},  {"float8_e5m2", -57344, 57344}, {"float4_e2m1fn", -6, 6},
      {"float8_e4m3fnuz", -240, 240}};
  for (const auto& [name, min, max] : rows) {
    EXPECT_BITS((Values{Format::Parse(name).min(), Format::Parse(name).max()}), {min, max}) << name;
  }
  const FloatInfo half = Finfo(Format::Parse("float16"));
  EXPECT_BITS((Values{half.max, half.eps, half.tiny, half.smallest_subnormal}),
              {65504, 0x1p-10, 0x1p-14, 0x1p-24});
}

TEST(Scheme, TextReadsBack) {
  for (const char* text : {"int8", "mxfp4", "nvfp4", "int4:block=32", "mxfp4:scale_rule=even",
                           "uint8:axis=0,symmetric=false", "float8_e4m3fn:block=128x128"}) {
    EXPECT_EQ(Scheme::Parse(text).ToString(), text);
  }
  EXPECT_EQ(Scheme::Parse(" INT4 : Block = 32 ").ToString(), "int4:block=32");
  EXPECT_TRUE(Refuses([] { Scheme::Parse("int4:blok=32"); }, "block"));
  EXPECT_TRUE(Refuses([] { Scheme::Parse("float8_e5m2:symmetric=false"); }, "integer"));
}

TEST(Format, CodeBooks) {
  const Format book = Format::CodeBook({-0x1p100F, -0.0F, 0x1p-149F, 0.1F, 1});
  EXPECT_EQ(book.kind(), FormatKind::kCodeBook);
  EXPECT_EQ(book.bits(), 3);
  EXPECT_EQ(::testing::PrintToString(book), "codebook(-1.2676506e+30,0,1e-45,0.1,1)");
  EXPECT_EQ(Format::Parse(book.name()), book);
  EXPECT_NE(Format::CodeBook({-1, 0}), Format::CodeBook({-1, 0, 1}));
  const std::pair<const char*, const char*> bad[] = {
      {"(1,0)", "must ascend"},
      {"(0,1,1)", "must differ"},
      {"(0,nan)", "finite"},
      {"(-inf,0)", "finite"},
      {"(0,1e31)", "2^100"},
      {"(1)", "2 to 16"},
      {"(0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15,16)", "got 17"},
      {"(", "is written"},
      {"()", "is written"},
      {"(0,1", "is written"},
      {"(0,1,)", "is written"},
      {"(0,1e39)", "is written"}};
  for (const auto& each : bad) {
    const std::string text = std::string("codebook") + each.first;
    EXPECT_TRUE(Refuses([&] { Format::Parse(text); }, each.second)) << text;
  }
}

TEST(Scheme, EqualsAndPrints) {
  Scheme spelt;
  spelt.format = Format::Parse("float4_e2m1fn");
  spelt.block = {16};
  spelt.scale_format = ScaleFormat::kE4m3;
  EXPECT_EQ(spelt, Scheme::Parse("nvfp4:second_level=tensor"));
  spelt.second_level = SecondLevel::kNone;
  EXPECT_NE(spelt, Scheme::Parse("nvfp4"));
  EXPECT_EQ(::testing::PrintToString(spelt), "nvfp4:second_level=none");
  EXPECT_EQ(Scheme::Parse("mxfp4"), Scheme::Parse("mxfp4:scale_rule=floor"));
  for (const std::string& name : Scheme::Names()) {
    for (const char* option :
         {"", ":axis=0", ":block=8", ":arithmetic=divide", ":scale_rule=none"}) {
      const Scheme scheme = Scheme::Parse(name + option);
      EXPECT_EQ(Scheme::Parse(scheme.ToString()), scheme);
    }
  }
}

TEST(Scheme, ScaleShape) {
  const std::vector<std::pair<const char*, Shape>> rows = {{"int8", {}},
                                                           {"int8:axis=1", {5}},
                                                           {"mxfp4", {2, 5, 3}},
                                                           {"int8:axis=1,block=-1", {2, 1, 70}},
                                                           {"int8:block=4x64", {2, 2, 2}}};
  for (const auto& [text, shape] : rows) {
    EXPECT_EQ(Scheme::Parse(text).ScaleShape({2, 5, 70}), shape) << text;
  }
}

TEST(SolveUniform, CoversTheRangeWithTheLeastStep) {
  const auto solve = [](double low, double high, const char* format) {
    const UniformGrid grid = SolveUniform(low, high, Format::Parse(format));
    return Values{grid.scale, static_cast<double>(grid.zero_point)};
  };
  EXPECT_BITS(solve(-13, 3, "uint4"), {13.0 / 12, 12});
  EXPECT_BITS(solve(-11, 22, "uint8"), {33.0 / 255, 85});
  EXPECT_BITS(solve(-8, 7.9375, "int8"), {0.0625, 0});
  EXPECT_TRUE(Refuses([&] { solve(0, 0, "int8"); }, "both 0"));
}

// The known answers that Random123 publishes for philox4x32 with 10 rounds.
TEST(Philox, MatchesItsPublishedVectors) {
  using Words = std::array<uint32_t, 4>;
  const auto philox = [](Words counter, uint64_t key) {
    uint32_t words[4] = {counter[0], counter[1], counter[2], counter[3]};
    host::PhiloxRounds(words, key);
    for (size_t i = 0; i < 4; ++i) counter[i] = words[i];
    return counter;
  };
  const Words of_zeros = {0x6627e8d5, 0xe169c58d, 0xbc57ac4c, 0x9b00dbd8};
  EXPECT_EQ(philox({}, 0), of_zeros);
  EXPECT_EQ(philox({~0U, ~0U, ~0U, ~0U}, ~uint64_t{0}),
            (Words{0x408f276d, 0x41c83b0e, 0xa20bc7c6, 0x6d5451fd}));
  EXPECT_EQ(philox({0x243f6a88, 0x85a308d3, 0x13198a2e, 0x03707344}, 0x299f31d0a4093822),
            (Words{0xd16cfe09, 0x94fdcceb, 0x5001e420, 0x24126ea1}));
  for (size_t i = 0; i < 4; ++i) EXPECT_EQ(reference::Draw(0, i), of_zeros[i]);
}

TEST(CPUContext, DefaultRunsAndUnknownIsaIsRefused) {
  float value = 2.5;
  CastFunctor<CPUContext, float>()(CPUContext(), {&value, {}}, Format::Int(8), {}, {&value, {}});
  EXPECT_EQ(value, 2);
  EXPECT_TRUE(Refuses([] { CPUContext("avx3"); }, "avx2"));
}

class Threads : public ::testing::Test {
 protected:
  void TearDown() override { SetNumThreads(before_); }

  // Large enough to wake seven threads.
  Values Quantized(const char* scheme, int threads) {
    SetNumThreads(threads);
    const Tensor out(*cpu_.device, DType::kFloat32, shape_);
    cpu_.device->FakeQuantize(x_, Scheme::Parse(scheme), {}, {5}, out);
    return out.Read();
  }

  const int before_ = GetNumThreads();
  const Opened cpu_ = Devices().at(CPUContext().isa())();
  const Shape shape_ = {1001, 1000};
  const Values values_ = RandomValues(ElementCount(shape_), DType::kFloat32, 1);
  const Tensor x_ = Tensor(*cpu_.device, DType::kFloat32, shape_, values_);
};

TEST_F(Threads, SlowAnyCountGivesTheReference) {
  for (const char* scheme : {"int8", "int8:axis=0", "uint4:axis=1,symmetric=false", "nvfp4",
                             "int4:block=128x128,rounding=stochastic"}) {
    const auto expected =
        reference::Quantize(values_, shape_, DType::kFloat32, Scheme::Parse(scheme), {5});
    for (const int threads : {1, 2, 7}) {
      EXPECT_BITS(Quantized(scheme, threads), expected.values) << scheme << " on " << threads;
    }
  }
  EXPECT_TRUE(Refuses([] { SetNumThreads(0); }, "threads"));
}

TEST_F(Threads, SlowCallersShareThePool) {
  const std::vector<const char*> schemes = {"int8", "uint4:axis=1,symmetric=false", "nvfp4",
                                            "int4:axis=0,rounding=stochastic"};
  std::vector<std::future<Values>> results(2 * schemes.size());
  for (int i = 0; i < static_cast<int>(results.size()); ++i) {
    results[i] = std::async(std::launch::async,
                            [&, i] { return Quantized(schemes[i % schemes.size()], 2 + i % 3); });
  }
  for (const auto& result : results) result.wait();
  for (size_t i = 0; i < schemes.size(); ++i) {
    const Values expected = Quantized(schemes[i], 1);
    EXPECT_BITS(results[i].get(), expected) << schemes[i];
    EXPECT_BITS(results[i + schemes.size()].get(), expected) << schemes[i];
  }
}

TEST_F(Threads, SlowCallersRoundingModeIsIgnoredAndKept) {
  const Values expected = Quantized("int8:axis=0", 1);
  std::fesetround(FE_UPWARD);
  const Values actual = Quantized("int8:axis=0", 7);
  EXPECT_TRUE(Refuses([&] { Quantized("int8:axis=2", 7); }, "axis"));
  // fegetround would read only the x87 unit's mode.
  const volatile double one = 1;
  const volatile double sum = one + 0x1p-60;
  std::fesetround(FE_TONEAREST);
  EXPECT_GT(sum, 1);
  EXPECT_BITS(actual, expected);
}

TEST_F(Threads, SlowPoolWorksAfterFork) {
  const Values expected = Quantized("int8", 3);
  const pid_t child = fork();
  ASSERT_GE(child, 0);
  if (child == 0) {
    alarm(60);
    // A pool of another size replaces the old one, which would hang on the parent's threads.
    _exit(Quantized("int8", 3) == expected && Quantized("int8", 2) == expected ? 0 : 1);
  }
  int status = -1;
  ASSERT_EQ(waitpid(child, &status, 0), child);
  EXPECT_EQ(status, 0);
  EXPECT_BITS(Quantized("int8", 3), expected);
}

}  // namespace
}  // namespace fakequant::testing

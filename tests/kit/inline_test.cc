// The inline code, as a user compiles it.

#include <gtest/gtest.h>

#include <Eigen/Core>
#include <algorithm>

#include "fakequant/fakequant.h"
#include "tests/kit/samples.h"
#include "tests/kit/user_code.h"

namespace fakequant::testing {
namespace {

// -ffast-math gives up NaN, infinities and the sign of zero, and must keep all else.
template <Flags kFlags, typename T>
void ExpectSame(const std::vector<T>& x, const std::vector<T>& got, const std::vector<T>& wanted) {
  const auto wide = [](T value) { return static_cast<ScaleType<T>>(value); };
  for (size_t i = 0; i < x.size(); ++i) {
    const bool same = kFlags != Flags::kFastMath
                          ? Same(got[i], wanted[i])
                          : !std::isfinite(wide(x[i])) || wide(got[i]) == wide(wanted[i]);
    if (same) continue;
    FAIL() << "flags " << static_cast<int>(kFlags) << ": " << wide(x[i]) << " gives "
           << wide(got[i]) << ", not " << wide(wanted[i]);
  }
}

template <Flags kFlags, typename T>
void ExpectLevels(ScaleType<T> range, const LevelOptions& options, const std::vector<T>& x,
                  const std::vector<T>& wanted) {
  ExpectSame<kFlags>(x, Apply<kFlags>(QuantTensorFunctor<T>(range, options), x), wanted);
  const double qmax = options.format.max();
  const bool is_float8 = qmax == 448 || qmax == 57344;
  if (is_float8 || (options.format == Format::Int(8) && options.round_type == 0 && !options.qmax)) {
    ExpectSame<kFlags>(x, ApplyQmax<kFlags>(qmax, range, x), wanted);
  }
}

template <typename T>
class Inline : public ::testing::Test {};
using Dtypes = ::testing::Types<float16, bfloat16, float, double>;
TYPED_TEST_SUITE(Inline, Dtypes);

TYPED_TEST(Inline, HasTheTensorFunctorsBitsUnderAUsersFlags) {
  using T = TypeParam;
  std::vector<LevelOptions> cases = {{Format::Int(8), 0, 100, -3}, {Format::Int(8), 1, 100, 0}};
  for (const char* name : {"int8", "uint4", "int2_narrow"}) {
    for (const int round_type : {0, 1}) cases.push_back({Format::Parse(name), round_type, {}});
  }
  for (const char* name :
       {"float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float4_e2m1fn", "e4m0b7_none"}) {
    cases.push_back({Format::Parse(name), 1, {}});
  }
  if (sizeof(T) > 2)
    cases.insert(cases.end(), {{Format::Int(16), 1, {}}, {Format::Float(4, 23), 0, {}}});
  for (const LevelOptions& options : cases) {
    for (const ScaleType<T> range : {2.7F, 0.0F, 3e38F}) {
      SCOPED_TRACE(options.format.name() + ", range " + std::to_string(range));
      const auto x = Samples<T>(options.qmax.value_or(options.format.max()) * inverse(range));
      const std::vector<T> wanted = TensorLevels(x, range, options);
      ExpectLevels<Flags::kDefault>(range, options, x, wanted);
      ExpectLevels<Flags::kNative>(range, options, x, wanted);
      ExpectLevels<Flags::kFastMath>(range, options, x, wanted);
    }
  }
}

TYPED_TEST(Inline, TakesPaddlesArgumentsInItsOwnDtype) {
  using T = TypeParam;
  const QuantTensorFunctor functor(FromFloat<T>(7), FromFloat<T>(0.25));
  EXPECT_TRUE(Same(functor(FromFloat<T>(2)), FromFloat<T>(4)));
  EXPECT_TRUE(Same(functor(FromFloat<T>(-9)), FromFloat<T>(-8)));
  EXPECT_TRUE(Same(roundWithTiesToEven(FromFloat<T>(-2.5)), FromFloat<T>(-2)));
  const std::vector<T> values = {FromFloat<T>(2), FromFloat<T>(-3), FromFloat<T>(1)};
  EXPECT_EQ(std::max_element(values.begin(), values.end(), Compare<T>()) - values.begin(), 1);
}

TEST(QuantTensorFunctor, RefusesACodeBookAndLevelsThatTheDtypeCannotHold) {
  EXPECT_THROW(QuantTensorFunctor<float>(1, {Format::Parse("nf4"), 0, {}}), InvalidArgument);
  EXPECT_THROW(QuantTensorFunctor<bfloat16>(1, {Format::Int(12), 0, {}}), InvalidArgument);
}

TEST(FormatsAndSchemes, CompareAndPrintInGoogleTest) {
  EXPECT_EQ(Format::Parse("INT4"), Format::Int(4));
  EXPECT_NE(Format::Int(4), Format::Int(4, /*is_signed=*/false));
  EXPECT_EQ(::testing::PrintToString(Format::Int(4)), "int4");
  EXPECT_EQ(Scheme::Parse("int4:block=32"), Scheme::Parse("int4:symmetric=true,block=32"));
  EXPECT_NE(Scheme::Parse("int4:block=32"), Scheme::Parse("int4:block=64"));
  EXPECT_EQ(::testing::PrintToString(Scheme::Parse("int4:block=32")), "int4:block=32");
}

// Each value, each tie between two, and the floats on either side of that.
template <typename Ours, typename Eigens>
void ExpectEigensConversions() {
  for (const Ours value : Samples<Ours>(1)) {
    const auto wide = static_cast<float>(value);
    ASSERT_TRUE(Same<float>(wide, Eigen::numext::bit_cast<Eigens>(value.bits))) << value.bits;
    const double next = static_cast<float>(Ours{static_cast<uint16_t>(value.bits + 1)});
    const double last = static_cast<float>(Ours{static_cast<uint16_t>(value.bits - 1)});
    const auto tie = static_cast<float>(wide + (std::isinf(next) ? wide - last : next - wide) / 2);
    for (const float x :
         {wide, 3 * wide, tie, std::nextafter(tie, 0.0F), std::nextafter(tie, 2 * tie)}) {
      ASSERT_TRUE(Same<float>(static_cast<float>(FromFloat<Ours>(x)), Eigens(x))) << x;
    }
  }
}

TEST(Conversions, AreEigens) {
  ExpectEigensConversions<float16, Eigen::half>();
  ExpectEigensConversions<bfloat16, Eigen::bfloat16>();
}

}  // namespace
}  // namespace fakequant::testing

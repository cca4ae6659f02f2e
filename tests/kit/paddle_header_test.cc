// Against the headers and the functors that Paddle ships.

#include <gtest/gtest.h>

#include "fakequant/paddle.h"
#include "paddle/phi/kernels/funcs/fake_dequantize_functor.h"
#include "paddle/phi/kernels/funcs/fake_quantize_functor.h"
#include "tests/kit/samples.h"

namespace fakequant::testing {
namespace {

// Paddle turns NaN into 448 and (464, 480) into NaN, and rounds a double to float first.
template <typename T>
bool PaddleIsWrong(T qmax, T scaled) {
  if (qmax == 448 && (std::isnan(scaled) || (std::abs(scaled) > 464 && std::abs(scaled) < 480))) {
    return true;
  }
  return (qmax == 448 || qmax == 57344) && static_cast<float>(scaled) != scaled;
}

template <typename T>
void ExpectPaddlesBits() {
  for (const T range : {2.7, 4.0, 448.0, 57344.0, 0.0, 1e-30, 2e-30, 3e38}) {
    const T inverted = phi::funcs::inverse(range);
    ASSERT_EQ(inverse(range), inverted);
    for (const T qmax :
         {0.0, 1.0, 7.0, 127.0, 448.0, 32767.0, 57344.0, 4194303.0, 8388607.0, 2147483647.0}) {
      const phi::funcs::QuantTensorFunctor<T> theirs(qmax, inverted);
      const QuantTensorFunctor<T> ours(qmax, inverted);
      for (const T x : Samples<T>(std::max<T>(qmax, 1) * double{inverted})) {
        if (PaddleIsWrong(qmax, qmax * inverted * x)) continue;
        ASSERT_TRUE(Same(ours(x), theirs(x))) << qmax << ", " << range << ", " << x;
      }
    }
  }
  T last = 0;
  for (const T x : Samples<T>(1)) {
    ASSERT_TRUE(Same(roundWithTiesToEven(x), phi::funcs::roundWithTiesToEven(x))) << x;
    ASSERT_EQ(Compare<T>()(x, last), phi::funcs::Compare<T>()(x, last));
    last = -x;
  }
}

TEST(PaddlesHeader, GivesTheSameBits) {
  ExpectPaddlesBits<float>();
  ExpectPaddlesBits<double>();
}

TEST(PaddlesHeader, Its16BitFloatsServeAsT) {
  const QuantTensorFunctor functor(phi::float16(7), phi::float16(0.25));
  EXPECT_EQ(functor(phi::float16(2)), phi::float16(4));
  EXPECT_EQ(roundWithTiesToEven(phi::bfloat16(2.5)), phi::bfloat16(2));
}

// Paddle's own allocators are in the library that needs Python.
struct Heap : phi::Allocator {
  AllocationPtr Allocate(size_t bytes) override {
    const auto release = [](phi::Allocation* memory) { std::free(memory->ptr()); };
    return std::make_unique<phi::Allocation>(std::calloc(bytes, 1), bytes, release,
                                             phi::CPUPlace());
  }
} heap;

// A tensor, as Paddle's functors and as ours take it.
template <typename T>
struct Lent {
  explicit Lent(const Shape& shape, const std::vector<T>& values = {})
      : tensor(std::make_shared<phi::DenseTensor>(
            &heap, phi::DenseTensorMeta(pd::kDataType<T>, common::make_ddim(shape)))),
        dense(static_cast<phi::DenseTensor*>(tensor.impl().get())),
        view(pd::View<T>(tensor)) {
    std::copy(values.begin(), values.end(), view.data);
  }
  std::vector<T> Values() const { return {dense->data<T>(), dense->data<T>() + dense->numel()}; }

  paddle::Tensor tensor;
  phi::DenseTensor* dense;
  TensorView<T> view;
};
using Floats = Lent<float>;

template <template <typename, typename> class Functor, typename... Arguments>
void CallTheirs(const Arguments&... arguments) {
  phi::CPUContext context;
  context.SetAllocator(&heap);
  Functor<phi::CPUContext, float>()(context, arguments...);
}

template <template <typename, typename> class Functor>
constexpr Functor<CPUContext, float> kOurs;

// The rows of the table in docs/cpp.md.
class PhiFuncs : public ::testing::Test {
 protected:
  void ExpectSame() const { EXPECT_EQ(ours.Values(), theirs.Values()); }

  const CPUContext cpu;
  const Floats x{{2, 3}, {0.3F, -1.7F, 2.5F, -4, 0.9F, 1.1F}};
  const Floats scale{{1}, {3}}, scales{{3}, {4, 1.5F, 2}};
  const Floats ours{{2, 3}}, theirs{{2, 3}};
};

TEST_F(PhiFuncs, FindARange) {
  CallTheirs<phi::funcs::FindAbsMaxFunctor>(x.view.data, 6, theirs.view.data);
  kOurs<FindAbsMaxFunctor>(cpu, x.view, {ours.view.data, {}});
  ExpectSame();
  CallTheirs<phi::funcs::FindChannelAbsMaxFunctor>(*x.dense, 1, theirs.view.data);
  kOurs<FindChannelAbsMaxFunctor>(cpu, x.view, 1, {ours.view.data, {3}});
  ExpectSame();
}

TEST_F(PhiFuncs, FollowARange) {
  const Floats accum({1}, {5}), state({1}, {2});
  const Floats our[] = {Floats({1}), Floats({1}), Floats({1}), Floats({2}, {9, 1}), Floats({1})};
  const Floats their[] = {Floats({1}), Floats({1}), Floats({1}), Floats({2}, {9, 1}), Floats({1})};
  CallTheirs<phi::funcs::FindMovingAverageAbsMaxFunctor>(*accum.dense, *state.dense,
                                                         scale.view.data, 0.9F, their[0].dense,
                                                         their[1].dense, their[2].dense);
  kOurs<FindMovingAverageAbsMaxFunctor>(cpu, scale.view, {accum.view, state.view, {}}, 0.9,
                                        {our[1].view, our[0].view, our[2].view});

  const Floats last({1}, {9});
  const Lent<int64_t> iter({1}, {4});
  CallTheirs<phi::funcs::FindRangeAbsMaxFunctor>(*scale.dense, *last.dense, *iter.dense, 2,
                                                 their[3].dense, their[4].dense);
  kOurs<FindRangeAbsMaxFunctor>(cpu, scale.view, {our[3].view, last.view}, iter.view,
                                {our[3].view, our[4].view});
  for (size_t i = 0; i < std::size(our); ++i) EXPECT_EQ(our[i].Values(), their[i].Values()) << i;
}

TEST_F(PhiFuncs, ApplyARange) {
  const std::pair<int, LevelOptions> cases[] = {{127, {Format::Int(8), 1, 127}},
                                                {1000, {Format::Int(8), 0, 1000}},
                                                {448, {Format::Parse("float8_e4m3fn"), 0, {}}}};
  for (const auto& [qmax, options] : cases) {
    SCOPED_TRACE(qmax);
    const int type = options.round_type;
    CallTheirs<phi::funcs::ClipAndFakeQuantFunctor>(*x.dense, *scale.dense, qmax, type,
                                                    theirs.dense);
    kOurs<ClipAndFakeQuantFunctor>(cpu, x.view, scale.view, options, ours.view);
    ExpectSame();
    CallTheirs<phi::funcs::ClipAndFakeQuantDequantFunctor>(*x.dense, *scale.dense, qmax, type,
                                                           theirs.dense);
    kOurs<ClipAndFakeQuantDequantFunctor>(cpu, x.view, scale.view, options, ours.view);
    ExpectSame();
    CallTheirs<phi::funcs::ChannelClipAndFakeQuantFunctor>(*x.dense, *scales.dense, qmax, type, 1,
                                                           theirs.dense);
    kOurs<ChannelClipAndFakeQuantFunctor>(cpu, x.view, scales.view, 1, options, ours.view);
    ExpectSame();
    CallTheirs<phi::funcs::ChannelClipFakeQuantDequantFunctor>(*x.dense, *scales.dense, qmax, type,
                                                               1, theirs.dense);
    kOurs<ChannelClipFakeQuantDequantFunctor>(cpu, x.view, scales.view, 1, options, ours.view);
    ExpectSame();
  }
}

TEST_F(PhiFuncs, Dequantize) {
  const Floats levels({2, 3}, {13, -72, 106, -127, 38, 47});
  CallTheirs<phi::funcs::DequantizeFunctor>(levels.dense, scale.dense, 127.0F, theirs.dense);
  kOurs<DequantizeLevelsFunctor>(cpu, levels.view, {scale.view, {}, {}, 127}, ours.view);
  ExpectSame();
  const phi::DenseTensor* both[] = {scales.dense, scale.dense};
  CallTheirs<phi::funcs::ChannelDequantizeFunctor>(levels.dense, &both[0], 1, 127.0F, 1, 0,
                                                   theirs.dense);
  kOurs<DequantizeLevelsFunctor>(cpu, levels.view, {scales.view, 1, {}, 127}, ours.view);
  ExpectSame();
  CallTheirs<phi::funcs::ChannelDequantizeFunctor>(levels.dense, &both[0], 2, 889.0F, 0, 1,
                                                   theirs.dense);
  kOurs<DequantizeLevelsFunctor>(cpu, levels.view, {scales.view, 1, scale.view, 889}, ours.view);
  ExpectSame();
}

std::vector<Shape> RefuseShape(const Shape& /*x*/) { throw InvalidArgument("no shape"); }
std::vector<phi::DataType> RefuseDtype(const phi::DataType& /*x*/) {
  throw InvalidType("no dtype");
}

// pytest shows what PD_KERNEL's become in Python.
TEST(PaddlesMacros, TurnOurErrorsIntoPaddles) {
  using common::enforce::EnforceNotMet;
  EXPECT_THROW(PD_INFER_SHAPE(RefuseShape)({{1}}, {}, {}), EnforceNotMet);
  EXPECT_THROW(PD_INFER_DTYPE(RefuseDtype)({phi::DataType::FLOAT32}, {}, {}), EnforceNotMet);
}

}  // namespace
}  // namespace fakequant::testing

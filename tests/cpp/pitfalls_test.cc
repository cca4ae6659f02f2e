// Results that quantization libraries are known to get wrong, each with its right value.

#include <algorithm>

#include "tests/cpp/support/suite.h"

namespace fakequant::testing {
namespace {

constexpr DType kFloat = DType::kFloat32;

struct Input {
  const char* scheme;
  Values x;
  Values scale = {}, zero_point = {};
  DType dtype = kFloat;
  // One axis, if empty.
  Shape shape = {};
};

struct Prepared {
  Prepared(Device& device, const Input& input)
      : scheme(Scheme::Parse(input.scheme)),
        x(device, input.dtype, input.shape.empty() ? ShapeOf(input.x) : input.shape, input.x),
        out(device, input.dtype, x.shape()) {
    const Shape shape = scheme.ScaleShape(x.shape());
    if (!input.scale.empty()) given.scale = Tensor(device, kFloat, shape, input.scale);
    if (!scheme.symmetric) given.zero_point = Tensor(device, kFloat, shape, input.zero_point);
  }

  Scheme scheme;
  Tensor x, out;
  ScaleTensors given;
};

Values Fake(Device& device, const Input& input) {
  const Prepared p(device, input);
  device.FakeQuantize(p.x, p.scheme, p.given, {}, p.out);
  return p.out.Read();
}

Values Codes(Device& device, const Input& input) {
  const Prepared p(device, input);
  const Tensor codes(device, DType::kCode8, p.x.shape());
  device.Quantize(p.x, p.scheme, p.given, {}, codes,
                  EmptyScales(device, input.dtype, p.x.shape(), p.scheme));
  return codes.Read();
}

Values Gradient(Device& device, const Input& input, double upstream) {
  const Prepared p(device, input);
  const Tensor out_grad(device, kFloat, p.x.shape(), Values(input.x.size(), upstream));
  device.ClippedGradient(p.x, out_grad, p.scheme, p.given, {}, p.out);
  return p.out.Read();
}

// Each of `blocks`, padded with zeros.
Values Padded(size_t length, const std::vector<Values>& blocks) {
  Values all;
  for (const Values& block : blocks) {
    all.insert(all.end(), block.begin(), block.end());
    all.resize(all.size() + length - block.size());
  }
  return all;
}

CONTEXT_TEST(NonFiniteValuesTouchNoOther) {
  const Values x = {kInf, -kInf, 1e30, kNan};
  EXPECT_BITS(Fake(device, {"int8", x, {0.5}}), {63.5, -64, 63.5, kNan});
  EXPECT_BITS(Fake(device, {"int8:axis=0", x, Values(4, 0.5)}), {63.5, -64, 63.5, kNan});
  EXPECT_BITS(Fake(device, {"int8", {kNan, 127, kInf, 2.5}}), {kNan, 127, 127, 2});
  EXPECT_BITS(Fake(device, {"mxfp4:block=2", {kInf, 1, 6, 1, kNan, 1}}),
              {kNan, kNan, 6, 1, kNan, kNan});
}

CONTEXT_TEST(ZeroPointIsAddedAfterRounding) {
  EXPECT_BITS(Fake(device, {"int8:symmetric=false", {-3.4e38}, {1e-7}, {-128}}), {0});
  EXPECT_BITS(Fake(device, {"uint8:symmetric=false", {0.5, 1.5, 2.5, -0.5}, {1}, {1}}),
              {0, 2, 2, 0});
}

CONTEXT_TEST(OrderOfOperations) {
  EXPECT_BITS(Codes(device, {"int8", {1.55}, {0.1}}), {15});
  EXPECT_BITS(Codes(device, {"int8:arithmetic=reciprocal", {1.55}, {0.1}}), {16});
}

CONTEXT_TEST(NarrowDtypesWorkInFloat32) {
  EXPECT_BITS(Codes(device, {"int8", {202}, {3}, {}, DType::kBfloat16}), {67});
  EXPECT_BITS(Codes(device, {"int8", {0x1p-10, 0x1p-12}, {}, {}, DType::kFloat16}), {127, 32});
}

CONTEXT_TEST(GroupsOfZerosStayZeros) {
  EXPECT_BITS(Fake(device, {"float8_e4m3fn:axis=0", {0, 0, 1, 2}, {}, {}, kFloat, {2, 2}}),
              {0, 0, 1, 2});
  EXPECT_BITS(Fake(device, {"nvfp4", Values(32)}), Values(32));
}

CONTEXT_TEST(BlockFormats) {
  EXPECT_BITS(Fake(device, {"mxfp8", Padded(32, {{1023.99994, 1}})}), Padded(32, {{896, 1}}));
  const Values x = Padded(32, {{6.5, 0.5}});
  EXPECT_BITS(Fake(device, {"mxfp4:scale_rule=floor", x}), Padded(32, {{6, 0.5}}));
  EXPECT_BITS(Fake(device, {"mxfp4:scale_rule=even", x}), Padded(32, {{6, 0.5}}));
  EXPECT_BITS(Fake(device, {"mxfp4:scale_rule=ceil", x}), Padded(32, {{6, 0}}));
  EXPECT_BITS(Fake(device, {"mxfp4:scale_rule=rceil", x}), Padded(32, {{6, 0}}));
  EXPECT_BITS(Fake(device, {"mxfp4", Padded(32, {{0x1p-127}})}), Padded(32, {{0x1p-127}}));
  EXPECT_BITS(Fake(device, {"nvfp4", Padded(16, {{2688, 1000, 100}, {6, 2.5, 0.75, 0.25}})}),
              Padded(16, {{2688, 896, 0}, {6, 2, 1, 0}}));
}

CONTEXT_TEST(GradientMask) {
  EXPECT_BITS(Gradient(device, {"int4", {7, 7.4, 7.5, -8.5, -8.6}, {1}}, 1), {1, 1, 0, 1, 0});
  EXPECT_BITS(Gradient(device, {"float8_e4m3fn", {1, 0.5, 0.25}}, 0.1), Values(3, 0.1F));
}

DTYPE_TEST(EachChannelHasItsOwnAbsMax) {
  for (const Shape& shape : {Shape{2, 1025}, Shape{1025, 2, 3}}) {
    const Values x = RandomValues(ElementCount(shape), dtype, 5);
    const std::vector<int64_t> channel = reference::Groups(shape, Scheme::Parse("int8:axis=1"));
    Values expected(shape[1]);
    for (size_t i = 0; i < x.size(); ++i) {
      expected[channel[i]] = std::max(expected[channel[i]], std::abs(x[i]));
    }
    const Tensor abs_max(device, ScaleTypeOf(dtype), {shape[1]});
    device.FindAbsMax(Tensor(device, dtype, shape, x), 1, abs_max, {});
    EXPECT_BITS(abs_max.Read(), expected);
  }
}

}  // namespace
}  // namespace fakequant::testing

// Bad input, and no input.

#include "tests/cpp/support/suite.h"

namespace fakequant::testing {
namespace {

// The second row's scale is bad.
void ExpectBadRow(Device& device, DType dtype, const char* name,
                  const std::function<void(const Tensor&, const Tensor&)>& call) {
  const Tensor x(device, dtype, {2, 2}, {0, 127, 3, 4});
  const Tensor out(device, dtype, {2, 2});
  if (device.is_gpu()) {
    call(x, out);
    EXPECT_BITS(out.Read(), {0, 127, kNan, kNan}) << name;
  } else {
    EXPECT_TRUE(Refuses([&] { call(x, out); }, name));
    EXPECT_TRUE(out.IsUnwritten());
  }
}

DTYPE_TEST(BadScaleThrowsOnTheCpuAndGivesNanOnAGpu) {
  const auto pair = [&](double good, double bad) {
    return Tensor(device, ScaleTypeOf(dtype), {2}, {good, bad});
  };
  const auto check = [&](const char* name, const char* scheme, const ScaleTensors& given) {
    ExpectBadRow(device, dtype, name, [&](const Tensor& x, const Tensor& out) {
      device.FakeQuantize(x, Scheme::Parse(scheme), given, {}, out);
    });
  };
  for (const double bad : {0.0, -1.0, kInf, kNan}) check("scale", "int8:axis=0", {pair(1, bad)});
  check("scale", "int8:axis=0,arithmetic=reciprocal",
        {pair(1, reference::Beside(0, ScaleTypeOf(dtype), 1))});
  for (const double bad : {-1.0, 256.0, 0.5, kNan}) {
    check("zero_point", "uint8:axis=0,symmetric=false", {pair(1, 1), {}, pair(0, bad)});
  }
  for (const double bad : {-1.0, kInf, kNan}) {
    check("range", "int8:axis=0", {{}, pair(127, bad)});
    ExpectBadRow(device, dtype, "range", [&](const Tensor& x, const Tensor& out) {
      device.ClipAndFakeQuant(x, pair(127, bad), {{}, 0, true}, out);
    });
  }
}

DTYPE_TEST(NanWithoutACodeCountsAsABadScale) {
  const Scheme scheme = Scheme::Parse("int8:axis=0");
  const Tensor x(device, dtype, {2, 2}, {1, 127, kNan, 4});
  const Tensor codes(device, DType::kCode8, {2, 2});
  const ScaleTensors used = EmptyScales(device, dtype, {2, 2}, scheme);
  const auto quantize = [&] { device.Quantize(x, scheme, {}, {}, codes, used); };
  if (device.is_gpu()) {
    quantize();
    device.Dequantize(codes, scheme, used, x);
    EXPECT_BITS(x.Read(), {1, 127, kNan, kNan});
  } else {
    EXPECT_TRUE(Refuses(quantize, "NaN"));
    EXPECT_TRUE(codes.IsUnwritten() && used.scale->IsUnwritten());
  }
}

CONTEXT_TEST(SlowNanAnywhereInALongGroupCounts) {
  constexpr DType kFloat = DType::kFloat32;
  const Shape shape = {2, 40000};
  const Scheme scheme = Scheme::Parse("int8:axis=0");
  const Tensor codes(device, DType::kCode8, shape);
  const ScaleTensors used = EmptyScales(device, kFloat, shape, scheme);
  for (const int at : {40000, 60001, 79999}) {
    Values values(ElementCount(shape), 127);
    values[at] = kNan;
    const Tensor x(device, kFloat, shape, values);
    for (const ScaleTensors& given :
         {ScaleTensors{}, {Tensor(device, kFloat, {2}, Values{1, 1})}}) {
      const auto quantize = [&] { device.Quantize(x, scheme, given, {}, codes, used); };
      if (device.is_gpu()) {
        quantize();
        EXPECT_BITS(used.scale->Read(), {1, kNan});
      } else {
        EXPECT_TRUE(Refuses(quantize, "NaN"));
      }
    }
  }
}

DTYPE_TEST(ErrorsLeaveOutputsUnwritten) {
  const DType type = ScaleTypeOf(dtype);
  const Tensor x(device, dtype, {2, 3}, Values(6, 1));
  const Tensor one(device, type, {1}, Values{1});
  const Tensor three(device, type, {3}, Values(3, 1));
  const Tensor iteration(device, DType::kInt64, {1}, Values{0});
  const Tensor out(device, dtype, {2, 3});
  const Tensor state(device, type, {1});
  const Tensor flat = out.Slice(0, {6});
  const Format int8 = Format::Int(8);
  const auto fake = [&](const char* scheme, const ScaleTensors& given) {
    device.FakeQuantize(x, Scheme::Parse(scheme), given, {}, out);
  };
  const std::vector<std::pair<const char*, std::function<void()>>> calls = {
      {"out must have shape", [&] { device.Cast(x, int8, {}, flat); }},
      {"overlaps", [&] { device.Cast(out.Slice(0, {5}), int8, {}, out.Slice(1, {5})); }},
      {"random_bits",
       [&] {
         device.Cast(x, int8, {{}, true, {0, nullptr, 0, 24}}, out);
       }},
      {"scale_format", [&] { device.Cast(x, Format::E8m0(), {}, out); }},
      {"axis", [&] { fake("int8:axis=2", {}); }},
      {"scale", [&] { fake("int8:axis=0", {three}); }},
      {"not both",
       [&] {
         fake("int8", {one, one});
       }},
      {"zero_point", [&] { fake("int8:symmetric=false", {one}); }},
      {"out_grad", [&] { device.ClippedGradient(x, x.Slice(0, {6}), {}, {}, {}, out); }},
      {"scale", [&] { device.Quantize(x, {}, {}, {}, out, {}); }},
      {"scale", [&] { device.Dequantize(x, {}, {}, out); }},
      {"abs_max", [&] { device.FindAbsMax(x, 1, state, {}); }},
      {"round_type",
       [&] {
         device.AbsMaxFakeQuant(x, {{int8, 2, {}}, {}, true}, out, state);
       }},
      {"qmax",
       [&] {
         device.ClipAndFakeQuant(x, one, {{int8, 0, 0}, {}, true}, out);
       }},
      {"max_range", [&] { device.DequantizeLevels(x, one, {}, {}, 0, out); }},
      {"moving_rate",
       [&] {
         device.FindMovingAverageAbsMax(dtype, one, {one, one, {}}, 2, {state, state, state});
       }},
      {"window",
       [&] {
         device.FindRangeAbsMax(dtype, one, {{}, one}, iteration, {state.Slice(0, {0}), state});
       }},
  };
  for (const auto& [part, call] : calls) {
    EXPECT_TRUE(Refuses(call, part));
    ASSERT_TRUE(out.IsUnwritten() && state.IsUnwritten()) << part;
  }
}

DTYPE_TEST(EmptyTensorsStillHaveScales) {
  const Tensor x(device, dtype, {3, 0});
  const Tensor ranges(device, ScaleTypeOf(dtype), {3});
  device.Cast(x, Format::Int(8), {}, x);
  device.FakeQuantize(x, Scheme::Parse("nvfp4"), {}, {}, x);
  device.FindAbsMax(x, 0, ranges, {kNan});
  EXPECT_BITS(ranges.Read(), Values(3, kNan));
  device.AbsMaxFakeQuant(x, {{}, 0, true}, x, ranges);
  EXPECT_BITS(ranges.Read(), Values(3, 0));
  device.ClipAndFakeQuant(x, ranges, {{}, 0, false}, x);

  const Scheme scheme = Scheme::Parse("int8:axis=0,scale_format=float16");
  const Tensor codes(device, DType::kCode8, {3, 0});
  device.Quantize(x, scheme, {}, {}, codes, {ranges});
  EXPECT_BITS(ranges.Read(), Values(3, 0x1p-24));
  device.Dequantize(codes, scheme, {ranges}, x);
  EXPECT_TRUE(x.IsUnwritten() && codes.IsUnwritten());
}

}  // namespace
}  // namespace fakequant::testing

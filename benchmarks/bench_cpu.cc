// Each functor's time as a multiple of memcpy's on the same tensor: float32, one thread, with the
// output allocated beforehand.

#include <cstring>

#include "benchmarks/turns.h"

namespace fakequant::bench {
namespace {

struct Tensors {
  explicit Tensors(const Shape& shape)
      : input(Gaussian(ElementCount(shape))),
        output(Allocate<float>(ElementCount(shape))),
        upstream(Gaussian(ElementCount(shape))),
        x(input.get(), shape),
        out(output.get(), shape),
        ranges(std::max(shape[0], shape[1]), 3.0F),
        steps(x.size() / 32, 0.02F),
        step_grads(steps.size()),
        bytes(x.size()) {}

  std::shared_ptr<float> input, output, upstream;
  TensorView<const float> x;
  TensorView<float> out;
  std::vector<float> ranges, steps, step_grads;
  std::vector<uint8_t> bytes;
};

using Operation = std::function<void(const CPUContext&, Tensors&)>;

struct Row {
  std::string name;
  Operation run;
};

Operation GivenRange(const char* format, int round_type) {
  const LevelOptions options = {Format::Parse(format), round_type, {}};
  return [options](const CPUContext& context, Tensors& t) {
    const float range = 3;
    ClipAndFakeQuantDequantFunctor<CPUContext, float>()(context, t.x, {&range, {}}, options, t.out);
  };
}

Operation AbsMaxAndQuantize(std::optional<int> axis) {
  return [axis](const CPUContext& context, Tensors& t) {
    const Shape shape = axis ? Shape{t.x.shape[*axis]} : Shape{};
    AbsMaxFakeQuantFunctor<CPUContext, float>()(context, t.x, {{}, axis, true}, t.out,
                                                {t.ranges.data(), shape});
  };
}

Operation Cast(const char* name, Rounding rounding = Rounding::kNearestEven, bool saturate = true) {
  return [=, format = Format::Parse(name)](const CPUContext& context, Tensors& t) {
    CastFunctor<CPUContext, float>()(context, t.x, format, {rounding, saturate, {}}, t.out);
  };
}

Operation FakeQuantize(const char* text) {
  return [scheme = Scheme::Parse(text)](const CPUContext& context, Tensors& t) {
    FakeQuantizeFunctor<CPUContext, float>()(context, t.x, scheme, {}, t.out);
  };
}

// Forward and backward. They move five tensors, where a copy moves two.
Operation Learn(const char* text) {
  return [scheme = Scheme::Parse(text)](const CPUContext& context, Tensors& t) {
    const Shape shape = scheme.ScaleShape(t.x.shape);
    QuantizeOptions<float> options;
    const bool by_range = scheme.arithmetic == Arithmetic::kPaddle;
    (by_range ? options.given.range : options.given.scale).emplace(t.steps.data(), shape);
    Scales<float> grads;
    (by_range ? grads.range : grads.scale).emplace(t.step_grads.data(), shape);
    FakeQuantizeFunctor<CPUContext, float>()(context, t.x, scheme, options, t.out);
    LearnedGradientFunctor<CPUContext, float>()(context, t.x, {t.upstream.get(), t.x.shape}, scheme,
                                                options, Estimator::kClipped, t.out, grads);
  };
}

// The way back reads the last codes that were written, under the same scales for every group.
Operation Codes(const std::string& text, bool back) {
  return [back, scheme = Scheme::Parse(text)](const CPUContext& context, Tensors& t) {
    const TensorView<float> scale((back ? t.steps : t.step_grads).data(),
                                  scheme.ScaleShape(t.x.shape));
    const TensorView<void> codes(t.bytes.data(), t.x.shape);
    if (back) {
      DequantizeFunctor<CPUContext, float>()(context, codes, scheme, {scale, {}, {}, {}}, t.out);
    } else {
      QuantizeFunctor<CPUContext, float>()(context, t.x, scheme, {}, codes, {scale, {}, {}, {}});
    }
  };
}

// Forward and backward under a given range, with a mask between them or else with x.
Operation Clipped(const std::string& text, bool masks) {
  return [masks, scheme = Scheme::Parse(text)](const CPUContext& context, Tensors& t) {
    const TensorView<const float> upstream(t.upstream.get(), t.x.shape);
    QuantizeOptions<float> options;
    options.given.range.emplace(t.ranges.data(), Shape{});
    if (masks) options.mask.emplace(t.bytes.data(), t.x.shape);
    FakeQuantizeFunctor<CPUContext, float>()(context, t.x, scheme, options, t.out);
    if (masks) {
      MaskedGradientFunctor<CPUContext, float>()(context, upstream, *options.mask, t.out);
    } else {
      ClippedGradientFunctor<CPUContext, float>()(context, t.x, upstream, scheme, options, t.out);
    }
  };
}

std::vector<Row> Rows() {
  const Operation abs_max = [](const CPUContext& context, Tensors& t) {
    FindAbsMaxFunctor<CPUContext, float>()(context, t.x, {t.ranges.data(), {}});
  };
  std::vector<Row> rows = {
      {"abs-max", abs_max},
      {"given scale, int8, round_type 0", GivenRange("int8", 0)},
      {"given scale, int8, round_type 1", GivenRange("int8", 1)},
      {"given scale, float8_e4m3fn", GivenRange("float8_e4m3fn", 0)},
      {"abs-max and int8, per tensor", AbsMaxAndQuantize({})},
      {"abs-max and int8, axis 1", AbsMaxAndQuantize(1)},
      {"abs-max and int8, axis 0", AbsMaxAndQuantize(0)},
  };
  for (const char* format :
       {"int8", "float8_e4m3fn", "float4_e2m1fn", "bfloat16", "e5m0b15_none"}) {
    rows.push_back({std::string("cast, ") + format, Cast(format)});
  }
  rows.push_back(
      {"cast, float8_e5m2, not saturating", Cast("float8_e5m2", Rounding::kNearestEven, false)});
  for (const char* scheme :
       {"mxfp8", "mxfp4", "mxfp4:scale_rule=rceil", "mxint8", "int4:block=32", "int4:block=128",
        "int4:block=32,rounding=stochastic", "mxfp4:rounding=stochastic"}) {
    rows.push_back({scheme, FakeQuantize(scheme)});
  }
  rows.push_back({"nvfp4", FakeQuantize("nvfp4")});
  for (const char* scheme : {"q8_0", "q4_0", "iq4_nl", "nf4", "binary", "ternary:block=128"}) {
    rows.push_back({scheme, FakeQuantize(scheme)});
  }
  for (const char* format : {"int8", "float8_e4m3fn"}) {
    rows.push_back(
        {std::string("stochastic cast, ") + format, Cast(format, Rounding::kStochastic)});
  }
  for (const char* scheme : {"int8", "int8:axis=0", "int8:axis=1", "int8:arithmetic=paddle",
                             "float8_e4m3fn", "int4:block=32"}) {
    rows.push_back({std::string("learned, both passes, ") + scheme, Learn(scheme)});
  }
  for (const std::string scheme : {"int8", "int8:arithmetic=paddle", "float8_e4m3fn"}) {
    rows.push_back({"clipped by a mask, both passes, " + scheme, Clipped(scheme, true)});
    rows.push_back({"clipped by x, both passes, " + scheme, Clipped(scheme, false)});
  }
  for (const std::string scheme :
       {"int8:axis=0", "int4:block=32", "float8_e4m3fn:axis=0", "mxfp4"}) {
    rows.push_back({"quantize, " + scheme, Codes(scheme, false)});
    rows.push_back({"dequantize, " + scheme, Codes(scheme, true)});
  }
  return rows;
}

void AddRows(Tensors& tensors, const std::string& label) {
  const Call copy = [&] {
    std::memcpy(tensors.out.data, tensors.x.data, tensors.x.size() * sizeof(float));
  };
  for (const Row& row : Rows()) {
    const Call ours = [&tensors, run = row.run] { run(CPUContext(), tensors); };
    AddRow(label + row.name, [=] { return Pair{copy, ours}; });
  }
}

}  // namespace
}  // namespace fakequant::bench

int main(int argc, char** argv) {    // NOLINT(bugprone-exception-escape)
  using namespace fakequant::bench;  // NOLINT(google-build-using-namespace)
  Tensors small({256, 1024});
  Tensors large({4096, 4096});
  AddRows(small, "256x1024   ");
  AddRows(large, "4096x4096  ");
  RunRows(argc, argv);
}

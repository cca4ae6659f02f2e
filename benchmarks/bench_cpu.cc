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
        step_grads(steps.size()) {}

  std::shared_ptr<float> input, output, upstream;
  TensorView<const float> x;
  TensorView<float> out;
  std::vector<float> ranges, steps, step_grads;
};

using Operation = std::function<void(const CPUContext&, Tensors&)>;

struct Row {
  std::string name;
  // At most this many copies, for the small shape and the large one.
  double targets[2];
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
    options.given.scale.emplace(t.steps.data(), shape);
    Scales<float> grads;
    grads.scale.emplace(t.step_grads.data(), shape);
    FakeQuantizeFunctor<CPUContext, float>()(context, t.x, scheme, options, t.out);
    LearnedGradientFunctor<CPUContext, float>()(context, t.x, {t.upstream.get(), t.x.shape}, scheme,
                                                options, Estimator::kClipped, t.out, grads);
  };
}

std::vector<Row> Rows() {
  const Operation abs_max = [](const CPUContext& context, Tensors& t) {
    FindAbsMaxFunctor<CPUContext, float>()(context, t.x, {t.ranges.data(), {}});
  };
  std::vector<Row> rows = {
      {"abs-max", {1.0, 0.6}, abs_max},
      {"given scale, int8, round_type 0", {1.8, 1.0}, GivenRange("int8", 0)},
      {"given scale, int8, round_type 1", {1.8, 1.0}, GivenRange("int8", 1)},
      {"given scale, float8_e4m3fn", {1.8, 1.0}, GivenRange("float8_e4m3fn", 0)},
      {"abs-max and int8, per tensor", {2.5, 1.5}, AbsMaxAndQuantize({})},
      {"abs-max and int8, axis 1", {2.5, 1.5}, AbsMaxAndQuantize(1)},
      {"abs-max and int8, axis 0", {2.5, 1.1}, AbsMaxAndQuantize(0)},
  };
  for (const char* format :
       {"int8", "float8_e4m3fn", "float4_e2m1fn", "bfloat16", "e5m0b15_none"}) {
    rows.push_back({std::string("cast, ") + format, {1.6, 1.0}, Cast(format)});
  }
  rows.push_back({"cast, float8_e5m2, not saturating",
                  {1.6, 1.0},
                  Cast("float8_e5m2", Rounding::kNearestEven, false)});
  for (const char* scheme :
       {"mxfp8", "mxfp4", "mxfp4:scale_rule=rceil", "mxint8", "int4:block=32", "int4:block=128"}) {
    rows.push_back({scheme, {3.5, 1.2}, FakeQuantize(scheme)});
  }
  rows.push_back({"nvfp4", {4.5, 1.6}, FakeQuantize("nvfp4")});
  for (const char* scheme : {"q8_0", "q4_0", "iq4_nl", "nf4", "binary", "ternary:block=128"}) {
    rows.push_back({scheme, {kNoTarget, kNoTarget}, FakeQuantize(scheme)});
  }
  for (const char* format : {"int8", "float8_e4m3fn"}) {
    rows.push_back(
        {std::string("stochastic cast, ") + format, {9, 2.4}, Cast(format, Rounding::kStochastic)});
  }
  for (const char* scheme :
       {"int8", "int8:axis=0", "int8:axis=1", "float8_e4m3fn", "int4:block=32"}) {
    rows.push_back({std::string("learned, both passes, ") + scheme, {kNoTarget, 3}, Learn(scheme)});
  }
  return rows;
}

void AddRows(Tensors& tensors, const std::string& label, int size) {
  const Call copy = [&] {
    std::memcpy(tensors.out.data, tensors.x.data, tensors.x.size() * sizeof(float));
  };
  for (const Row& row : Rows()) {
    const Call ours = [&tensors, run = row.run] { run(CPUContext(), tensors); };
    AddRow(label + row.name, row.targets[size], [=] { return Pair{copy, ours}; });
  }
}

}  // namespace
}  // namespace fakequant::bench

int main(int argc, char** argv) {    // NOLINT(bugprone-exception-escape)
  using namespace fakequant::bench;  // NOLINT(google-build-using-namespace)
  Tensors small({256, 1024});
  Tensors large({4096, 4096});
  AddRows(small, "256x1024   ", 0);
  AddRows(large, "4096x4096  ", 1);
  RunRows(argc, argv);
}

// Each functor's time as a multiple of memcpy's on the same tensor: float32, one thread, with the
// output allocated beforehand. The two take turns, so that both see the same machine.

#include <benchmark/benchmark.h>

#include <algorithm>
#include <chrono>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <memory>
#include <random>
#include <string>
#include <vector>

#include "fakequant/fakequant.h"

namespace fakequant {
namespace {

struct Tensors {
  using Memory = std::unique_ptr<float, decltype(&std::free)>;

  explicit Tensors(const Shape& shape)
      : input(Allocate(shape)),
        output(Allocate(shape)),
        upstream(Allocate(shape)),
        x(input.get(), shape),
        out(output.get(), shape),
        ranges(std::max(shape[0], shape[1]), 3.0F),
        steps(x.size() / 32, 0.02F),
        step_grads(steps.size()) {
    std::mt19937 generator(0);
    std::normal_distribution<float> normal;
    std::generate_n(input.get(), x.size(), [&] { return normal(generator); });
    std::generate_n(upstream.get(), x.size(), [&] { return normal(generator); });
  }

  // Aligned as Paddle's and PyTorch's tensors are.
  static Memory Allocate(const Shape& shape) {
    return {static_cast<float*>(std::aligned_alloc(64, ElementCount(shape) * sizeof(float))),
            &std::free};
  }

  Memory input, output, upstream;
  TensorView<const float> x;
  TensorView<float> out;
  std::vector<float> ranges, steps, step_grads;
};

using Operation = std::function<void(const CPUContext&, Tensors&)>;

constexpr double kNoTarget = HUGE_VAL;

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

// The first call of a turn only warms the cache.
template <typename Function>
void TimeTurn(const Function& function, int calls, std::vector<double>& seconds) {
  for (int call = 0; call <= calls; ++call) {
    const auto start = std::chrono::steady_clock::now();
    function();
    benchmark::ClobberMemory();
    const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;
    if (call > 0) seconds.push_back(elapsed.count());
  }
}

double Median(std::vector<double> values) {
  std::sort(values.begin(), values.end());
  return values[values.size() / 2];
}

void Measure(benchmark::State& state, const Row& row, Tensors& tensors, double target, int calls) {
  const CPUContext context;
  const size_t bytes = tensors.x.size() * sizeof(float);
  std::vector<double> copy;
  std::vector<double> ours;
  while (state.KeepRunning()) {
    TimeTurn([&] { std::memcpy(tensors.out.data, tensors.x.data, bytes); }, calls, copy);
    TimeTurn([&] { row.run(context, tensors); }, calls, ours);
  }
  state.counters["copy"] = Median(copy);
  state.counters["ours"] = Median(ours);
  state.counters["target"] = target;
}

class TableReporter : public benchmark::BenchmarkReporter {
 public:
  bool ReportContext(const Context& /*context*/) override {
    std::printf("%s\n%-48s %10s %10s %7s %7s\n", CPUContext().isa().c_str(), "", "copy, us",
                "ours, us", "copies", "target");
    return true;
  }

  void ReportRuns(const std::vector<Run>& runs) override {
    for (const Run& run : runs) {
      const double copy = run.counters.at("copy");
      const double ours = run.counters.at("ours");
      const double target = run.counters.at("target");
      std::printf("%-48s %10.1f %10.1f %7.2f %7.1f%s\n", run.run_name.function_name.c_str(),
                  copy * 1e6, ours * 1e6, ours / copy, target,
                  ours / copy > target ? " missed" : "");
    }
  }
};

}  // namespace
}  // namespace fakequant

int main(int argc, char** argv) {  // NOLINT(bugprone-exception-escape)
  using namespace fakequant;       // NOLINT(google-build-using-namespace)
  benchmark::Initialize(&argc, argv);
  SetNumThreads(1);
  Tensors tensors[2] = {Tensors({256, 1024}), Tensors({4096, 4096})};
  for (const int large : {0, 1}) {
    for (const Row& row : Rows()) {
      const std::string name = (large != 0 ? "4096x4096  " : "256x1024   ") + row.name;
      benchmark::RegisterBenchmark(name.c_str(), [&tensors, row, large](benchmark::State& state) {
        Measure(state, row, tensors[large], row.targets[large], large != 0 ? 2 : 10);
      })->Iterations(large != 0 ? 8 : 50);
    }
  }
  TableReporter reporter;
  benchmark::RunSpecifiedBenchmarks(&reporter);
}

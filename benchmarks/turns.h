#pragma once

// What the C++ benchmarks share. Each row is the ratio of two calls that take turns, so that both
// see the same machine.

#include <benchmark/benchmark.h>

#include <algorithm>
#include <chrono>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <functional>
#include <memory>
#include <random>
#include <string>
#include <vector>

#include "fakequant/fakequant.h"

namespace fakequant::bench {

using Call = std::function<void()>;

// Aligned as Paddle's and PyTorch's tensors are.
template <typename T>
std::shared_ptr<T> Allocate(int64_t count) {
  return {static_cast<T*>(std::aligned_alloc(64, (count * sizeof(T) + 63) / 64 * 64)), &std::free};
}

// Normally distributed. The values repeat after a prime count, which no shape here divides.
inline std::shared_ptr<float> Gaussian(int64_t count) {
  constexpr int64_t kPeriod = 262147;
  auto values = Allocate<float>(count);
  std::mt19937 generator(0);
  std::normal_distribution<float> normal;
  for (int64_t i = 0; i < count; ++i) {
    values.get()[i] = i < kPeriod ? normal(generator) : values.get()[i - kPeriod];
  }
  return values;
}

// The first call of a turn only warms the cache.
inline void TimeTurn(const Call& call, std::vector<double>& seconds) {
  constexpr double kLeastTurn = 2e-3;
  call();
  double spent = 0;
  while (spent < kLeastTurn) {
    const auto start = std::chrono::steady_clock::now();
    call();
    benchmark::ClobberMemory();
    const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;
    seconds.push_back(elapsed.count());
    spent += elapsed.count();
  }
}

inline double Median(std::vector<double> values) {
  std::sort(values.begin(), values.end());
  return values[values.size() / 2];
}

struct Pair {
  Call base, ours;
  // How many times the base's work ours does.
  double work = 1;
};

// `make` runs only if the row is chosen, and its tensors last no longer than the row.
inline void AddRow(const std::string& name, const std::function<Pair()>& make) {
  constexpr int kTurns = 9;
  // NOLINTNEXTLINE(clang-analyzer-cplusplus.NewDeleteLeaks): the library owns it
  benchmark::RegisterBenchmark(name.c_str(), [=](benchmark::State& state) {
    SetNumThreads(1);
    const Pair pair = make();
    std::vector<double> base;
    std::vector<double> ours;
    while (state.KeepRunning()) {
      TimeTurn(pair.base, base);
      TimeTurn(pair.ours, ours);
    }
    state.counters["base"] = Median(base) * pair.work;
    state.counters["ours"] = Median(ours);
  })->Iterations(kTurns);
}

class TableReporter : public benchmark::BenchmarkReporter {
 public:
  bool ReportContext(const Context& /*context*/) override {
    std::printf("%-64s %10s %10s %7s\n", CPUContext().isa().c_str(), "base, us", "ours, us",
                "ratio");
    return true;
  }

  void ReportRuns(const std::vector<Run>& runs) override {
    for (const Run& run : runs) {
      const double base = run.counters.at("base");
      const double ours = run.counters.at("ours");
      std::printf("%-64s %10.1f %10.1f %7.2f\n", run.run_name.function_name.c_str(), base * 1e6,
                  ours * 1e6, ours / base);
    }
  }
};

inline void RunRows(int argc, char** argv) {
  benchmark::Initialize(&argc, argv);
  TableReporter reporter;
  benchmark::RunSpecifiedBenchmarks(&reporter);
}

}  // namespace fakequant::bench

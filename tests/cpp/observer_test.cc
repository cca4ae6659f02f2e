// ObserveFunctor and FoldFunctor, against a reference that keeps every update.

#include <algorithm>
#include <cfloat>
#include <utility>

#include "tests/cpp/support/suite.h"

namespace fakequant::testing {
namespace {

using internal::Observer;
using internal::ObserverMode;
using internal::ObserverRule;

constexpr DType kFloat = DType::kFloat32;
constexpr int64_t kWindow = 3;
constexpr Observer kObservers[] = {Observer::kMovingAverage, Observer::kRunningMax,
                                   Observer::kWindow, Observer::kLearned};

double Saturate(double value) { return std::min<double>(reference::Fit(value, kFloat), FLT_MAX); }

// A group's largest value and the magnitude of its most negative, as the scheme sees them.
struct Reach {
  double above = 0, below = 0;
};
// Absent where a group has no finite value.
using Update = std::vector<std::optional<Reach>>;

// What `rule` makes of a group's updates, if it has started.
std::optional<Reach> Summarize(const ObserverRule& rule, const std::vector<Reach>& updates) {
  const Observer observer = rule.observer;
  std::optional<Reach> result;
  const double rate = static_cast<float>(rule.moving_rate);
  const auto decay = [&](double sum, double value) {
    return Saturate(Saturate(rate * sum) + value);
  };
  Reach sums;
  double weight = 0;
  for (size_t i = 0; i < updates.size(); ++i) {
    const Reach next = {Saturate(updates[i].above), Saturate(updates[i].below)};
    if (observer == Observer::kLearned) {
      if (next.above > 0 || next.below > 0) return next;
      result = next;
    } else if (observer == Observer::kMovingAverage) {
      sums = {decay(sums.above, next.above), decay(sums.below, next.below)};
      weight = decay(weight, 1);
      result = {Saturate(sums.above / weight), Saturate(sums.below / weight)};
    } else if (observer == Observer::kRunningMax || i + kWindow >= updates.size()) {
      const Reach last = result.value_or(Reach{});
      result = {std::max(last.above, next.above), std::max(last.below, next.below)};
    }
  }
  return result;
}

// An observer on a device, and the reference beside it. Each call checks one against the other.
class Pair {
 public:
  Pair(Device& device, DType dtype, const Shape& shape, const char* scheme, Observer observer,
       double moving_rate = 0.9)
      : device_(device),
        dtype_(dtype),
        shape_(shape),
        scheme_(Scheme::Parse(scheme)),
        rule_{observer, moving_rate},
        two_levels_(scheme_.scale_format == ScaleFormat::kE4m3),
        groups_(two_levels_ ? 1 : ElementCount(scheme_.ScaleShape(shape))),
        extremes_(scheme_.symmetric ? groups_ : 2 * groups_),
        state_{Filled(extremes_, 0), Filled(groups_, 0),
               Filled(extremes_ * (observer == Observer::kWindow ? kWindow : 1), 0),
               Filled(extremes_, -1), Filled(groups_, 0)},
        x_(device, dtype, shape),
        first_(device, ScaleTypeOf(dtype), {groups_}),
        zero_point_(device, ScaleTypeOf(dtype), {groups_}),
        stored_(groups_),
        pending_(groups_) {}

  const ObserverTensors& state() const { return state_; }

  void Launch(ObserverMode mode) const {
    device_.Observe(x_, scheme_, rule_, mode, state_, {first_, first_, zero_point_, first_}, {});
  }

  // `launch` stands in for Launch, if it is given.
  void Observe(const Values& x, ObserverMode mode, const std::function<void()>& launch = {}) {
    x_.Write(x);
    launch ? launch() : Launch(mode);
    const Update own = Measure(x);
    std::vector<Reach> used;
    for (int64_t group = 0; group < groups_; ++group) {
      std::vector<Reach> updates = stored_[group];
      if (own[group] && mode != ObserverMode::kEvaluate) updates.push_back(*own[group]);
      used.push_back(Summarize(rule_, updates).value_or(own[group].value_or(Reach{})));
      if (mode == ObserverMode::kStore) stored_[group] = updates;
      if (mode != ObserverMode::kDefer || !own[group]) continue;
      const Reach last = pending_[group].value_or(Reach{});
      pending_[group] = {std::max(last.above, own[group]->above),
                         std::max(last.below, own[group]->below)};
    }
    CheckScales(used);
    CheckState();
    const auto is_empty = [](const auto& updates) { return updates.empty(); };
    const bool has_seen = std::none_of(stored_.begin(), stored_.end(), is_empty);
    if (mode != ObserverMode::kDefer && has_seen) CheckRecall();
  }

  void FoldPending() {
    device_.Fold(state_.pending, rule_, state_);
    for (int64_t group = 0; group < groups_; ++group) {
      if (const auto update = std::exchange(pending_[group], {})) stored_[group].push_back(*update);
    }
    CheckState();
  }

 private:
  Tensor Filled(int64_t count, double value) const {
    return {device_, kFloat, {count}, Values(count, value)};
  }

  Update Measure(const Values& x) const {
    const std::vector<int64_t> groups = reference::Groups(shape_, two_levels_ ? Scheme() : scheme_);
    Update update(groups_);
    for (size_t i = 0; i < x.size(); ++i) {
      if (!std::isfinite(x[i])) continue;
      Reach reach = update[groups[i]].value_or(Reach{});
      const bool by_magnitude = scheme_.symmetric && scheme_.format.is_signed();
      reach.above = std::max(reach.above, by_magnitude ? std::abs(x[i]) : x[i]);
      if (!scheme_.symmetric) reach.below = std::max(reach.below, -x[i]);
      update[groups[i]] = reach;
    }
    return update;
  }

  // It must round as the scales do that CheckScales has just passed.
  void CheckRecall() const {
    const Shape groups = two_levels_ ? Shape{} : scheme_.ScaleShape(shape_);
    ScaleTensors given;
    (two_levels_         ? given.tensor_scale
     : scheme_.symmetric ? given.range
                         : given.scale) = first_.Slice(0, groups);
    if (!scheme_.symmetric) given.zero_point = zero_point_.Slice(0, groups);
    const Tensor expected(device_, dtype_, shape_);
    const Tensor actual(device_, dtype_, shape_);
    device_.FakeQuantize(x_, scheme_, given, {}, expected);
    device_.Recall(x_, scheme_, rule_, state_, actual);
    EXPECT_BITS(actual.Read(), expected.Read());
  }

  // The scales are those computed for a tensor that has just these extremes.
  void CheckScales(const std::vector<Reach>& used) const {
    Values ranges;
    Values ends;
    for (const Reach& reach : used) {
      ranges.push_back(reach.above);
      ends.insert(ends.end(), {reach.above, -reach.below});
    }
    if (scheme_.symmetric && !two_levels_) {
      EXPECT_BITS(first_.Read(), ranges);
      return;
    }
    Scheme by_rows = scheme_;
    by_rows.axis.reset();
    by_rows.block = {2};
    const auto expected = reference::Quantize(ends, {groups_, 2}, ScaleTypeOf(dtype_), by_rows);
    EXPECT_BITS(first_.Read(), two_levels_ ? Values{expected.tensor_scale} : expected.scale);
    if (!two_levels_) {
      EXPECT_EQ(zero_point_.Read(), expected.zero_point);
    }
  }

  void CheckState() const {
    const Values counts = state_.count.Read();
    Values ranges(2 * groups_);
    Values pending(2 * groups_, -1);
    Values shares(groups_);
    for (int64_t group = 0; group < groups_; ++group) {
      const std::optional<Reach> range = Summarize(rule_, stored_[group]);
      EXPECT_EQ(counts[group] > 0, range.has_value()) << group;
      ranges[group] = range.value_or(Reach{}).above;
      ranges[groups_ + group] = range.value_or(Reach{}).below;
      const bool is_learned = rule_.observer == Observer::kLearned;
      const bool started = range && (!is_learned || range->above > 0 || range->below > 0);
      shares[group] = started ? 1 : 0;
      // A learned range that has started needs no more data.
      const std::optional<Reach>& waiting = pending_[group];
      if (!waiting || (is_learned && started)) continue;
      pending[group] = Saturate(waiting->above);
      pending[groups_ + group] = Saturate(waiting->below);
    }
    ranges.resize(extremes_);
    pending.resize(extremes_);
    EXPECT_BITS(state_.range.Read(), ranges);
    EXPECT_BITS(state_.pending.Read(), pending);
    EXPECT_BITS(state_.share.Read(), shares);
  }

  Device& device_;
  DType dtype_;
  Shape shape_;
  Scheme scheme_;
  ObserverRule rule_;
  bool two_levels_;
  int64_t groups_, extremes_;
  ObserverTensors state_;
  Tensor x_, first_, zero_point_;
  std::vector<std::vector<Reach>> stored_;
  Update pending_;
};

// Three rows of 16. In turn, a row has no finite value, is all zeros, or is all negative.
Values Batch(DType dtype, int step, double size) {
  Values x = RandomValues(48, dtype, step);
  for (size_t i = 0; i < x.size(); ++i) {
    const size_t kind = (i / 16 + step) % 7;
    const double non_finite = i % 2 == 0 ? -kNan : i % 4 == 1 ? kInf : -kInf;
    x[i] = kind == 0 || i % 16 == 5 ? non_finite
           : kind == 1              ? 0
                       : reference::Fit(size * (kind == 2 ? -std::abs(x[i]) : x[i]), dtype);
  }
  return x;
}

void ForEachPair(Device& device, DType dtype, const std::function<void(Pair&)>& test) {
  for (const Observer observer : kObservers) {
    for (const char* scheme :
         {"int8", "int8:axis=0", "uint4:axis=0", "uint4:axis=0,symmetric=false",
          "int4:symmetric=false,scale_rule=nudge", "nvfp4", "nvfp4:second_level=power_of_two"}) {
      SCOPED_TRACE(std::string(scheme) + ", observer " +
                   std::to_string(static_cast<int>(observer)));
      Pair pair(device, dtype, {3, 16}, scheme, observer);
      test(pair);
    }
  }
}

// The sizes fall for longer than the window, which wraps around three times.
DTYPE_TEST(SlowObserversStoreEachCall) {
  ForEachPair(device, dtype, [&](Pair& pair) {
    pair.Observe(Batch(dtype, 20, 1), ObserverMode::kEvaluate);
    pair.Observe(Values(48, kNan), ObserverMode::kStore);
    int step = 0;
    for (const double size : {1.0, 64.0, 8.0, 1.0, 0.125, 0.01, 2.0, 2.0, 32.0, 1.0, 0.5}) {
      pair.Observe(Batch(dtype, step++, size), ObserverMode::kStore);
    }
    pair.Observe(Values(48, -kInf), ObserverMode::kStore);
    pair.Observe(Batch(dtype, 21, 100), ObserverMode::kEvaluate);
  });
}

CONTEXT_TEST(AMovingAverageTakesItsRate) {
  const auto pair_at = [&](double rate) {
    return Pair(device, kFloat, {3, 16}, "int8:axis=0", Observer::kMovingAverage, rate);
  };
  for (const double rate : {0.0, 0.5, 0.999}) {
    Pair pair = pair_at(rate);
    for (int step = 0; step < 4; ++step) {
      pair.Observe(Batch(kFloat, step, 1 + step), ObserverMode::kStore);
      pair.Observe(Batch(kFloat, step + 7, 8), ObserverMode::kDefer);
      pair.FoldPending();
    }
  }
  for (const double rate : {-0.5, 1 - 1e-9, kNan}) {
    EXPECT_TRUE(Refuses([&] { pair_at(rate).Launch(ObserverMode::kStore); }, "moving_rate"));
  }
}

static_assert(ObserverRule{}.StartingCount() == 10);
static_assert(ObserverRule{Observer::kMovingAverage, 0.75}.StartingCount() == 4);
static_assert(ObserverRule{Observer::kWindow, 0.75}.StartingCount() == 1);

CONTEXT_TEST(ObserversDeferToTheFold) {
  ForEachPair(device, kFloat, [&](Pair& pair) {
    pair.FoldPending();
    int step = 0;
    for (const double size : {64.0, 8.0, 1.0, 0.125, 4.0}) {
      pair.Observe(Batch(kFloat, step, size), ObserverMode::kDefer);
      pair.Observe(Batch(kFloat, step + 7, size / 2), ObserverMode::kDefer);
      pair.FoldPending();
      ++step;
    }
    pair.FoldPending();
    pair.Observe(Batch(kFloat, 9, 100), ObserverMode::kEvaluate);
  });
}

DTYPE_TEST(ObserversFollowTheScaleRule) {
  const Tensor x(device, dtype, {4}, Values{-6, 1, kNan, 2});
  const Tensor used(device, ScaleTypeOf(dtype), {1});
  for (const auto& [text, range] : {std::pair("ternary", 3.0), {"int4:scale_rule=signed", 6.0}}) {
    const Pair pair(device, dtype, {4}, text, Observer::kRunningMax);
    device.Observe(x, Scheme::Parse(text), {Observer::kRunningMax}, ObserverMode::kStore,
                   pair.state(), {{}, used}, {});
    EXPECT_BITS(used.Read(), {range});
  }
}

DTYPE_TEST(ObserverStateSaturates) {
  for (const Observer observer : kObservers) {
    Pair pair(device, dtype, {2}, "int8", observer);
    for (int i = 0; i < 3; ++i) pair.Observe({1, -reference::Largest(dtype)}, ObserverMode::kStore);
  }
}

CONTEXT_TEST(LearnedRangeKeepsAShareOfItsStart) {
  const Tensor x(device, kFloat, {5}, Values(5, 8));
  const Tensor used(device, kFloat, {5});
  Pair pair(device, kFloat, {5}, "int8:axis=0", Observer::kLearned);
  pair.Observe(Values(5, 8), ObserverMode::kStore);
  const Values driven = {3, 0x1p-20, -2, kNan, kInf};
  const Values usable = {3, 0.0625, 8, 8, FLT_MAX};
  pair.state().range.Write(driven);
  for (const ObserverMode mode : {ObserverMode::kEvaluate, ObserverMode::kStore}) {
    device.Observe(x, Scheme::Parse("int8:axis=0"), {Observer::kLearned}, mode, pair.state(),
                   {{}, used}, {});
    EXPECT_BITS(used.Read(), usable);
    EXPECT_BITS(pair.state().range.Read(), mode == ObserverMode::kStore ? usable : driven);
  }
}

// A quarter of a state with the range 8, and three quarters of a blank one.
CONTEXT_TEST(AnAverageOfStatesIsDividedByItsShare) {
  for (const Observer observer : kObservers) {
    Pair pair(device, kFloat, {1}, "int8", observer);
    pair.Observe({8}, ObserverMode::kStore);
    const ObserverTensors& state = pair.state();
    for (const Tensor* part : {&state.range, &state.count, &state.history, &state.share}) {
      Values values = part->Read();
      for (double& value : values) value /= 4;
      part->Write(values);
    }
    const Tensor used(device, kFloat, {1});
    device.Observe(Tensor(device, kFloat, {1}, Values(1, 100)), Scheme::Parse("int8"), {observer},
                   ObserverMode::kEvaluate, state, {{}, used}, {});
    EXPECT_BITS(used.Read(), {8});
  }
}

// On a GPU it is one graph, so the capture fails if any part waits for the device.
CONTEXT_TEST(SlowCapturedObserverSeesNewInput) {
  const Shape shape = {2, 40000};
  for (const Observer observer : kObservers) {
    Pair pair(device, kFloat, shape, "uint4:axis=0,symmetric=false", observer);
    const auto step = device.Capture([&] { pair.Launch(ObserverMode::kStore); });
    for (const int seed : {1, 2}) {
      pair.Observe(RandomValues(ElementCount(shape), kFloat, seed), ObserverMode::kStore, step);
    }
  }
}

CONTEXT_TEST(CapturedFoldSeesNewExtremes) {
  const Pair pair(device, kFloat, {1}, "int8", Observer::kRunningMax);
  const Tensor extremes(device, kFloat, {1});
  const auto fold =
      device.Capture([&] { device.Fold(extremes, {Observer::kRunningMax}, pair.state()); });
  for (const double value : {2, 5}) {
    extremes.Write({value});
    fold();
    EXPECT_BITS(pair.state().range.Read(), {value});
  }
}

CONTEXT_TEST(ObserverIgnoresAnEmptyBatchAndRefusesBadState) {
  Pair pair(device, kFloat, {1, 2}, "int8:axis=1", Observer::kMovingAverage);
  pair.Observe({3, -4}, ObserverMode::kStore);
  const Tensor used(device, kFloat, {2});
  const auto observe = [&](const Shape& shape, const ObserverTensors& state,
                           const ScaleTensors& out) {
    device.Observe(Tensor(device, kFloat, shape), Scheme::Parse("int8:axis=1"),
                   {Observer::kMovingAverage}, ObserverMode::kStore, state, out, {});
  };
  observe({0, 2}, pair.state(), {{}, used});
  EXPECT_BITS(used.Read(), {3, 4});

  ObserverTensors ragged = pair.state();
  ragged.history = Tensor(device, kFloat, {3});
  EXPECT_TRUE(Refuses([&] { observe({1, 3}, pair.state(), {{}, used}); }, "2 channels"));
  EXPECT_TRUE(Refuses([&] { observe({1, 2}, ragged, {{}, used}); }, "history"));
  EXPECT_TRUE(Refuses([&] { observe({1, 2}, pair.state(), {used}); }, "range"));
  EXPECT_TRUE(
      Refuses([&] { device.Fold(ragged.history, {Observer::kWindow}, pair.state()); }, "extremes"));
  EXPECT_BITS(pair.state().range.Read(), {3, 4});
  EXPECT_BITS(pair.state().count.Read(), {1, 1});
}

DTYPE_TEST(ObserversOfTensorsLargeEnoughForFlatKernels) {
  const Shape shape = {40, 160};
  for (const char* text : {"int8", "float8_e4m3fn:axis=0", "int8:axis=1,arithmetic=paddle",
                           "uint8:symmetric=false,axis=1", "nvfp4"}) {
    Pair pair(device, dtype, shape, text, Observer::kMovingAverage);
    for (const uint64_t seed : {1, 2}) {
      pair.Observe(RandomValues(ElementCount(shape), dtype, seed, Mix::kWild),
                   ObserverMode::kStore);
    }
  }
}

DTYPE_TEST(SampleTellsInputsApart) {
  const Pair pair(device, dtype, {1000}, "int8", Observer::kRunningMax);
  const Tensor range(device, ScaleTypeOf(dtype), {1});
  const auto sample = [&](uint64_t seed, ObserverMode mode) {
    const Tensor out(device, DType::kInt64, {});
    device.Observe(Tensor(device, dtype, {1000}, RandomValues(1000, dtype, seed)), {},
                   {Observer::kRunningMax}, mode, pair.state(), {{}, range}, out);
    return out.Read();
  };
  const Values first = sample(1, ObserverMode::kStore);
  EXPECT_NE(sample(2, ObserverMode::kStore), first);
  EXPECT_EQ(sample(1, ObserverMode::kEvaluate), first);
}

}  // namespace
}  // namespace fakequant::testing

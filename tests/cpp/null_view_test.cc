// Each view of each functor, in turn, has no data.

#include <algorithm>

#include "tests/cpp/support/suite.h"

namespace fakequant::testing {
namespace {

// Makes views of ones, of which that with the number `null` has no data.
class Views {
 public:
  explicit Views(int null) : null_(null) {}

  template <typename T = float>
  TensorView<T> Next(const Shape& shape = {2}) {
    const auto memory = std::make_shared<std::vector<T>>(ElementCount(shape), T{1});
    unchanged_.emplace_back([memory] { return *memory == std::vector<T>(memory->size(), T{1}); });
    return {static_cast<int>(unchanged_.size()) - 1 == null_ ? nullptr : memory->data(), shape};
  }
  TensorView<float> One() { return Next({}); }
  TensorView<void> Codes() { return {Next<int8_t>().data, {2}}; }
  TensorView<const void> ReadCodes() { return {Next<int8_t>().data, {2}}; }
  internal::ObserverState State() { return {One(), One(), One(), One(), One()}; }

  int count() const { return static_cast<int>(unchanged_.size()); }
  bool Unchanged() const {
    return std::all_of(unchanged_.begin(), unchanged_.end(), [](const auto& is) { return is(); });
  }

 private:
  int null_;
  std::vector<std::function<bool()>> unchanged_;
};

template <template <typename, typename> class Functor>
constexpr Functor<CPUContext, float> kRun;

TEST(NullViews, AreRefusedBeforeAnythingIsWritten) {
  const CPUContext cpu;
  const Scheme int8 = Scheme::Parse("int8");
  const Scheme shifted = Scheme::Parse("uint8:symmetric=false");
  const Scheme nvfp4 = Scheme::Parse("nvfp4");
  const Calibration calibration = {int8};
  const Shape cells = calibration.HistogramShape({2});
  const auto none = std::nullopt;
  const internal::ObserverRule observer = {internal::Observer::kRunningMax};
  const auto store = internal::ObserverMode::kStore;
  const std::vector<std::function<void(Views&)>> calls = {
      [&](Views& v) { kRun<CastFunctor>(cpu, v.Next(), int8.format, {}, v.Next()); },
      [&](Views& v) {
        kRun<FakeQuantizeFunctor>(cpu, v.Next(), shifted, {{v.One(), none, v.One(), none}, {}},
                                  v.Next());
      },
      [&](Views& v) {
        kRun<FakeQuantizeFunctor>(cpu, v.Next(), nvfp4, {{none, v.Next({1}), none, v.One()}, {}},
                                  v.Next());
      },
      [&](Views& v) { kRun<ClippedGradientFunctor>(cpu, v.Next(), v.Next(), int8, {}, v.Next()); },
      [&](Views& v) {
        kRun<LearnedGradientFunctor>(cpu, v.Next(), v.Next(), shifted,
                                     {{v.One(), none, v.One(), none}, {}}, Estimator::kClipped,
                                     v.Next(), {v.One(), none, v.One(), none});
      },
      [&](Views& v) {
        kRun<QuantizeFunctor>(cpu, v.Next(), shifted, {}, v.Codes(),
                              {v.One(), none, v.One(), none});
      },
      [&](Views& v) {
        kRun<QuantizeFunctor>(cpu, v.Next(), nvfp4, {}, v.Codes(),
                              {v.Next({1}), none, none, v.One()});
      },
      [&](Views& v) {
        kRun<DequantizeFunctor>(cpu, v.ReadCodes(), int8, {v.One(), none, none, none}, v.Next());
      },
      [&](Views& v) {
        PackFunctor<CPUContext>()(cpu, v.ReadCodes(), int8.format, v.Next<uint8_t>());
      },
      [&](Views& v) {
        UnpackFunctor<CPUContext>()(cpu, v.Next<uint8_t>(), int8.format, v.Codes());
      },
      [&](Views& v) { kRun<FindAbsMaxFunctor>(cpu, v.Next(), v.One()); },
      [&](Views& v) { kRun<FindChannelAbsMaxFunctor>(cpu, v.Next(), 0, v.Next()); },
      [&](Views& v) {
        kRun<FindMovingAverageAbsMaxFunctor>(cpu, v.One(), {v.One(), v.One(), v.One()}, 0.9,
                                             {v.One(), v.One(), v.One()});
      },
      [&](Views& v) {
        kRun<FindRangeAbsMaxFunctor>(cpu, v.One(), {v.Next(), v.One()}, v.Next<int64_t>({}),
                                     {v.Next(), v.One()});
      },
      [&](Views& v) { kRun<ClipAndFakeQuantFunctor>(cpu, v.Next(), v.One(), {}, v.Next()); },
      [&](Views& v) { kRun<ClipAndFakeQuantDequantFunctor>(cpu, v.Next(), v.One(), {}, v.Next()); },
      [&](Views& v) {
        kRun<ChannelClipAndFakeQuantFunctor>(cpu, v.Next(), v.Next(), 0, {}, v.Next());
      },
      [&](Views& v) {
        kRun<ChannelClipFakeQuantDequantFunctor>(cpu, v.Next(), v.Next(), 0, {}, v.Next());
      },
      [&](Views& v) { kRun<AbsMaxFakeQuantFunctor>(cpu, v.Next(), {}, v.Next(), v.One()); },
      [&](Views& v) {
        kRun<DequantizeLevelsFunctor>(cpu, v.Next(), {v.One(), none, v.One()}, v.Next());
      },
      [&](Views& v) { kRun<AbsPercentileFunctor>(cpu, v.Next(), none, 50, v.One()); },
      [&](Views& v) { kRun<HistogramFunctor>(cpu, v.Next(), calibration, v.Next<int64_t>(cells)); },
      [&](Views& v) {
        MergeHistograms(calibration, v.Next<int64_t>(cells), v.Next<int64_t>(cells));
      },
      [&](Views& v) {
        SearchHistograms(calibration, v.Next<int64_t>(cells), v.Next<double>({}),
                         v.Next<double>({}));
      },
      [&](Views& v) {
        kRun<internal::ObserveFunctor>(cpu, v.Next(), int8, observer, store, v.State(),
                                       {none, v.One(), none, none}, v.Next<int64_t>({}));
      },
      [&](Views& v) {
        kRun<internal::RecallFunctor>(cpu, v.Next(), int8, observer, v.State(), {}, v.Next());
      },
      [&](Views& v) {
        kRun<FakeQuantizeFunctor>(cpu, v.Next(), int8, {{}, {}, false, v.Next<uint8_t>()},
                                  v.Next());
      },
      [&](Views& v) { kRun<MaskedGradientFunctor>(cpu, v.Next(), v.Next<uint8_t>(), v.Next()); },
      [&](Views& v) { internal::FoldFunctor<CPUContext>()(cpu, v.One(), observer, v.State()); },
  };
  for (size_t i = 0; i < calls.size(); ++i) {
    for (int null = 0, count = 1; null < count; ++null) {
      Views views(null);
      EXPECT_TRUE(Refuses([&] { calls[i](views); }, "null")) << "call " << i << ", view " << null;
      EXPECT_TRUE(views.Unchanged()) << "call " << i << ", view " << null;
      count = views.count();
    }
  }
}

TEST(NullViews, WillDoForAnEmptyTensor) {
  const TensorView<float> empty(nullptr, {0, 3});
  EXPECT_NO_THROW(kRun<FakeQuantizeFunctor>(CPUContext(), empty, {}, {}, empty));
}

}  // namespace
}  // namespace fakequant::testing

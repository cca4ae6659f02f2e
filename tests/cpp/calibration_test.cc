// HistogramFunctor and AbsPercentileFunctor, against sorted values and bins found by arithmetic.

#include <algorithm>
#include <numeric>
#include <tuple>

#include "funcs/calibration/histogram.h"
#include "tests/cpp/support/suite.h"

namespace fakequant::testing {
namespace {

using Method = CalibrationMethod;

struct Channels {
  Shape shape;
  std::optional<int> axis;
};

// Long and short runs, columns with ragged ends, and more than one block or strip of each.
const Channels kLayouts[] = {{{}, {}},       {{17001}, {}},   {{3, 301}, 0},  {{4101, 2}, 1},
                             {{35, 19}, -1}, {{21, 5, 3}, 1}, {{2, 3, 37}, 1}};

std::vector<Values> ByChannel(const Values& values, const Channels& layout) {
  if (!layout.axis) return {values};
  const Shape& shape = layout.shape;
  const size_t axis = (*layout.axis + shape.size()) % shape.size();
  const int64_t run = ElementCount(Shape(shape.begin() + axis + 1, shape.end()));
  std::vector<Values> channels(shape[axis]);
  for (size_t i = 0; i < values.size(); ++i) channels[i / run % shape[axis]].push_back(values[i]);
  return channels;
}

double SortedPercentile(const Values& values, double percentile) {
  Values sorted;
  for (const double value : values) {
    if (std::isfinite(value)) sorted.push_back(std::abs(value));
  }
  std::sort(sorted.begin(), sorted.end());
  for (size_t i = 0; i < sorted.size(); ++i) {
    if (100.0 * (i + 1) >= percentile * sorted.size()) return sorted[i];
  }
  return 0;
}

Calibration Make(const char* text, Method method, std::optional<int> axis = {}) {
  Calibration calibration = {Scheme::Parse(text), method};
  calibration.scheme.axis = axis;
  return calibration;
}

Tensor NoCounts(Device& device, const Calibration& calibration, const Shape& x) {
  const Shape shape = calibration.HistogramShape(x);
  return {device, DType::kInt64, shape, Values(ElementCount(shape))};
}

std::vector<int64_t> Cells(Device& device, const Tensor& histograms) {
  std::vector<int64_t> cells(ElementCount(histograms.shape()));
  device.Copy(cells.data(), histograms.As<int64_t>().data, cells.size() * sizeof(int64_t));
  return cells;
}

// The row from kZeroCell on.
Values ExpectedCounts(Values values, const internal::Binning& binning) {
  double largest = 0;
  for (double& value : values) {
    if (!std::isfinite(value)) continue;
    if (binning.signs == internal::Signs::kPositive) value = std::max(value, 0.0);
    largest = std::max(largest, std::abs(value));
  }
  int limit = 0;
  std::frexp(largest, &limit);
  const int lowest_octave = limit - (binning.bins >> binning.bits) + 1;
  const bool apart = binning.signs == internal::Signs::kApart;
  Values row(binning.width);
  for (const double value : values) {
    if (value == 0 || !std::isfinite(value)) {
      ++row[value == 0 ? internal::kZeroCell : internal::kNonFiniteCell];
      continue;
    }
    const int octave = std::max(std::ilogb(value), lowest_octave);
    const auto steps = static_cast<int>(std::ldexp(std::abs(value), binning.bits - octave));
    const int below_top = binning.bins - 1 - (((octave - lowest_octave) << binning.bits) + steps);
    ++row[internal::kTopBinCell + (apart ? 2 * below_top + (value < 0 ? 1 : 0) : below_top)];
  }
  return {row.begin() + internal::kZeroCell, row.end()};
}

Values Scaled(Values values, int exponent, DType dtype) {
  for (double& value : values) value = reference::Fit(std::ldexp(value, exponent), dtype);
  return values;
}

DTYPE_TEST(HistogramsCountEveryValueInItsBin) {
  using internal::Signs;
  const std::tuple<const char*, Method, Signs, int> settings[] = {
      {"int8", Method::kKl, Signs::kIgnored, 11},
      {"int4", Method::kMse, Signs::kApart, 7},
      {"uint8", Method::kPercentile, Signs::kPositive, 6}};
  const int subnormal = std::ilogb(reference::Beside(0, dtype, 1)) + 4;
  int turn = static_cast<int>(dtype);
  for (const Channels& layout : kLayouts) {
    // In turns, so that each layout meets each setting and each kind of values in some dtype.
    const auto& [scheme, method, signs, bits] = settings[++turn % 3];
    const Calibration calibration = Make(scheme, method, layout.axis);
    const Values values = Scaled(RandomValues(ElementCount(layout.shape), dtype, turn,
                                              turn % 4 == 0 ? Mix::kWild : Mix::kFinite),
                                 turn % 4 == 1 ? subnormal : 0, dtype);
    const Tensor histograms = NoCounts(device, calibration, layout.shape);
    device.Histogram(Tensor(device, dtype, layout.shape, values, turn % 2), calibration,
                     histograms);

    const Values cells = histograms.Read();
    const auto width = static_cast<int>(histograms.shape()[1]);
    const int bins = (width - internal::kTopBinCell) / (signs == Signs::kApart ? 2 : 1);
    const internal::Binning binning = {signs, bits, bins, width};
    auto row = cells.begin();
    for (const Values& channel : ByChannel(values, layout)) {
      ASSERT_BITS(Values(row + internal::kZeroCell, row + binning.width),
                  ExpectedCounts(channel, binning))
          << "in turn " << turn;
      row += binning.width;
    }
  }
}

CONTEXT_TEST(HistogramsGrowAndMergeWithoutLosingACount) {
  constexpr int64_t kRows = 150;
  for (const Method method : {Method::kAbsMax, Method::kPercentile, Method::kMse, Method::kKl}) {
    const Calibration calibration = Make("int8", method, 1);
    const auto count = [&](const Values& values, const Tensor& into) {
      const Shape shape = {static_cast<int64_t>(values.size()) / 2, 2};
      device.Histogram(Tensor(device, DType::kFloat32, shape, values), calibration, into);
      return Cells(device, into);
    };
    const auto fresh = [&] { return NoCounts(device, calibration, {0, 2}); };
    const Tensor streamed = fresh();
    std::vector<int64_t> merged = Cells(device, streamed);
    Values all;
    // About 1e-7, then 1e4, among steps of less and of more than any histogram spans.
    for (const int exponent : {-1000, -140, -23, -22, 13, 10, 16}) {
      const Values batch =
          Scaled(RandomValues(2 * kRows, DType::kFloat32, exponent), exponent, DType::kFloat32);
      all.insert(all.end(), batch.begin(), batch.end());
      const std::vector<int64_t> alone = count(batch, fresh());
      MergeHistograms(calibration, {alone.data(), streamed.shape()},
                      {merged.data(), streamed.shape()});
      const std::vector<int64_t> at_once = count(all, fresh());
      ASSERT_TRUE(count(batch, streamed) == at_once) << "at 2^" << exponent;
      ASSERT_TRUE(merged == at_once) << "at 2^" << exponent;
    }
    if (method == Method::kAbsMax) continue;
    const auto row_end = merged.begin() + streamed.shape()[1];
    EXPECT_EQ(std::accumulate(merged.begin() + internal::kZeroCell, row_end, int64_t{0}),
              7 * kRows);
  }
}

CONTEXT_TEST(HistogramsOfACapturedGraphGiveThePercentile) {
  const Channels layout = {{400, 3}, 1};
  Calibration calibration = Make("int8", Method::kPercentile, layout.axis);
  calibration.percentile = 75;
  const Tensor x(device, DType::kFloat32, layout.shape);
  const Tensor histograms = NoCounts(device, calibration, layout.shape);
  const auto replay = device.Capture([&] { device.Histogram(x, calibration, histograms); });
  Values all;
  for (const int exponent : {0, 3}) {
    const Values batch = Scaled(RandomValues(1200, x.dtype(), exponent), exponent, x.dtype());
    all.insert(all.end(), batch.begin(), batch.end());
    x.Write(batch);
    replay();
  }
  const std::vector<int64_t> cells = Cells(device, histograms);
  Values low(3), high(3);
  EXPECT_FALSE(SearchHistograms(calibration, {cells.data(), histograms.shape()}, {low.data(), {3}},
                                {high.data(), {3}}));
  const std::vector<Values> channels = ByChannel(all, layout);
  for (int i = 0; i < 3; ++i) {
    const double expected = SortedPercentile(channels[i], 75);
    EXPECT_NEAR(high[i], expected, expected / 100);
    EXPECT_EQ(low[i], -high[i]);
  }
}

double Calibrated(Device& device, const Calibration& calibration, const Values& values) {
  const Tensor histograms = NoCounts(device, calibration, ShapeOf(values));
  device.Histogram(Tensor(device, DType::kFloat64, ShapeOf(values), values), calibration,
                   histograms);
  const std::vector<int64_t> cells = Cells(device, histograms);
  double low = 0, high = 0;
  SearchHistograms(calibration, {cells.data(), histograms.shape()}, {&low, {1}}, {&high, {1}});
  return high;
}

CONTEXT_TEST(KlCutsOffOnlyATail) {
  constexpr int kCount = 4000;
  Values far, exponential, peaked;
  for (int i = 0; i < kCount; ++i) {
    const double share = (i + 0.5) / kCount;
    far.push_back(0.2 + 0.8 * share);
    exponential.push_back(-std::log(share));
    // As from a softmax: nearly all are tiny, and the few others carry the signal.
    peaked.push_back(i % 200 == 0 ? 0.5 + share / 2 : std::pow(share, 8) / 15);
  }
  for (const char* scheme : {"int2", "int4", "int8"}) {
    for (const Values& values : {far, exponential, peaked}) {
      EXPECT_GE(Calibrated(device, Make(scheme, Method::kKl), values), SortedPercentile(values, 99))
          << scheme;
    }
  }
  EXPECT_GT(Calibrated(device, Make("int8", Method::kKl), peaked), 0.5);
  EXPECT_LT(Calibrated(device, Make("int4", Method::kKl), exponential), exponential[0]);
}

CONTEXT_TEST(APercentileDoesNotEraseSparseData) {
  Values one_hot(200);
  one_hot[7] = 3;
  Calibration calibration = Make("int8", Method::kPercentile);
  calibration.percentile = 99;
  EXPECT_EQ(Calibrated(device, calibration, one_hot), 3);
}

CONTEXT_TEST(HistogramsOfAnotherShapeAreRefused) {
  const Calibration calibration = Make("int8", Method::kKl, 0);
  const Tensor histograms(device, DType::kInt64, calibration.HistogramShape({2, 3}));
  const Tensor x(device, DType::kFloat32, {3, 2});
  EXPECT_TRUE(Refuses([&] { device.Histogram(x, calibration, histograms); }, "histograms must"));
  EXPECT_TRUE(Refuses([&] { device.Histogram(x, Make("mxfp4", Method::kMse), histograms); },
                      "nothing to calibrate"));
  EXPECT_TRUE(histograms.IsUnwritten());
}

DTYPE_TEST(AbsPercentileIsExact) {
  std::vector<Channels> layouts(std::begin(kLayouts), std::end(kLayouts));
  layouts.insert(layouts.end(), {{{0, 3}, 1}, {{0, 3}, 0}, {{1, 300}, 1}});
  int turn = static_cast<int>(dtype);
  for (const Channels& layout : layouts) {
    const double percentile = Values{0.001, 50, 87.5, 100}[++turn % 4];
    const Values values = RandomValues(ElementCount(layout.shape), dtype, turn, Mix::kWild);
    Values expected;
    for (const Values& channel : ByChannel(values, layout)) {
      expected.push_back(SortedPercentile(channel, percentile));
    }
    const Tensor x(device, dtype, layout.shape, values, turn % 2);
    const Tensor out(device, ScaleTypeOf(dtype), ShapeOf(expected));
    if (!device.AbsPercentile(x, layout.axis, percentile, out)) {
      GTEST_SKIP() << "this emulator has no library to sort with";
    }
    ASSERT_BITS(out.Read(), expected) << "in turn " << turn;
    EXPECT_TRUE(Refuses([&] { device.AbsPercentile(x, layout.axis, 0, out); }, "above 0"));
    EXPECT_TRUE(Refuses(
        [&] {
          device.AbsPercentile(x, layout.axis, 50, out.Slice(0, {2, 2}));
        },
        "out must"));
  }
}

}  // namespace
}  // namespace fakequant::testing

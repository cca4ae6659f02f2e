#include <algorithm>
#include <cfloat>
#include <cmath>

#include "core/checks.h"
#include "core/float_environment.h"
#include "funcs/math/requantize.h"

namespace fakequant {

void internal::CheckScale(const char* name, float scale) {
  if (!(scale > 0 && scale <= FLT_MAX)) Fail(name, " must be positive and finite, got ", scale);
}

void internal::CheckGrid(const CodeGrid& grid) {
  CheckScale("a grid's scale", grid.scale);
  if (grid.low > grid.high || std::min(grid.low, grid.zero_point) < 0 ||
      std::max(grid.high, grid.zero_point) > 255) {
    Fail("a grid's codes must lie in order within 0 to 255, got ", grid.low, " to ", grid.high,
         " with zero point ", grid.zero_point);
  }
}

using namespace internal;  // NOLINT(google-build-using-namespace)

void FoldIntoLayer(const TensorView<const double>& factor, const TensorView<const double>& bias,
                   float input_scale, const IntegerLayer& layer) {
  const DefaultFloatEnvironment environment;
  const Shape& shape = layer.codes.shape;
  if (shape.size() != 2) Fail("codes must be a matrix, got shape ", ShapeText(shape));
  const int64_t rows = shape[0], cols = shape[1];
  const auto column = [&](const char* name, const auto& view) {
    CheckShape(name, view.shape, {rows});
    return CheckData(name, view);
  };
  const double *factors = column("factor", factor), *biases = column("bias", bias);
  float* const scales = column("scales", layer.scales);
  int32_t* const bias_codes = column("the layer's bias", layer.bias);
  int8_t* const codes = CheckData("codes", layer.codes);
  CheckScale("input_scale", input_scale);

  // Half of int32 is left for the sum. Any unit is a normal number, which no engine flushes.
  const auto least_scale = [&](int64_t row) {
    return std::max(std::abs(biases[row]) * 0x1p-30, 0x1p-100) / input_scale;
  };
  for (int64_t row = 0; row < rows; ++row) {
    const double most = FLT_MAX / std::max<double>(input_scale, 1);
    if (!(std::abs(factors[row] * scales[row]) <= most && least_scale(row) <= most)) {
      Fail("output ", row, " has a scale or a bias that is not finite in float32");
    }
  }
  for (int64_t row = 0; row < rows; ++row) {
    const double folded = factors[row] * scales[row];
    const double least = std::max<double>(least_scale(row), FLT_MIN);
    scales[row] = static_cast<float>(std::max(std::abs(folded), least));
    bias_codes[row] = static_cast<int32_t>(std::rint(biases[row] / (input_scale * scales[row])));
    if (folded >= least) continue;
    const auto ratio = static_cast<float>(folded / std::max(std::abs(folded), least));
    for (int8_t* code = codes + row * cols; code < codes + (row + 1) * cols; ++code) {
      const float level = host::RoundEvenInteger(static_cast<float>(*code) * ratio);
      *code = static_cast<int8_t>(std::min(level, 127.0F));
    }
  }
}

namespace {

// With `a` first.
bool AddsAlike(const CodeGrid& a, const CodeGrid& b, const CodeGrid& sum) {
  const float ra = a.scale / sum.scale, rb = b.scale / sum.scale;
  const auto za = static_cast<float>(a.zero_point), zb = static_cast<float>(b.zero_point);
  const auto zero = static_cast<float>(sum.zero_point);
  const float fused = zero - std::fma(ra, za, rb * zb), plain = zero - (ra * za + rb * zb);
  // The engine adds the zero point before it rounds.
  const CodeGrid codes = {1, 0, sum.low, sum.high};
  // No formula is further than this from another.
  const float near = (ra + rb + 1) * 0x1p-13F;
  for (int i = a.low; i <= a.high; ++i) {
    for (int j = b.low; j <= b.high; ++j) {
      const auto x = static_cast<float>(i), y = static_cast<float>(j);
      const float steps = ((x - za) * a.scale + (y - zb) * b.scale) / sum.scale;
      const float level = host::LevelOn(sum, steps);
      if (std::abs(std::abs(steps - level) - 0.5F) > near) continue;
      for (const float theirs :
           {std::fma(x, ra, std::fma(y, rb, fused)), (x * ra + plain) + y * rb}) {
        if (host::LevelOn(codes, theirs) != level + zero) return false;
      }
    }
  }
  return true;
}

}  // namespace

bool AddIsExact(const CodeGrid& a, const CodeGrid& b, const CodeGrid& sum) {
  const DefaultFloatEnvironment environment;
  for (const CodeGrid& grid : {a, b, sum}) CheckGrid(grid);
  return AddsAlike(a, b, sum) && AddsAlike(b, a, sum);
}

bool MeanIsExact(const CodeGrid& x, int64_t count, const CodeGrid& mean) {
  const DefaultFloatEnvironment environment;
  for (const CodeGrid& grid : {x, mean}) CheckGrid(grid);
  if (count < 1) Fail("count must be at least 1, got ", count);
  // In steps of x's sum. Where values have both signs, the errors do not shrink with the mean.
  const auto values = static_cast<double>(count);
  const double step = values * mean.scale / x.scale;
  const double cancelled = x.low < x.zero_point ? 32 * std::sqrt(values) : 0;
  for (int code = mean.low; code < mean.high; ++code) {
    const double tie = (code - mean.zero_point + 0.5) * step;
    if (std::abs(tie - std::rint(tie)) <= (std::abs(tie) + cancelled) * 0x1p-20) return false;
  }
  return true;
}

}  // namespace fakequant

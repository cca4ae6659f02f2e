#include <algorithm>
#include <stdexcept>

#include "kernels/general.h"
#include "kernels/paddle_arguments.h"
#include "ops/paddle/operator.h"

namespace fakequant::plugin {
namespace {

using kernels::DType;

Shape WithUnknownAs(Shape shape, int64_t length) {
  std::replace(shape.begin(), shape.end(), int64_t{-1}, length);
  return shape;
}

// A length of the scales is unknown if it depends on an unknown length of the input.
Shape ScaleShape(const Scheme& scheme, const Shape& input) {
  if (std::count(input.begin(), input.end(), -1) == 0) return scheme.ScaleShape(input);
  Shape shape = scheme.ScaleShape(WithUnknownAs(input, 0));
  const Shape other = scheme.ScaleShape(WithUnknownAs(input, 1));
  for (size_t i = 0; i < shape.size(); ++i) {
    if (shape[i] != other[i]) shape[i] = -1;
  }
  return shape;
}

Shape RangesShape(const Shape& input, const Options& options) {
  return {options.quant_axis ? kernels::ChannelCount("quant_axis", *options.quant_axis, input) : 1};
}

Shape CheckedShape(OutputKind kind, const Shape& input, const Options& options) {
  const Scheme& scheme = options.scheme;
  switch (kind) {
    case OutputKind::kRanges:
      return RangesShape(input, options);
    case OutputKind::kTrainedRanges:
      return options.is_test ? Shape{0} : RangesShape(input, options);
    case OutputKind::kAverageState:
      return {options.is_test || options.quant_axis ? 0 : 1};
    case OutputKind::kWindow:
      return {options.is_test ? 0 : std::max<int64_t>(options.window_size, 0)};
    case OutputKind::kScale:
      return ScaleShape(scheme, input);
    case OutputKind::kLearnedScale: {
      const Shape shape = ScaleShape(scheme, input);
      return shape.empty() ? Shape{1} : shape;
    }
    case OutputKind::kObserved:
      return scheme.has_tensor_scale() ? Shape{} : ScaleShape(scheme, input);
    case OutputKind::kZeroPoint:
      return scheme.symmetric ? Shape{0} : ScaleShape(scheme, input);
    case OutputKind::kTensorScale:
      return scheme.has_tensor_scale() ? Shape{} : Shape{0};
    case OutputKind::kUnlessTest:
      return options.is_test ? Shape{0} : input;
    case OutputKind::kMask:
      return options.estimator == Estimator::kClipped ? input : Shape{0};
    case OutputKind::kSample:
      return {};
    default:
      return input;
  }
}

}  // namespace

Shape OutputShape(OutputKind kind, const Shape& input, const Options& options) {
  try {
    return CheckedShape(kind, input, options);
  } catch (const std::invalid_argument&) {
    // The body meets the same bad axis, and reports it.
    return {1};
  }
}

DType OutputDType(OutputKind kind, DType input, const Options& options) {
  switch (kind) {
    case OutputKind::kLikeInput:
    case OutputKind::kUnlessTest:
      return input;
    case OutputKind::kDequantized:
      return input == DType::kInt8 ? DType::kFloat32 : input;
    case OutputKind::kCodes:
      return kernels::CodeDType(options.scheme.format);
    case OutputKind::kMask:
      return DType::kUint8;
    case OutputKind::kSample:
      return DType::kInt64;
    case OutputKind::kValues:
      return options.dtype;
    default:
      return input == DType::kFloat64 ? DType::kFloat64 : DType::kFloat32;
  }
}

}  // namespace fakequant::plugin

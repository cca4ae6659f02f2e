#include "kernels/paddle_operators.h"

#include <cmath>
#include <limits>
#include <type_traits>

#include "core/text.h"
#include "fakequant/paddle_functors.h"
#include "kernels/paddle_arguments.h"

namespace fakequant::kernels {
namespace {

using internal::Fail;

constexpr int kLargestQmax = 65535;

Format SignedFormat(const char* name, int bits) {
  CheckBetween(name, bits, 2, 16);
  return Format::Int(bits);
}

LevelOptions BitLengthLevels(const PaddleAttributes& attributes) {
  CheckBetween("round_type", attributes.round_type, 0, 1);
  LevelOptions levels;
  levels.format = attributes.format ? *attributes.format
                                    : SignedFormat("bit_length", attributes.bit_length.value_or(8));
  levels.round_type = attributes.round_type;
  return levels;
}

// The linear pair also takes its levels' limits, and spells float8 with them.
LevelOptions QmaxLevels(const PaddleAttributes& attributes) {
  const LevelOptions named = BitLengthLevels(attributes);
  if (attributes.format) return named;
  const int qmax = attributes.qmax.value_or(static_cast<int>(named.format.max()));
  CheckBetween("qmax", qmax, 1, kLargestQmax);
  const int qmin = attributes.qmin.value_or(-qmax - 1);
  CheckBetween("qmin", qmin, -kLargestQmax - 1, 0);

  LevelOptions levels{Format::Int(16), attributes.round_type, qmax, qmin};
  int count = qmax - qmin + 1;
  static const Format kFloat8[] = {Format::Parse("float8_e4m3fn"), Format::Parse("float8_e5m2")};
  for (const Format& format : kFloat8) {
    if (attributes.round_type != 0 || qmax != format.max()) continue;
    if (qmin != -qmax && qmin != -qmax - 1) {
      Fail("qmax ", qmax, " means ", format.name(), ", so qmin must be ", -qmax, ", got ", qmin);
    }
    levels = {format, 0, {}};
    count = 1 << format.bits();
  }
  if (attributes.bit_length && count > 1 << *attributes.bit_length) {
    Fail("bit_length ", *attributes.bit_length, " is too short for qmin ", qmin, " to qmax ", qmax,
         "; give only the one or the others");
  }
  return levels;
}

// The divisor that turns the levels of a format back into values.
double LargestLevel(const Format& format) {
  CheckLevelOptions<float>({format, 0, {}}, /*stores_levels=*/false);
  return format.max();
}

int64_t ScaleCount(const Buffer& x, const PaddleAttributes& attributes) {
  return attributes.quant_axis ? ChannelCount("quant_axis", *attributes.quant_axis, x.shape) : 1;
}

template <typename Context, typename T>
void ApplyRange(const Context& context, const TensorView<const T>& x,
                const TensorView<const ScaleType<T>>& range, const LevelOptions& levels,
                Yield yield, const Buffer& out) {
  if (yield == Yield::kLevels) {
    Call<ClipAndFakeQuantFunctor, T>(context, x, range, levels, View<T>("out", out));
  } else {
    Call<ClipAndFakeQuantDequantFunctor, T>(context, x, range, levels, View<T>("out", out));
  }
}

// One value of state. Only the CPU checks it, since reading it from a GPU would mean waiting.
template <typename Context, typename Number>
TensorView<const Number> State(const char* name, const std::optional<Buffer>& buffer) {
  TensorView<const Number> view = Row<const Number>(name, buffer, 1);
  if constexpr (std::is_same_v<Context, CPUContext>) {
    if (!std::isfinite(*view.data)) Fail(name, " must be finite, got ", *view.data);
    if (*view.data < 0) Fail(name, " must be at least 0, got ", *view.data);
  }
  return view;
}

// Folds x into the average, and returns the new range.
template <typename Context, typename T>
TensorView<const ScaleType<T>> UpdateAverage(const Context& context, const TensorView<const T>& x,
                                             const OptionalView<const ScaleType<T>>& last_range,
                                             const AverageInputs& last, double rate,
                                             const AverageOutputs& next) {
  using S = ScaleType<T>;
  CheckBetween("moving_rate", rate, 0.0, 1.0);
  const MovingAverage<const S> from{State<Context, S>("in_accum", last.accum),
                                    State<Context, S>("in_state", last.state), last_range};
  const TensorView<S> range = Row<S>("out_scale", next.scale, 1);
  const MovingAverage<S> to{Row<S>("out_accum", next.accum, 1), Row<S>("out_state", next.state, 1),
                            range};

  const ScratchRow<S> abs_max(context, 1);
  FindAbsMax(context, x, std::nullopt, abs_max.view, kNanIfNone);
  Call<FindMovingAverageAbsMaxFunctor, T>(context, abs_max.view, from, rate, to);
  return range;
}

// Folds x into the window, and returns the new range.
template <typename Context, typename T>
TensorView<const ScaleType<T>> UpdateWindow(const Context& context, const TensorView<const T>& x,
                                            const WindowInputs& last, int64_t window_size,
                                            const WindowOutputs& next) {
  using S = ScaleType<T>;
  RangeWindow<const S> from{std::nullopt, Row<const S>("in_scale", last.scale, 1)};
  if (last.scales) from.window = Row<const S>("in_scales", last.scales, window_size);
  const auto iteration = State<Context, int64_t>("iter", last.iter);
  const RangeWindow<S> to{Row<S>("out_scales", next.scales, window_size),
                          Row<S>("out_scale", next.scale, 1)};

  const ScratchRow<S> abs_max(context, 1);
  FindAbsMax(context, x, std::nullopt, abs_max.view, kNanIfNone);
  Call<FindRangeAbsMaxFunctor, T>(context, abs_max.view, from, iteration, to);
  return to.range;
}

struct NamedScale {
  const char* name;
  const std::optional<Buffer>& buffer;
  int64_t count;
};

void DequantizeLevels(const Device& device, const Buffer& x, const NamedScale& scale,
                      std::optional<int> axis, const std::optional<Buffer>& second_scale,
                      double max_range, const Buffer& out) {
  Dispatch(device, "x", x.dtype, [&](const auto& context, auto tag) {
    using T = decltype(tag);
    using S = ScaleType<T>;
    LevelRanges<S> ranges{Row<const S>(scale.name, scale.buffer, scale.count), axis, std::nullopt,
                          max_range};
    if (second_scale) ranges.second_range = Row<const S>("scales[1]", second_scale, 1);
    Call<DequantizeLevelsFunctor, T>(context, View<const T>("x", x), ranges, View<T>("out", out));
  });
}

void QuantizeWithAbsMax(const Device& device, const Buffer& x, const PaddleAttributes& attributes,
                        const LevelOptions& levels, Yield yield, const Buffer& out,
                        const Buffer& out_scale) {
  const int64_t count = ScaleCount(x, attributes);
  const AbsMaxQuantOptions options{levels, attributes.quant_axis, yield == Yield::kValues};
  Dispatch(device, "x", x.dtype, [&](const auto& context, auto tag) {
    using T = decltype(tag);
    Call<AbsMaxFakeQuantFunctor, T>(context, View<const T>("x", x), options, View<T>("out", out),
                                    Row<ScaleType<T>>("out_scale", out_scale, count));
  });
}

}  // namespace

void QuantizeAbsMax(const Device& device, const Buffer& x, const PaddleAttributes& attributes,
                    Yield yield, const Buffer& out, const Buffer& out_scale) {
  QuantizeWithAbsMax(device, x, attributes, BitLengthLevels(attributes), yield, out, out_scale);
}

void QuantizeMovingAverage(const Device& device, const Buffer& x, const AverageInputs& last,
                           const PaddleAttributes& attributes, Yield yield, const Buffer& out,
                           const AverageOutputs& next) {
  const LevelOptions levels = BitLengthLevels(attributes);
  Dispatch(device, "x", x.dtype, [&](const auto& context, auto tag) {
    using T = decltype(tag);
    CheckLevelOptions<T>(levels, yield == Yield::kLevels);
    const auto values = View<const T>("x", x);
    auto range = Row<const ScaleType<T>>("in_scale", last.scale, 1);
    if (!attributes.is_test) {
      range = UpdateAverage(context, values, range, last, attributes.moving_rate, next);
    }
    ApplyRange(context, values, range, levels, yield, out);
  });
}

void QuantizeRange(const Device& device, const Buffer& x, const WindowInputs& last,
                   const PaddleAttributes& attributes, const Buffer& out,
                   const WindowOutputs& next) {
  const LevelOptions levels = BitLengthLevels(attributes);
  CheckBetween<int64_t>("window_size", attributes.window_size, 1, std::numeric_limits<int>::max());
  Dispatch(device, "x", x.dtype, [&](const auto& context, auto tag) {
    using T = decltype(tag);
    CheckLevelOptions<T>(levels, /*stores_levels=*/true);
    const auto values = View<const T>("x", x);
    const auto range = attributes.is_test
                           ? Row<const ScaleType<T>>("in_scale", last.scale, 1)
                           : UpdateWindow(context, values, last, attributes.window_size, next);
    ApplyRange(context, values, range, levels, Yield::kLevels, out);
  });
}

void MovingAverageScale(const Device& device, const Buffer& x, const AverageInputs& last,
                        const PaddleAttributes& attributes, const AverageOutputs& next) {
  Dispatch(device, "x", x.dtype, [&](const auto& context, auto tag) {
    if (attributes.is_test) return;
    UpdateAverage(context, View<const decltype(tag)>("x", x), std::nullopt, last,
                  attributes.moving_rate, next);
  });
}

void DequantizeMaxAbs(const Device& device, const Buffer& x, const std::optional<Buffer>& scale,
                      const PaddleAttributes& attributes, const Buffer& out) {
  if (!std::isfinite(attributes.max_range) || attributes.max_range <= 0) {
    Fail("max_range must be finite and positive, got ", attributes.max_range);
  }
  DequantizeLevels(device, x, {"scale", scale, 1}, std::nullopt, std::nullopt, attributes.max_range,
                   out);
}

void ChannelDequantizeMaxAbs(const Device& device, const Buffer& x,
                             const std::optional<Buffer>& first_scale,
                             const std::optional<Buffer>& second_scale,
                             const PaddleAttributes& attributes, const Buffer& out) {
  const std::vector<int>& bits = attributes.quant_bits;
  const size_t scale_count = second_scale ? 2 : 1;
  if (bits.size() < scale_count) {
    Fail("quant_bits must hold a bit length for each of the ", scale_count, " scales, got ",
         bits.size());
  }
  double max_range =
      LargestLevel(attributes.format ? *attributes.format : SignedFormat("quant_bits", bits[0]));
  if (second_scale) max_range *= SignedFormat("quant_bits", bits[1]).max();

  // Two scales mean that x is a product, whose channels follow its leading axes.
  const int axis = second_scale ? attributes.x_num_col_dims : attributes.quant_axis.value_or(0);
  const int64_t count = ChannelCount(second_scale ? "x_num_col_dims" : "quant_axis", axis, x.shape);
  DequantizeLevels(device, x, {"scales[0]", first_scale, count}, axis, second_scale, max_range,
                   out);
}

void QuantizeLinear(const Device& device, const Buffer& x, const AverageInputs& last,
                    const PaddleAttributes& attributes, const Buffer& y,
                    const AverageOutputs& next) {
  const LevelOptions levels = QmaxLevels(attributes);
  const std::optional<int> axis = attributes.quant_axis;
  const int64_t count = ScaleCount(x, attributes);
  const bool quantizes = !attributes.only_observer;
  if (axis && quantizes && !attributes.is_test) {
    QuantizeWithAbsMax(device, x, attributes, levels, Yield::kLevels, y, next.scale);
    return;
  }
  Dispatch(device, "x", x.dtype, [&](const auto& context, auto tag) {
    using T = decltype(tag);
    using S = ScaleType<T>;
    CheckLevelOptions<T>(levels, quantizes);
    const auto values = View<const T>("x", x);
    if (axis && !attributes.is_test) {
      FindAbsMax(context, values, axis, Row<S>("out_scale", next.scale, count), {});
      return;
    }
    OptionalView<const S> range;
    if (last.scale || attributes.is_test) range = Row<const S>("scale", last.scale, count);
    if (!attributes.is_test) {
      range = UpdateAverage(context, values, range, last, attributes.moving_rate, next);
    }
    if (!quantizes || !range) return;
    if (axis) {
      Call<ChannelClipAndFakeQuantFunctor, T>(context, values, *range, *axis, levels,
                                              View<T>("y", y));
    } else {
      ApplyRange(context, values, *range, levels, Yield::kLevels, y);
    }
  });
}

void DequantizeLinear(const Device& device, const Buffer& x, const std::optional<Buffer>& scale,
                      const PaddleAttributes& attributes, const Buffer& y) {
  const LevelOptions levels = QmaxLevels(attributes);
  const double max_range = levels.qmax ? *levels.qmax : LargestLevel(levels.format);
  const int64_t count = ScaleCount(x, attributes);
  if (attributes.only_observer) return;
  DequantizeLevels(device, x, {"scale", scale, count}, attributes.quant_axis, std::nullopt,
                   max_range, y);
}

}  // namespace fakequant::kernels

// Paddle's twelve operators, under its own names for their tensors.

#include "core/text.h"
#include "kernels/paddle_operators.h"
#include "ops/paddle/operator.h"

namespace fakequant::plugin {
namespace {

using kernels::Yield;

template <Yield yield>
void AbsMax(Invocation& call) {
  kernels::QuantizeAbsMax(call.device(), call.input(0), call.options(), yield, call.output(0),
                          call.output(1));
}

template <Yield yield>
void MovingAverage(Invocation& call) {
  kernels::QuantizeMovingAverage(
      call.device(), call.input(0), {call.scales(1), call.scales(2), call.scales(3)},
      call.options(), yield, call.output(0), {call.output(1), call.output(2), call.output(3)});
}

void Range(Invocation& call) {
  const Options& options = call.options();
  const kernels::WindowInputs last{call.scales(1), call.optional_input(2), call.scales(3)};
  kernels::QuantizeRange(call.device(), call.input(0), last, options, call.output(0),
                         {call.output(1), call.output(2)});
  // Until the window is full nothing leaves it, so in_scale says all that it holds.
  if (!options.is_test && !last.scales &&
      call.Read(2)[0] >= static_cast<double>(options.window_size)) {
    internal::Fail(
        "in_scales must be the window that the last call returned, once iter has "
        "reached window_size (",
        options.window_size, "), got None");
  }
}

void MovingAverageScale(Invocation& call) {
  kernels::MovingAverageScale(call.device(), call.input(0),
                              {std::nullopt, call.scales(1), call.scales(2)}, call.options(),
                              {call.output(1), call.output(2), call.output(3)});
  call.Copy(0, 0);
}

void DequantizeMaxAbs(Invocation& call) {
  kernels::DequantizeMaxAbs(call.device(), call.input(0), call.scales(1), call.options(),
                            call.output(0));
}

void ChannelDequantizeMaxAbs(Invocation& call) {
  kernels::ChannelDequantizeMaxAbs(call.device(), call.input(0), call.scales(1), call.scales(2),
                                   call.options(), call.output(0));
}

// Paddle's kernels ignore one, so no engine would compute what we made of it.
void RefuseZeroPoint(const Invocation& call, size_t input) {
  for (const double zero_point : call.Read(input)) {
    if (zero_point == 0) continue;
    internal::Fail("zero_point must be 0 or None, got ", zero_point,
                   ". Paddle's levels are symmetric; fakequant.quantize takes a zero point");
  }
}

void QuantizeLinear(Invocation& call) {
  RefuseZeroPoint(call, 4);
  kernels::QuantizeLinear(call.device(), call.input(0),
                          {call.scales(1), call.scales(2), call.scales(3)}, call.options(),
                          call.output(0), {call.output(3), call.output(1), call.output(2)});
  if (call.options().only_observer) call.Copy(0, 0);
}

void DequantizeLinear(Invocation& call) {
  RefuseZeroPoint(call, 2);
  // Stored weights may be int8. They are widened into the output and scaled there.
  const bool copies = call.options().only_observer || call.input(0).dtype == kernels::DType::kInt8;
  if (copies) call.Copy(0, 0);
  kernels::DequantizeLinear(call.device(), copies ? call.output(0) : call.input(0), call.scales(1),
                            call.options(), call.output(0));
}

}  // namespace

std::vector<Operator> NamedOperators() {
  const Output out{"out", OutputKind::kLikeInput};
  const Output scale{"out_scale", OutputKind::kTrainedRanges};
  const Output state{"out_state", OutputKind::kAverageState};
  const Output accum{"out_accum", OutputKind::kAverageState};
  const std::vector<Output> abs_max_outputs = {out, {"out_scale", OutputKind::kRanges}};
  const std::vector<Output> average_outputs = {out, scale, state, accum};
  const std::vector<Output> linear_outputs = {{"y", OutputKind::kLikeInput}, state, accum, scale};
  const std::vector<std::string> average_inputs = {"x", "in_scale", "in_accum", "in_state"};
  return {
      {"fake_quantize_abs_max", {"x"}, abs_max_outputs, AbsMax<Yield::kLevels>},
      {"fake_quantize_dequantize_abs_max",
       {"x"},
       abs_max_outputs,
       AbsMax<Yield::kValues>,
       kIdentityGradient},
      {"fake_channel_wise_quantize_abs_max", {"x"}, abs_max_outputs, AbsMax<Yield::kLevels>},
      {"fake_channel_wise_quantize_dequantize_abs_max",
       {"x"},
       abs_max_outputs,
       AbsMax<Yield::kValues>,
       kIdentityGradient},
      {"fake_quantize_moving_average_abs_max", average_inputs, average_outputs,
       MovingAverage<Yield::kLevels>},
      {"fake_quantize_dequantize_moving_average_abs_max", average_inputs, average_outputs,
       MovingAverage<Yield::kValues>, kIdentityGradient},
      {"fake_quantize_range_abs_max",
       {"x", "in_scale", "iter", "in_scales"},
       {out, scale, {"out_scales", OutputKind::kWindow}},
       Range},
      {"moving_average_abs_max_scale",
       {"x", "in_accum", "in_state"},
       average_outputs,
       MovingAverageScale,
       kIdentityGradient},
      {"fake_dequantize_max_abs", {"x", "scale"}, {out}, DequantizeMaxAbs},
      {"fake_channel_wise_dequantize_max_abs",
       {"x", "first_scale", "second_scale"},
       {out},
       ChannelDequantizeMaxAbs},
      {"quantize_linear_v2",
       {"x", "scale", "in_accum", "in_state", "zero_point"},
       linear_outputs,
       QuantizeLinear},
      {"dequantize_linear_v2",
       {"x", "scale", "zero_point"},
       {{"y", OutputKind::kDequantized}},
       DequantizeLinear},
      // In saved models, whose operators cannot gain an input.
      {"quantize_linear", {"x", "scale", "in_accum", "in_state"}, linear_outputs, QuantizeLinear},
      {"dequantize_linear", {"x", "scale"}, {{"y", OutputKind::kDequantized}}, DequantizeLinear},
  };
}

}  // namespace fakequant::plugin

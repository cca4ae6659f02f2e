// Paddle's twelve operators, under its own names for their tensors.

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
      call.device(), call.input(0),
      {call.optional_input(1), call.optional_input(2), call.optional_input(3)}, call.options(),
      yield, call.output(0), {call.output(1), call.output(2), call.output(3)});
}

void Range(Invocation& call) {
  kernels::QuantizeRange(call.device(), call.input(0),
                         {call.optional_input(1), call.optional_input(2), call.optional_input(3)},
                         call.options(), call.output(0), {call.output(1), call.output(2)});
}

void MovingAverageScale(Invocation& call) {
  kernels::MovingAverageScale(call.device(), call.input(0),
                              {std::nullopt, call.optional_input(1), call.optional_input(2)},
                              call.options(), {call.output(1), call.output(2), call.output(3)});
  call.Copy(0, 0);
}

void DequantizeMaxAbs(Invocation& call) {
  kernels::DequantizeMaxAbs(call.device(), call.input(0), call.optional_input(1), call.options(),
                            call.output(0));
}

void ChannelDequantizeMaxAbs(Invocation& call) {
  kernels::ChannelDequantizeMaxAbs(call.device(), call.input(0), call.optional_input(1),
                                   call.optional_input(2), call.options(), call.output(0));
}

void QuantizeLinear(Invocation& call) {
  kernels::QuantizeLinear(call.device(), call.input(0),
                          {call.optional_input(1), call.optional_input(2), call.optional_input(3)},
                          call.options(), call.output(0),
                          {call.output(3), call.output(1), call.output(2)});
  if (call.options().only_observer) call.Copy(0, 0);
}

void DequantizeLinear(Invocation& call) {
  // Stored weights may be int8. They are widened into the output and scaled there.
  const bool copies = call.options().only_observer || call.input(0).dtype == kernels::DType::kInt8;
  if (copies) call.Copy(0, 0);
  kernels::DequantizeLinear(call.device(), copies ? call.output(0) : call.input(0),
                            call.optional_input(1), call.options(), call.output(0));
}

}  // namespace

std::vector<Operator> NamedOperators() {
  const Output out{"out", Layout::kLikeInput};
  const Output scale{"out_scale", Layout::kTrainedRanges};
  const Output state{"out_state", Layout::kAverageState};
  const Output accum{"out_accum", Layout::kAverageState};
  const std::vector<Output> abs_max_outputs = {out, {"out_scale", Layout::kRanges}};
  const std::vector<Output> average_outputs = {out, scale, state, accum};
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
       {out, scale, {"out_scales", Layout::kWindow}},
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
      {"quantize_linear",
       {"x", "scale", "in_accum", "in_state"},
       {{"y", Layout::kLikeInput}, state, accum, scale},
       QuantizeLinear},
      {"dequantize_linear", {"x", "scale"}, {{"y", Layout::kDequantized}}, DequantizeLinear},
  };
}

}  // namespace fakequant::plugin

// Stands in for Paddle's own fake-quantization kernels, in its table of kernels.
//
// Each body has the signature of the kernel that it replaces, and leaves unallocated the outputs
// that Paddle does. An output may be one of the inputs, which the functors allow. A body refuses a
// call with InvalidArgument, and Paddle's kernel then takes it.

#include "ops/paddle/accelerate.h"

#include <algorithm>
#include <atomic>
#include <cstring>
#include <exception>
#include <new>
#include <optional>
#include <stdexcept>
#include <type_traits>
#include <vector>

#include "core/huge_pages.h"
#include "core/text.h"
#include "fakequant/paddle.h"
#include "kernels/paddle_operators.h"
#include "paddle/phi/core/kernel_registry.h"
#include "paddle/phi/kernels/fake_dequantize_kernel.h"
#include "paddle/phi/kernels/fake_quantize_kernel.h"
#include "paddle/phi/kernels/quantize_linear_kernel.h"

namespace fakequant::plugin {
namespace {

using internal::Fail;
using kernels::Buffer;
using kernels::PaddleAttributes;
using kernels::Yield;
using phi::DenseTensor;
using Host = phi::CPUContext;
using OptionalTensor = paddle::optional<DenseTensor>;

// Paddle's kernels crash without these tensors, so such a call must not be handed back to them.
class Missing : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

template <typename Tensor>
Tensor& Required(const char* name, Tensor* tensor) {
  if (tensor == nullptr) throw Missing(name);
  return *tensor;
}

template <typename T = float>
Buffer Input(const DenseTensor& tensor) {
  const common::DDim& dims = tensor.dims();
  return {const_cast<T*>(tensor.data<T>()), kernels::kDTypeOf<T>,
          Shape(dims.Get(), dims.Get() + dims.size())};
}

// Paddle reads a row of scales whatever its shape.
Buffer Scales(const DenseTensor& tensor) {
  return {Input(tensor).data, kernels::DType::kFloat32, {tensor.numel()}};
}

template <typename T = float>
Buffer State(const char* name, const OptionalTensor& tensor) {
  return Input<T>(Required(name, tensor.get_ptr()));
}

Buffer Output(const Host& host, const char* name, DenseTensor* tensor) {
  DenseTensor& output = Required(name, tensor);
  host.Alloc<float>(&output);
  return Input(output);
}

// The output that is as large as x.
Buffer Result(const Host& host, DenseTensor* tensor) {
  Buffer buffer = Output(host, "out", tensor);
  internal::AdviseHugePages(buffer.data, tensor->numel() * sizeof(float));
  return buffer;
}

PaddleAttributes Levels(int bit_length, int round_type, std::optional<int> axis = std::nullopt) {
  PaddleAttributes attributes;
  attributes.bit_length = bit_length;
  attributes.round_type = round_type;
  attributes.quant_axis = axis;
  return attributes;
}

template <Yield yield>
void AbsMax(const Host& host, const DenseTensor& x, int bit_length, int round_type,
            DenseTensor* out, DenseTensor* out_scale) {
  kernels::QuantizeAbsMax(CPUContext(), Input(x), Levels(bit_length, round_type), yield,
                          Result(host, out), Output(host, "out_scale", out_scale));
}

void ChannelValues(const Host& host, const DenseTensor& x, int bit_length, int round_type, int axis,
                   DenseTensor* out, DenseTensor* out_scale) {
  kernels::QuantizeAbsMax(CPUContext(), Input(x), Levels(bit_length, round_type, axis),
                          Yield::kValues, Result(host, out), Output(host, "out_scale", out_scale));
}

void ChannelLevels(const Host& host, const DenseTensor& x, int bit_length, int round_type, int axis,
                   bool is_test, DenseTensor* out, DenseTensor* out_scale) {
  if (is_test) Fail("under is_test, Paddle reads the scales from its output");
  kernels::QuantizeAbsMax(CPUContext(), Input(x), Levels(bit_length, round_type, axis),
                          Yield::kLevels, Result(host, out), Output(host, "out_scale", out_scale));
}

kernels::AverageOutputs NextAverage(const Host& host, DenseTensor* scale, DenseTensor* state,
                                    DenseTensor* accum) {
  return {Output(host, "out_scale", scale), Output(host, "out_state", state),
          Output(host, "out_accum", accum)};
}

template <Yield yield>
void MovingAverage(const Host& host, const DenseTensor& x, const DenseTensor& in_scale,
                   const OptionalTensor& in_accum, const OptionalTensor& in_state, float rate,
                   int bit_length, bool is_test, int round_type, DenseTensor* out,
                   DenseTensor* out_scale, DenseTensor* out_state, DenseTensor* out_accum) {
  PaddleAttributes attributes = Levels(bit_length, round_type);
  attributes.moving_rate = rate;
  attributes.is_test = is_test;
  kernels::AverageInputs last{Input(in_scale), std::nullopt, std::nullopt};
  kernels::AverageOutputs next;
  if (!is_test) {
    last.accum = State("in_accum", in_accum);
    last.state = State("in_state", in_state);
    next = NextAverage(host, out_scale, out_state, out_accum);
  }
  kernels::QuantizeMovingAverage(CPUContext(), Input(x), last, attributes, yield, Result(host, out),
                                 next);
}

void AverageScale(const Host& host, const DenseTensor& x, const OptionalTensor& in_accum,
                  const OptionalTensor& in_state, float rate, bool is_test, DenseTensor* out,
                  DenseTensor* out_scale, DenseTensor* out_state, DenseTensor* out_accum) {
  const Buffer values = Input(x);
  if (!is_test) {
    PaddleAttributes attributes;
    attributes.moving_rate = rate;
    const kernels::AverageInputs last{std::nullopt, State("in_accum", in_accum),
                                      State("in_state", in_state)};
    kernels::MovingAverageScale(CPUContext(), values, last, attributes,
                                NextAverage(host, out_scale, out_state, out_accum));
  }
  if (out == nullptr) return;
  out->Resize(x.dims());
  void* copy = Result(host, out).data;
  if (x.numel() > 0) std::memmove(copy, values.data, x.numel() * sizeof(float));
}

void Range(const Host& host, const DenseTensor& x, const DenseTensor& in_scale,
           const OptionalTensor& iter, int window_size, int bit_length, bool is_test,
           int round_type, DenseTensor* out, DenseTensor* out_scale, DenseTensor* out_scales) {
  PaddleAttributes attributes = Levels(bit_length, round_type);
  attributes.window_size = window_size;
  attributes.is_test = is_test;
  kernels::WindowInputs last{Input(in_scale), std::nullopt, std::nullopt};
  kernels::WindowOutputs next;
  if (!is_test) {
    last.iter = State<int64_t>("iter", iter);
    // Paddle keeps the window in the output, where the caller has allocated that.
    const bool has_window = out_scales != nullptr && out_scales->initialized();
    next = {Output(host, "out_scale", out_scale), Output(host, "out_scales", out_scales)};
    if (has_window) last.scales = next.scales;
  }
  kernels::QuantizeRange(CPUContext(), Input(x), last, attributes, Result(host, out), next);
}

void Dequantize(const Host& host, const DenseTensor& x, const DenseTensor& scale, float max_range,
                DenseTensor* out) {
  PaddleAttributes attributes;
  attributes.max_range = max_range;
  kernels::DequantizeMaxAbs(CPUContext(), Input(x), Input(scale), attributes, Result(host, out));
}

void ChannelDequantize(const Host& host, const DenseTensor& x,
                       const std::vector<const DenseTensor*>& scales,
                       const std::vector<int>& quant_bits, int axis, int x_num_col_dims,
                       DenseTensor* out) {
  if (scales.empty() || scales.size() > 2) Fail("scales must hold one tensor or two");
  PaddleAttributes attributes;
  attributes.quant_bits = quant_bits;
  attributes.quant_axis = axis;
  attributes.x_num_col_dims = x_num_col_dims;
  std::optional<Buffer> second;
  if (scales.size() == 2) second = Input(*scales[1]);
  kernels::ChannelDequantizeMaxAbs(CPUContext(), Input(x), Scales(*scales[0]), second, attributes,
                                   Result(host, out));
}

// The linear pair, as converted models call it: with given scales. Paddle's results are the
// contract here, and its kernels read the levels from qmax alone.
template <Yield yield>
void Linear(const Host& host, const DenseTensor& x, const DenseTensor& scale,
            const DenseTensor& /*zero_point*/, int axis, int /*bit_length*/, int /*qmin*/, int qmax,
            int round_type, bool only_observer, DenseTensor* y) {
  if (only_observer) Fail("only_observer asks for a copy, which Paddle makes as fast");
  if (scale.dtype() != phi::DataType::FLOAT32) Fail("Paddle computes in the scale's dtype");
  PaddleAttributes attributes;
  attributes.round_type = round_type;
  if (axis >= 0) attributes.quant_axis = axis;
  attributes.qmax = qmax;
  attributes.is_test = true;
  if constexpr (yield == Yield::kLevels) {
    kernels::QuantizeLinear(CPUContext(), Input(x), {Scales(scale), std::nullopt, std::nullopt},
                            attributes, Result(host, y), {});
  } else {
    kernels::DequantizeLinear(CPUContext(), Input(x), Scales(scale), attributes, Result(host, y));
  }
}

void GraphLinear(const Host& host, const DenseTensor& x, const OptionalTensor& scale,
                 const DenseTensor& zero_point, const OptionalTensor& /*in_accum*/,
                 const OptionalTensor& /*in_state*/, int axis, int bit_length, int qmin, int qmax,
                 int round_type, bool is_test, bool only_observer, DenseTensor* y,
                 DenseTensor* /*out_state*/, DenseTensor* /*out_accum*/,
                 DenseTensor* /*out_scale*/) {
  if (!is_test || !scale) Fail("only calls with given scales are replaced");
  Linear<Yield::kLevels>(host, x, *scale, zero_point, axis, bit_length, qmin, qmax, round_type,
                         only_observer, y);
}

// A static program keeps copies of its kernels, so ours can be called after they left the table.
std::atomic<bool> accelerated{false};

void RethrowUnlessRefused() {
  try {
    throw;
  } catch (const std::invalid_argument&) {
    // Nothing has been written, and Paddle may accept what we refuse, such as 24 bits.
    return;
  } catch (const Missing& error) {
    PADDLE_THROW(common::errors::InvalidArgument("%s must be a tensor, got None", error.what()));
  } catch (...) {
    pd::RethrowAsPaddle();
  }
}

template <auto body>
struct StandIn;

template <typename... Arguments, void (*body)(const Host&, Arguments...)>
struct StandIn<body> {
  static inline phi::Kernel original;

  static void Run(const Host& host, Arguments... arguments) {
    try {
      if (accelerated) return body(host, arguments...);
    } catch (...) {
      RethrowUnlessRefused();
    }
    using Function = void (*)(const phi::DeviceContext&, Arguments...);
    original.GetVariadicKernelFn<Function>()(host, arguments...);
  }
};

// NOLINTNEXTLINE(bugprone-exception-escape): moving a phi::Kernel may allocate
struct Swap {
  const char* name;
  phi::Kernel ours;
  phi::Kernel* original;
};

phi::KernelKey Key() {
  return {phi::Backend::CPU, phi::DataLayout::ALL_LAYOUT, phi::DataType::FLOAT32};
}

// `Declared` is the type of Paddle's kernel in its headers.
template <auto body, typename Declared>
Swap Replace(const char* name) {
  static_assert(std::is_same_v<decltype(body), Declared*>);
  Swap swap{name,
            phi::Kernel(PHI_KERNEL(StandIn<body>::Run), PHI_VARIADIC_KERNEL(StandIn<body>::Run)),
            &StandIn<body>::original};
  phi::KernelArgsParseFunctor<Declared*>::Parse(Key(), swap.ours.mutable_args_def());
  return swap;
}

std::vector<Swap> Swaps() {
#define FAKEQUANT_REPLACE(name, declared, body) \
  Replace<body, decltype(phi::declared<float, Host>)>(name)
  return {
      FAKEQUANT_REPLACE("fake_quantize_abs_max", FakeQuantizeAbsMaxKernel, AbsMax<Yield::kLevels>),
      FAKEQUANT_REPLACE("fake_quantize_dequantize_abs_max", FakeQuantizeDequantizeAbsMaxKernel,
                        AbsMax<Yield::kValues>),
      FAKEQUANT_REPLACE("fake_channel_wise_quantize_abs_max", FakeChannelWiseQuantizeAbsMaxKernel,
                        ChannelLevels),
      FAKEQUANT_REPLACE("fake_channel_wise_quantize_dequantize_abs_max",
                        FakeChannelWiseQuantizeDequantizeAbsMaxKernel, ChannelValues),
      FAKEQUANT_REPLACE("fake_quantize_moving_average_abs_max",
                        FakeQuantOrWithDequantMovingAverageAbsMaxKernel,
                        MovingAverage<Yield::kLevels>),
      FAKEQUANT_REPLACE("fake_quantize_dequantize_moving_average_abs_max",
                        FakeQuantizeDequantizeMovingAverageAbsMaxKernel,
                        MovingAverage<Yield::kValues>),
      FAKEQUANT_REPLACE("fake_quantize_range_abs_max", FakeQuantizeRangeAbsMaxKernel, Range),
      FAKEQUANT_REPLACE("fake_dequantize_max_abs", FakeDequantizeMaxAbsKernel, Dequantize),
      FAKEQUANT_REPLACE("fake_channel_wise_dequantize_max_abs",
                        FakeChannelWiseDequantizeMaxAbsKernel, ChannelDequantize),
      FAKEQUANT_REPLACE("quantize_linear", QuantizeLinearKernel, GraphLinear),
      FAKEQUANT_REPLACE("quantize_linear_deprecated_infer", QuantizeLinearDeprecatedInferKernel,
                        Linear<Yield::kLevels>),
      FAKEQUANT_REPLACE("dequantize_linear_deprecated", DeQuantizeLinearDeprecatedKernel,
                        Linear<Yield::kValues>),
      // Paddle declares this one only beside its body, so it is checked at run time alone.
      Replace<AverageScale, decltype(AverageScale)>("moving_average_abs_max_scale"),
  };
#undef FAKEQUANT_REPLACE
}

phi::Kernel& Registered(const char* name) {
  phi::KernelNameMap& table = phi::KernelFactory::Instance().kernels();
  if (const auto named = table.find(name); named != table.end()) {
    const auto kernel = named->second.find(Key());
    if (kernel != named->second.end()) return kernel->second;
  }
  Fail<std::runtime_error>("this Paddle has no float32 CPU kernel ", name);
}

bool SameArguments(const phi::Kernel& a, const phi::Kernel& b) {
  const auto same = [](const auto& first, const auto& second) {
    return std::equal(first.begin(), first.end(), second.begin(), second.end(),
                      [](const auto& x, const auto& y) { return x.type_index == y.type_index; });
  };
  return a.GetKernelRegisteredType() == b.GetKernelRegisteredType() &&
         same(a.args_def().input_defs(), b.args_def().input_defs()) &&
         same(a.args_def().attribute_defs(), b.args_def().attribute_defs()) &&
         same(a.args_def().output_defs(), b.args_def().output_defs());
}

}  // namespace

void Accelerate(bool enabled) {
  if (enabled == accelerated) return;
  std::vector<Swap> swaps = Swaps();
  for (const Swap& swap : swaps) {
    if (!SameArguments(Registered(swap.name), swap.ours)) {
      Fail<std::runtime_error>("this Paddle's kernel ", swap.name, " has unexpected arguments");
    }
  }
  for (Swap& swap : swaps) {
    phi::Kernel& registered = Registered(swap.name);
    if (enabled) {
      // These tell Paddle how to prepare the inputs.
      *swap.ours.mutable_args_def() = registered.args_def();
      swap.ours.get_kerneltype_forvar_fn_ = registered.get_kerneltype_forvar_fn_;
      *swap.original = registered;
    }
    registered = enabled ? swap.ours : *swap.original;
  }
  accelerated = enabled;
}

}  // namespace fakequant::plugin

// Binds the tables of operators to Paddle's custom-operator interface when the library is loaded.

#include <array>
#include <exception>
#include <new>
#include <utility>

#include "core/text.h"
#include "ops/paddle/device.h"
#include "ops/paddle/operator.h"
#include "paddle/common/enforce.h"
#include "paddle/phi/api/ext/op_meta_info.h"
#include "paddle/phi/api/include/api.h"
#include "paddle/phi/api/include/context_pool.h"
#include "paddle/phi/core/dense_tensor.h"

namespace fakequant::plugin {
namespace {

using internal::Fail;
using kernels::Buffer;
using kernels::DType;
using paddle::Tensor;
using phi::DataType;

constexpr std::pair<DType, DataType> kDTypes[] = {
    {DType::kFloat32, DataType::FLOAT32},   {DType::kFloat16, DataType::FLOAT16},
    {DType::kBfloat16, DataType::BFLOAT16}, {DType::kFloat64, DataType::FLOAT64},
    {DType::kInt8, DataType::INT8},         {DType::kUint8, DataType::UINT8},
    {DType::kInt16, DataType::INT16},       {DType::kUint16, DataType::UINT16},
    {DType::kUint32, DataType::UINT32},     {DType::kInt64, DataType::INT64},
};

DType FromPaddle(DataType dtype) {
  for (const auto& [ours, theirs] : kDTypes) {
    if (theirs == dtype) return ours;
  }
  return DType::kOther;
}

DataType PaddleDType(Layout layout, DataType input, const Options& options) {
  const DType dtype = OutputDType(layout, FromPaddle(input), options);
  for (const auto& [ours, theirs] : kDTypes) {
    if (ours == dtype) return theirs;
  }
  return input;
}

Buffer BufferOf(const Tensor& tensor) {
  void* data = tensor.numel() == 0 ? nullptr : const_cast<void*>(tensor.data());
  return {data, FromPaddle(tensor.dtype()), tensor.shape()};
}

// paddle::empty would look up and run a kernel, at several times the cost.
Tensor Allocate(const Shape& shape, DataType dtype, const phi::Place& place) {
  const phi::DenseTensorMeta meta(dtype, common::make_ddim(shape));
  return Tensor(std::make_shared<phi::DenseTensor>(paddle::GetAllocator(place), meta));
}

class PaddleInvocation final : public Invocation {
 public:
  PaddleInvocation(const Operator& op, const paddle::CustomOpKernelContext& context)
      : options_(ParseOptions(context.AttrAt<std::string>(0))),
        inputs_(DenseInputs(op, context)),
        device_(DeviceOf(inputs_[0])) {
    const Tensor& first = inputs_[0];
    const Shape shape = first.shape();
    outputs_.reserve(op.outputs.size());
    for (const Output& output : op.outputs) {
      outputs_.push_back(Allocate(OutputShape(output.layout, shape, *options_),
                                  PaddleDType(output.layout, first.dtype(), *options_),
                                  first.place()));
    }
  }

  const kernels::Device& device() const override { return device_; }
  const Options& options() const override { return *options_; }
  Buffer input(size_t index) const override { return BufferOf(inputs_[index]); }
  Buffer output(size_t index) const override { return BufferOf(outputs_[index]); }
  const std::vector<Tensor>& outputs() const { return outputs_; }

  std::optional<Buffer> optional_input(size_t index) const override {
    if (!inputs_[index].defined()) return std::nullopt;
    return input(index);
  }

  void Copy(size_t input, size_t output) override {
    const Tensor& from = inputs_[input];
    Tensor& to = outputs_[output];
    if (from.numel() == 0) return;
    if (from.dtype() == to.dtype()) {
      paddle::experimental::assign_out_(from, to);
    } else {
      const DataType dtype = to.dtype();
      to.reset();
      to = from.cast(dtype);
    }
  }

 private:
  static std::vector<Tensor> DenseInputs(const Operator& op,
                                         const paddle::CustomOpKernelContext& context) {
    std::vector<Tensor> inputs(op.inputs.size());
    for (size_t i = 0; i < inputs.size(); ++i) {
      const std::string& name = op.inputs[i];
      // Not OptionalInputAt, which takes an empty tensor for an absent one.
      const Tensor& tensor = context.InputAt(i);
      if (tensor.defined() && !tensor.is_dense_tensor()) {
        Fail<InvalidType>(name, " must be a dense tensor, got a sparse or distributed one");
      }
      if (!tensor.defined() || (!tensor.has_allocation() && tensor.numel() != 0)) {
        if (i <= op.updated_inputs) Fail(name, " must be a tensor that holds data, got none");
        continue;
      }
      if (i > 0 && tensor.numel() != 0 && tensor.place() != inputs[0].place()) {
        Fail(name, " must be on ", inputs[0].place(), " like ", op.inputs[0], ", got ",
             tensor.place());
      }
      inputs[i] = tensor.is_contiguous() ? tensor : tensor.contiguous();
    }
    return inputs;
  }

  std::shared_ptr<const Options> options_;
  std::vector<Tensor> inputs_;
  kernels::Device device_;
  std::vector<Tensor> outputs_;
};

// Any exception but Paddle's own would end the process.
void Run(const Operator& op, paddle::CustomOpKernelContext* context) {
  namespace errors = common::errors;
  try {
    PaddleInvocation call(op, *context);
    op.body(call);
    context->ValidateAndAssignOutputs(call.outputs());
  } catch (const common::enforce::EnforceNotMet&) {
    throw;
  } catch (const InvalidType& error) {
    PADDLE_THROW(errors::InvalidType("%s", error.what()));
  } catch (const std::invalid_argument& error) {
    PADDLE_THROW(errors::InvalidArgument("%s", error.what()));
  } catch (const std::bad_alloc& error) {
    PADDLE_THROW(errors::ResourceExhausted("%s", error.what()));
  } catch (const std::exception& error) {
    PADDLE_THROW(errors::Unavailable("%s", error.what()));
  }
}

// Options that do not parse are reported when the operator runs.
Options OptionsOrDefault(const std::vector<paddle::any>& attributes) {
  try {
    return *ParseOptions(paddle::any_cast<std::string>(attributes.at(0)));
  } catch (const std::exception&) {
    return {};
  }
}

Operator Backward(const Operator& op, const Gradient& gradient) {
  Operator backward{op.name,
                    {paddle::Grad(op.outputs[0].name)},
                    {{paddle::Grad(op.inputs[0]), Layout::kLikeInput}},
                    gradient.body};
  if (gradient.saves_inputs) {
    backward.inputs.insert(backward.inputs.end(), op.inputs.begin(), op.inputs.end());
  }
  return backward;
}

struct Entry {
  Operator op;
  // Paddle's index: 0 for an operator, 1 for its gradient.
  size_t order;
  size_t required_inputs;
};

const std::vector<Entry>& Entries() {
  static const std::vector<Entry> entries = [] {
    std::vector<Entry> all;
    for (const auto& table : {NamedOperators(), GeneralOperators()}) {
      for (const Operator& op : table) {
        all.push_back({op, 0, 1 + op.updated_inputs});
        if (op.gradient) all.push_back({Backward(op, *op.gradient), 1, 2});
      }
    }
    return all;
  }();
  return entries;
}

struct Callbacks {
  paddle::KernelFunc run;
  paddle::InferShapeFunc infer_shapes;
  paddle::InferDtypeFunc infer_dtypes;
};

template <typename Result, typename Rule>
std::vector<Result> Infer(const Operator& op, const std::vector<Result>& inputs,
                          const std::vector<paddle::any>& attributes, Rule rule) {
  const Options options = OptionsOrDefault(attributes);
  std::vector<Result> results;
  results.reserve(op.outputs.size());
  for (const Output& output : op.outputs)
    results.push_back(rule(output.layout, inputs[0], options));
  return results;
}

// Paddle takes bare function pointers, so each entry needs functions that know its index.
template <size_t... index>
constexpr std::array<Callbacks, sizeof...(index)> MakeCallbacks(
    std::index_sequence<index...> /*indices*/) {
  return {Callbacks{[](auto* context) { Run(Entries()[index].op, context); },
                    [](const auto& shapes, const auto& /*lists*/, const auto& attributes) {
                      return Infer(Entries()[index].op, shapes, attributes, OutputShape);
                    },
                    [](const auto& dtypes, const auto& /*lists*/, const auto& attributes) {
                      return Infer(Entries()[index].op, dtypes, attributes, PaddleDType);
                    }}...};
}

constexpr size_t kMostEntries = 48;
constexpr auto kCallbacks = MakeCallbacks(std::make_index_sequence<kMostEntries>());

void Register(const Entry& entry, const Callbacks& callbacks) {
  const Operator& op = entry.op;
  std::vector<std::string> inputs = op.inputs;
  for (size_t i = entry.required_inputs; i < inputs.size(); ++i) {
    inputs[i] = paddle::Optional(inputs[i]);
  }
  std::vector<std::string> outputs;
  outputs.reserve(op.outputs.size() + op.updated_inputs);
  for (const Output& output : op.outputs) outputs.push_back(output.name);
  std::unordered_map<std::string, std::string> in_place;
  for (size_t i = 1; i <= op.updated_inputs; ++i) {
    outputs.push_back("next_" + inputs[i]);
    in_place[inputs[i]] = outputs.back();
  }

  paddle::OpMetaInfoBuilder builder("fakequant_" + op.name, entry.order);
  builder.Inputs(std::move(inputs))
      .Outputs(std::move(outputs))
      .Attrs({"options: std::string"})
      .SetKernelFn(callbacks.run)
      .SetInferShapeFn(callbacks.infer_shapes)
      .SetInferDtypeFn(callbacks.infer_dtypes);
  if (!in_place.empty()) builder.SetInplaceMap(std::move(in_place));
}

[[maybe_unused]] const bool kRegistered = [] {
  for (size_t i = 0; i < Entries().size(); ++i) Register(Entries()[i], kCallbacks.at(i));
  return true;
}();

}  // namespace
}  // namespace fakequant::plugin

#include "ops/paddle/execute.h"

#include <algorithm>
#include <memory>
#include <stdexcept>
#include <string_view>
#include <utility>

#include "core/float_environment.h"
#include "core/text.h"
#include "ops/paddle/device.h"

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

Buffer BufferOf(const Tensor& tensor) {
  TensorView<void> view = pd::View<void>(tensor);
  return {view.data, FromPaddle(tensor.dtype()), std::move(view.shape)};
}

// An update would be lost in a copy, so an operator that has state runs where that is.
phi::Place ChoosePlace(const Operator& op, const std::vector<Tensor>& inputs) {
  for (size_t i = 0; i < op.inputs.size(); ++i) {
    if (i <= op.updated_inputs || inputs.at(i).defined()) CheckReadable(op.inputs[i], inputs[i]);
  }
  for (size_t i = op.updated_inputs; i > 0; --i) {
    if (inputs[i].has_allocation()) return inputs[i].place();
  }
  return pd::PlaceToRun(inputs[0]);
}

class PaddleInvocation final : public Invocation {
 public:
  PaddleInvocation(const Operator& op, const std::vector<Tensor>& inputs,
                   const std::string& options)
      : op_(op),
        options_(ParseOptions(options)),
        place_(ChoosePlace(op, inputs)),
        current_(MakeCurrent(place_)),
        device_(DeviceAt(place_)) {
    inputs_.reserve(op.inputs.size());
    for (size_t i = 0; i < op.inputs.size(); ++i) {
      inputs_.push_back(pd::Fetch(inputs[i], place_));
      if (i > 0 && i <= op.updated_inputs && inputs_[i].impl() != inputs[i].impl() &&
          inputs_[i].data() != inputs[i].data()) {
        Fail(op.inputs[i], " is updated in place, so it must be contiguous and on ", place_);
      }
    }
    const Tensor& first = inputs_[0];
    const Shape shape = first.shape();
    outputs_.reserve(op.outputs.size());
    for (const Output& output : op.outputs) {
      outputs_.push_back(Allocate(OutputShape(output.kind, shape, *options_),
                                  PaddleDType(output.kind, first.dtype(), *options_), place_));
    }
  }

  const kernels::Device& device() const override { return device_; }
  const Options& options() const override { return *options_; }
  Buffer output(size_t index) const override { return BufferOf(outputs_[index]); }
  std::vector<Tensor> TakeOutputs() { return std::move(outputs_); }

  Buffer input(size_t index) const override {
    if (!Has(index)) CheckReadable(op_.inputs[index], inputs_[index]);
    return BufferOf(inputs_[index]);
  }

  std::optional<Buffer> optional_input(size_t index) const override {
    if (!Has(index)) return std::nullopt;
    return input(index);
  }

  std::optional<Buffer> scales(size_t index) override {
    if (!Has(index)) return std::nullopt;
    Tensor& tensor = inputs_[index];
    const DataType wide = PaddleDType(OutputKind::kScale, inputs_[0].dtype(), *options_);
    const DataType given = tensor.dtype();
    const bool is_half = given == DataType::FLOAT16 || given == DataType::BFLOAT16;
    if (given != wide && (is_half || given == DataType::FLOAT32)) tensor = tensor.cast(wide);
    return input(index);
  }

  std::vector<double> Read(size_t index) const override {
    if (!Has(index) || inputs_[index].numel() == 0) return {};
    const Tensor host = pd::Fetch(inputs_[index], phi::CPUPlace());
    const auto values = [&](const auto* data) {
      return std::vector<double>(data, data + host.numel());
    };
    if (host.dtype() == DataType::FLOAT32) return values(host.data<float>());
    if (host.dtype() == DataType::INT64) return values(host.data<int64_t>());
    return values(host.cast(DataType::FLOAT64).data<double>());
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
  // An operator's earlier version has fewer inputs.
  bool Has(size_t index) const { return index < inputs_.size() && inputs_[index].defined(); }

  const Operator& op_;
  std::shared_ptr<const Options> options_;
  phi::Place place_;
  std::shared_ptr<void> current_;
  kernels::Device device_;
  std::vector<Tensor> inputs_;
  std::vector<Tensor> outputs_;
};

// The kernels have no names for the dtypes that they never take, so this supplies Paddle's.
void ThrowWithDTypeName(std::string_view message, const Operator& op,
                        const std::vector<Tensor>& inputs) {
  const size_t unnamed = message.rfind(kernels::Name(DType::kOther));
  if (unnamed == std::string_view::npos) return;
  for (size_t i = 0; i < op.inputs.size(); ++i) {
    if (inputs[i].defined() && message.substr(0, message.find(' ')) == op.inputs[i]) {
      Fail<InvalidType>(message.substr(0, unnamed), phi::DataTypeToString(inputs[i].dtype()));
    }
  }
}

}  // namespace

DataType PaddleDType(OutputKind kind, DataType input, const Options& options) {
  const DType dtype = OutputDType(kind, FromPaddle(input), options);
  for (const auto& [ours, theirs] : kDTypes) {
    if (ours == dtype) return theirs;
  }
  return input;
}

Tensor Filled(const Shape& shape, DataType dtype, double value) {
  const internal::DefaultFloatEnvironment environment;
  Tensor tensor = Allocate(shape, dtype, phi::CPUPlace());
  const Buffer buffer = BufferOf(tensor);
  if (dtype == DataType::FLOAT64) {
    std::fill_n(static_cast<double*>(buffer.data), tensor.numel(), value);
  } else {
    std::fill_n(static_cast<float*>(buffer.data), tensor.numel(), static_cast<float>(value));
  }
  return tensor;
}

std::vector<Tensor> Execute(const Operator& op, const std::vector<Tensor>& inputs,
                            const std::string& options) {
  PaddleInvocation call(op, inputs, options);
  try {
    op.body(call);
  } catch (const InvalidType& error) {
    ThrowWithDTypeName(error.what(), op, inputs);
    throw;
  }
  return call.TakeOutputs();
}

}  // namespace fakequant::plugin

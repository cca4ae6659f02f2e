#include "ops/paddle/execute.h"

#include <algorithm>
#include <cstddef>
#include <memory>
#include <string_view>
#include <utility>

#include "core/float_environment.h"
#include "core/huge_pages.h"
#include "core/text.h"
#include "ops/paddle/device.h"
#include "paddle/phi/api/include/api.h"
#include "paddle/phi/api/include/context_pool.h"
#include "paddle/phi/core/dense_tensor.h"

namespace fakequant::plugin {
namespace {

using internal::AdviseHugePages;
using internal::Fail;
using internal::kHugePage;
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
  void* data = tensor.numel() == 0 ? nullptr : const_cast<void*>(tensor.data());
  return {data, FromPaddle(tensor.dtype()), tensor.shape()};
}

// Paddle's allocator would leave a part at each end that no huge page can cover. posix_memalign
// would map fresh pages for every call, where malloc learns to keep them.
class HugePages final : public phi::Allocation {
 public:
  HugePages(size_t bytes, const phi::Place& place)
      : Allocation(nullptr, bytes, place), memory_(new std::byte[bytes + kHugePage]) {
    ptr_ = memory_.get();
    size_t room = bytes + kHugePage;
    AdviseHugePages(std::align(kHugePage, bytes, ptr_, room), bytes);
  }

 private:
  std::unique_ptr<std::byte[]> memory_;
};

// paddle::empty would look up and run a kernel, at several times the cost.
Tensor Allocate(const Shape& shape, DataType dtype, const phi::Place& place) {
  const phi::DenseTensorMeta meta(dtype, common::make_ddim(shape));
  const size_t bytes = ElementCount(shape) * phi::SizeOf(dtype);
  if (place.GetType() == phi::AllocationType::CPU && bytes >= kHugePage) {
    return Tensor(
        std::make_shared<phi::DenseTensor>(std::make_shared<HugePages>(bytes, place), meta));
  }
  return Tensor(std::make_shared<phi::DenseTensor>(paddle::GetAllocator(place), meta));
}

class PaddleInvocation final : public Invocation {
 public:
  PaddleInvocation(const Operator& op, const std::vector<Tensor>& inputs,
                   const std::string& options)
      : options_(ParseOptions(options)),
        inputs_(DenseInputs(op, inputs)),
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
  std::vector<Tensor> TakeOutputs() { return std::move(outputs_); }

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
  static std::vector<Tensor> DenseInputs(const Operator& op, const std::vector<Tensor>& given) {
    std::vector<Tensor> inputs(op.inputs.size());
    for (size_t i = 0; i < inputs.size(); ++i) {
      const std::string& name = op.inputs[i];
      const Tensor& tensor = given.at(i);
      if (tensor.defined() && !tensor.is_dense_tensor()) {
        Fail<InvalidType>(name, " must be a dense tensor, got a sparse or distributed one");
      }
      if (!tensor.defined() || (!tensor.has_allocation() && tensor.numel() != 0)) {
        if (i <= op.updated_inputs) Fail(name, " must be a tensor that holds data, got none");
        continue;
      }
      // An update would be lost in a copy.
      const bool updated = i > 0 && i <= op.updated_inputs;
      inputs[i] = updated ? tensor : Unpinned(tensor);
      if (i > 0 && tensor.numel() != 0 && inputs[i].place() != inputs[0].place()) {
        Fail(name, " must be on ", inputs[0].place(), " like ", op.inputs[0], ", got ",
             tensor.place());
      }
      if (!inputs[i].is_contiguous()) inputs[i] = inputs[i].contiguous();
    }
    return inputs;
  }

  std::shared_ptr<const Options> options_;
  std::vector<Tensor> inputs_;
  kernels::Device device_;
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

DataType PaddleDType(Layout layout, DataType input, const Options& options) {
  const DType dtype = OutputDType(layout, FromPaddle(input), options);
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

// Runs an operator straight from Python, for eager calls whose gradient is absent or a copy.
//
// Paddle's own entry copies its whole table of custom operators on every call, which takes longer
// than quantizing 65,536 values.

#include <Python.h>

#include <exception>
#include <memory>
#include <new>
#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "core/fingerprint.h"
#include "core/text.h"
#include "ops/paddle/accelerate.h"
#include "ops/paddle/device.h"
#include "ops/paddle/execute.h"
#include "ops/paddle/identity_gradient.h"

// From paddle/utils/pybind.h, which would bring in all of pybind11.
namespace paddle::pybind {
bool PyCheckTensor(PyObject* object);
Tensor& CastPyArg2Tensor(PyObject* object, Py_ssize_t position);
PyObject* ToPyObject(const Tensor& tensor, bool none_if_not_initialized);
}  // namespace paddle::pybind

namespace fakequant::plugin {
namespace {

using paddle::Tensor;

class ReleasedGil {
 public:
  ReleasedGil() : state_(PyEval_SaveThread()) {}
  ReleasedGil(const ReleasedGil&) = delete;
  ReleasedGil& operator=(const ReleasedGil&) = delete;
  ~ReleasedGil() { PyEval_RestoreThread(state_); }

 private:
  PyThreadState* state_;
};

const Operator& OperatorNamed(const std::string& name) {
  static const auto operators = [] {
    std::unordered_map<std::string, Operator> all;
    for (const auto& table : {NamedOperators(), GeneralOperators(), EagerOnlyOperators()}) {
      for (const Operator& op : table) all.emplace(op.name, op);
    }
    return all;
  }();
  return operators.at(name);
}

std::string Text(const char* name, PyObject* object) {
  Py_ssize_t size = 0;
  const char* text = PyUnicode_AsUTF8AndSize(object, &size);
  if (text == nullptr) internal::Fail<InvalidType>(name, " must be valid text");
  return {text, static_cast<size_t>(size)};
}

Tensor& TensorIn(std::string_view name, PyObject* object) {
  if (!paddle::pybind::PyCheckTensor(object)) {
    internal::Fail<InvalidType>(name, " must be an eager Paddle tensor");
  }
  Tensor& tensor = paddle::pybind::CastPyArg2Tensor(object, 0);
  CheckReadable(name, tensor);
  return tensor;
}

// The GPU that Paddle's own entries make current. A new thread starts on GPU 0.
phi::Place ExpectedPlace() {
  using Object = std::unique_ptr<PyObject, decltype(&Py_DecRef)>;
  const Object module(PyImport_ImportModule("paddle.device"), Py_DecRef);
  const Object name(module ? PyObject_CallMethod(module.get(), "get_device", nullptr) : nullptr,
                    Py_DecRef);
  if (!name) internal::Fail<std::runtime_error>("paddle.device.get_device() failed");
  const std::string device = Text("the device", name.get());
  const size_t colon = device.find(':');
  if (colon == std::string::npos) return phi::CPUPlace();
  return phi::GPUPlace(std::stoi(device.substr(colon + 1)));
}

std::vector<Tensor> ExecuteWithoutGil(const Operator& op, const std::vector<Tensor>& inputs,
                                      const std::string& options) {
  const bool is_pinned = inputs[0].initialized() && inputs[0].is_gpu_pinned();
  const auto current = is_pinned ? MakeCurrent(ExpectedPlace()) : nullptr;
  const ReleasedGil released;
  return Execute(op, inputs, options);
}

// The arguments are the operator's name, its options, and a tensor or None for each input.
std::vector<Tensor> RunFromPython(PyObject* const* arguments, size_t count) {
  if (count < 2) internal::Fail<InvalidType>("execute takes a name, options and inputs");
  const Operator& op = OperatorNamed(Text("name", arguments[0]));
  const std::string options = Text("options", arguments[1]);
  if (count - 2 != op.inputs.size()) {
    internal::Fail<InvalidType>(op.name, " takes ", op.inputs.size(), " inputs, got ", count - 2);
  }
  std::vector<Tensor> inputs(op.inputs.size());
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (arguments[i + 2] != Py_None) inputs[i] = TensorIn(op.inputs[i], arguments[i + 2]);
  }

  std::vector<Tensor> outputs = ExecuteWithoutGil(op, inputs, options);
  // So that autograd notices if it had saved one of them.
  for (size_t i = 1; i <= op.updated_inputs; ++i) inputs[i].bump_inplace_version();
  return outputs;
}

PyObject* ToList(const std::vector<Tensor>& tensors) {
  PyObject* list = PyList_New(static_cast<Py_ssize_t>(tensors.size()));
  if (list == nullptr) return nullptr;
  for (size_t i = 0; i < tensors.size(); ++i) {
    PyList_SetItem(list, static_cast<Py_ssize_t>(i), paddle::pybind::ToPyObject(tensors[i], false));
  }
  return list;
}

PyObject* PyExecute(PyObject* const* arguments, size_t count) {
  return ToList(RunFromPython(arguments, count));
}

// Nothing if the value needs a conversion, or an error message, from Python.
std::optional<Tensor> AsScale(std::string_view name, PyObject* value, const Tensor& x,
                              const Shape& shape) {
  const phi::DataType dtype = PaddleDType(OutputKind::kScale, x.dtype(), {});
  if (paddle::pybind::PyCheckTensor(value)) {
    const Tensor& tensor = TensorIn(name, value);
    const bool fits =
        tensor.dtype() == dtype && (shape.empty() ? tensor.numel() == 1 : tensor.shape() == shape);
    return fits ? std::optional(tensor) : std::nullopt;
  }
  if (!x.is_cpu() || !(PyFloat_CheckExact(value) || PyLong_CheckExact(value))) return std::nullopt;
  const double number = PyFloat_AsDouble(value);
  if (PyErr_Occurred() == nullptr) return Filled(shape, dtype, number);
  PyErr_Clear();
  return std::nullopt;
}

// Takes fake_quantize's options and inputs, with scales as the caller gave them. Gives its output,
// or None if a scale does not fit.
PyObject* PyTryFakeQuantize(PyObject* const* arguments, size_t count) {
  static const Operator& op = OperatorNamed("fake_quantize");
  if (count != 1 + op.inputs.size())
    internal::Fail<InvalidType>("try_fake_quantize takes options and inputs");
  const std::string options = Text("options", arguments[0]);
  std::vector<Tensor> inputs(op.inputs.size());
  const Tensor& x = inputs[0] = TensorIn("x", arguments[1]);
  if (!x.initialized()) Py_RETURN_NONE;
  for (size_t i = 1; i < inputs.size(); ++i) {
    PyObject* const value = arguments[i + 1];
    if (value == Py_None) continue;
    const std::string_view name = op.inputs[i];
    const bool is_single = name == "tensor_scale";
    const std::optional<Tensor> input =
        name == "seed"
            ? TensorIn(name, value)
            : AsScale(name, value, x,
                      is_single ? Shape{} : ParseOptions(options)->scheme.ScaleShape(x.shape()));
    if (!input) Py_RETURN_NONE;
    inputs[i] = *input;
  }
  return paddle::pybind::ToPyObject(ExecuteWithoutGil(op, inputs, options)[0], false);
}

// Takes an operator's name.
PyObject* PyHasIdentityGradient(PyObject* const* arguments, size_t count) {
  if (count != 1) internal::Fail<InvalidType>("has_identity_gradient takes a name");
  const std::optional<Gradient>& gradient = OperatorNamed(Text("name", arguments[0])).gradient;
  return PyBool_FromLong(gradient && gradient->body == kIdentityGradient.body ? 1 : 0);
}

// Takes an operator's name.
PyObject* PyHasIsTest(PyObject* const* arguments, size_t count) {
  if (count != 1) internal::Fail<InvalidType>("has_is_test takes a name");
  return PyBool_FromLong(OperatorNamed(Text("name", arguments[0])).has_is_test ? 1 : 0);
}

// None for a tensor that is not on the host.
PyObject* PyFingerprint(PyObject* const* arguments, size_t count) {
  if (count != 1) internal::Fail<InvalidType>("fingerprint takes a tensor");
  Tensor x = TensorIn("x", arguments[0]);
  if (x.numel() == 0) return PyLong_FromLong(0);
  if (!x.is_cpu()) Py_RETURN_NONE;
  x = x.contiguous();
  return PyLong_FromUnsignedLongLong(
      internal::Fingerprint(x.data(), x.numel() * phi::SizeOf(x.dtype())));
}

PyObject* PyCheckReadable(PyObject* const* arguments, size_t count) {
  if (count != 2) internal::Fail<InvalidType>("check_readable takes a name and a tensor");
  TensorIn(Text("name", arguments[0]), arguments[1]);
  Py_RETURN_NONE;
}

PyObject* PyRecordIdentityGradient(PyObject* const* arguments, size_t count) {
  if (count != 3) internal::Fail<InvalidType>("record_identity_gradient takes model, x and out");
  RecordIdentityGradient(TensorIn("model", arguments[0]), TensorIn("x", arguments[1]),
                         TensorIn("out", arguments[2]));
  Py_RETURN_NONE;
}

template <PyObject* (*kFunction)(PyObject* const*, size_t)>
PyObject* Catching(PyObject* /*module*/, PyObject* const* arguments, Py_ssize_t count) {
  try {
    return kFunction(arguments, count);
  } catch (const InvalidType& error) {
    PyErr_SetString(PyExc_TypeError, error.what());
  } catch (const std::invalid_argument& error) {
    PyErr_SetString(PyExc_ValueError, error.what());
  } catch (const std::bad_alloc&) {
    PyErr_NoMemory();
  } catch (const common::enforce::EnforceNotMet& error) {
    const bool exhausted = error.code() == common::ErrorCode::RESOURCE_EXHAUSTED;
    PyErr_SetString(exhausted ? PyExc_MemoryError : PyExc_RuntimeError, error.what());
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_RuntimeError, error.what());
  }
  return nullptr;
}

template <PyObject* (*kFunction)(PyObject* const*, size_t)>
PyMethodDef Method(const char* name) {
  // The cast through void* is how CPython stores every calling convention in one field.
  return {name, reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(Catching<kFunction>)),
          METH_FASTCALL, nullptr};
}

PyObject* PyAccelerate(PyObject* /*module*/, PyObject* enabled) {
  try {
    Accelerate(enabled == Py_True);
    Py_RETURN_NONE;
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_RuntimeError, error.what());
  }
  return nullptr;
}

PyMethodDef methods[] = {
    {"accelerate", PyAccelerate, METH_O, nullptr},
    Method<PyExecute>("execute"),
    Method<PyTryFakeQuantize>("try_fake_quantize"),
    Method<PyHasIdentityGradient>("has_identity_gradient"),
    Method<PyHasIsTest>("has_is_test"),
    Method<PyFingerprint>("fingerprint"),
    Method<PyCheckReadable>("check_readable"),
    Method<PyRecordIdentityGradient>("record_identity_gradient"),
    {},
};

PyModuleDef definition = {
    PyModuleDef_HEAD_INIT, "_eager", nullptr, -1, methods, nullptr, nullptr, nullptr, nullptr};

}  // namespace
}  // namespace fakequant::plugin

// NOLINTNEXTLINE(bugprone-reserved-identifier): Python derives it from the module's name
PyMODINIT_FUNC PyInit__eager() { return PyModule_Create(&fakequant::plugin::definition); }

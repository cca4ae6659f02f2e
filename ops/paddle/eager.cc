// Runs an operator straight from Python, for eager calls whose gradient is absent or a copy.
//
// Paddle's own entry copies its whole table of custom operators on every call, which takes longer
// than quantizing 65,536 values.

#include <Python.h>

#include <algorithm>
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

// From paddle/utils/pybind.h, which would bring in all of pybind11.
namespace paddle::pybind {
bool PyCheckTensor(PyObject* object);
Tensor& CastPyArg2Tensor(PyObject* object, Py_ssize_t position);
PyObject* ToPyObject(const Tensor& tensor, bool none_if_not_initialized);
}  // namespace paddle::pybind

namespace fakequant::plugin {
namespace {

using paddle::Tensor;
using Object = std::unique_ptr<PyObject, decltype(&Py_DecRef)>;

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
    const Object type(PyType_GetName(Py_TYPE(object)), Py_DecRef);
    if (!type) throw std::bad_alloc();
    internal::Fail<InvalidType>(name, " must be a Paddle tensor, got ", Text("type", type.get()));
  }
  Tensor& tensor = paddle::pybind::CastPyArg2Tensor(object, 0);
  CheckReadable(name, tensor);
  return tensor;
}

// The GPU that Paddle's own entries make current. A new thread starts on GPU 0.
phi::Place ExpectedPlace() {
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

std::optional<double> AsNumber(PyObject* value) {
  if (!PyFloat_CheckExact(value) && !PyLong_CheckExact(value)) return std::nullopt;
  const double number = PyFloat_AsDouble(value);
  if (PyErr_Occurred() == nullptr) return number;
  PyErr_Clear();
  return std::nullopt;
}

Shape ScalesShape(bool is_tensor_scale, const Tensor& x, const std::string& options) {
  return is_tensor_scale ? Shape{} : ParseOptions(options)->scheme.ScaleShape(x.shape());
}

phi::DataType ScalesDType(const Tensor& x) {
  return PaddleDType(OutputKind::kScale, x.dtype(), {});
}

// The arguments are the operator's name, its options, and a tensor or None for each input. The four
// scales of a scheme may be numbers.
std::vector<Tensor> RunFromPython(PyObject* const* arguments, size_t count) {
  if (count < 2) internal::Fail<InvalidType>("execute takes a name, options and inputs");
  const Operator& op = OperatorNamed(Text("name", arguments[0]));
  const std::string options = Text("options", arguments[1]);
  if (count - 2 != op.inputs.size()) {
    internal::Fail<InvalidType>(op.name, " takes ", op.inputs.size(), " inputs, got ", count - 2);
  }
  std::vector<Tensor> inputs(op.inputs.size());
  for (size_t i = 0; i < inputs.size(); ++i) {
    PyObject* const value = arguments[i + 2];
    if (i > 0 && value == Py_None) continue;
    const std::optional<double> number = i > 0 ? AsNumber(value) : std::nullopt;
    if (number && std::count(op.inputs.begin(), op.inputs.end(), "tensor_scale") != 0) {
      const Shape shape = ScalesShape(op.inputs[i] == "tensor_scale", inputs[0], options);
      inputs[i] = Filled(shape, ScalesDType(inputs[0]), *number);
    } else {
      inputs[i] = TensorIn(op.inputs[i], value);
    }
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

// Takes options, x and its four scales. Whether `execute` takes those as they are.
PyObject* PyScalesFit(PyObject* const* arguments, size_t count) {
  if (count != 6) internal::Fail<InvalidType>("scales_fit takes options, x and four scales");
  const Tensor& x = TensorIn("x", arguments[1]);
  if (!x.initialized()) Py_RETURN_FALSE;
  for (size_t i = 2; i < count; ++i) {
    if (arguments[i] == Py_None || (x.is_cpu() && AsNumber(arguments[i]))) continue;
    if (!paddle::pybind::PyCheckTensor(arguments[i])) Py_RETURN_FALSE;
    const Tensor& tensor = paddle::pybind::CastPyArg2Tensor(arguments[i], 0);
    if (!tensor.is_dense_tensor() || tensor.dtype() != ScalesDType(x)) Py_RETURN_FALSE;
    const Shape shape = ScalesShape(i == count - 1, x, Text("options", arguments[0]));
    if (shape.empty() ? tensor.numel() != 1 : tensor.shape() != shape) Py_RETURN_FALSE;
  }
  Py_RETURN_TRUE;
}

// Takes an operator's name. Gives its inputs' names, how many get a gradient, whether that is a
// copy, and whether it has the attribute is_test.
PyObject* PyDescribe(PyObject* const* arguments, size_t count) {
  if (count != 1) internal::Fail<InvalidType>("describe takes a name");
  const Operator& op = OperatorNamed(Text("name", arguments[0]));
  std::string inputs;
  for (const std::string& input : op.inputs) inputs += input + ' ';
  const bool is_copy = op.gradient && op.gradient->body == kIdentityGradient.body;
  const int differentiable = op.gradient ? 1 + static_cast<int>(op.gradient->learned_inputs) : 0;
  return Py_BuildValue("siOO", inputs.c_str(), differentiable, is_copy ? Py_True : Py_False,
                       op.has_is_test ? Py_True : Py_False);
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

// A tensor with the memory of `values`, which autograd takes for x: a copy of a Tensor shares its
// place in the graph.
PyObject* PyStandIn(PyObject* const* arguments, size_t count) {
  if (count != 2) internal::Fail<InvalidType>("stand_in takes x and values");
  Tensor stand_in = TensorIn("x", arguments[0]);
  stand_in.set_impl(TensorIn("values", arguments[1]).impl());
  return paddle::pybind::ToPyObject(stand_in, false);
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
    Method<PyFingerprint>("fingerprint"),
    Method<PyCheckReadable>("check_readable"),
    Method<PyScalesFit>("scales_fit"),
    Method<PyDescribe>("describe"),
    Method<PyStandIn>("stand_in"),
    {},
};

PyModuleDef definition = {
    PyModuleDef_HEAD_INIT, "_eager", nullptr, -1, methods, nullptr, nullptr, nullptr, nullptr};

}  // namespace
}  // namespace fakequant::plugin

// NOLINTNEXTLINE(bugprone-reserved-identifier): Python derives it from the module's name
PyMODINIT_FUNC PyInit__eager() { return PyModule_Create(&fakequant::plugin::definition); }

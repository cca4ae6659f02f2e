// Runs an operator straight from Python, for eager calls that need no gradient.
//
// Paddle's own entry copies its whole table of custom operators on every call, which takes longer
// than quantizing 65,536 values.

#include <Python.h>

#include <exception>
#include <new>
#include <string>
#include <unordered_map>
#include <vector>

#include "core/text.h"
#include "ops/paddle/accelerate.h"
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
    PyObject* object = arguments[i + 2];
    if (object == Py_None) continue;
    if (!paddle::pybind::PyCheckTensor(object)) {
      internal::Fail<InvalidType>(op.inputs[i], " must be an eager Paddle tensor");
    }
    inputs[i] = paddle::pybind::CastPyArg2Tensor(object, 0);
  }

  const ReleasedGil released;
  std::vector<Tensor> outputs = Execute(op, inputs, options);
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

PyObject* PyExecute(PyObject* /*module*/, PyObject* const* arguments, Py_ssize_t count) {
  try {
    return ToList(RunFromPython(arguments, count));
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
    // The cast through void* is how CPython stores every calling convention in one field.
    {"execute", reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(PyExecute)), METH_FASTCALL,
     nullptr},
    {},
};

PyModuleDef definition = {
    PyModuleDef_HEAD_INIT, "_eager", nullptr, -1, methods, nullptr, nullptr, nullptr, nullptr};

}  // namespace
}  // namespace fakequant::plugin

// NOLINTNEXTLINE(bugprone-reserved-identifier): Python derives it from the module's name
PyMODINIT_FUNC PyInit__eager() { return PyModule_Create(&fakequant::plugin::definition); }

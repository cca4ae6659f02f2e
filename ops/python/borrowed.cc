#include "ops/python/borrowed.h"

#include <functional>
#include <numeric>

namespace fakequant::python {
namespace {

namespace nb = nanobind;

// NumPy's array interface protocol, which needs none of its headers.
struct ArrayInterface {
  static constexpr int kDense = 0x1 /*contiguous*/ | 0x100 /*aligned*/ | 0x200 /*not swapped*/;
  static constexpr int kWritable = 0x400;

  int two;
  int rank;
  char kind;
  int item_size;
  int flags;
  const int64_t* lengths;
  const int64_t* strides;
  void* data;
};
static_assert(sizeof(intptr_t) == sizeof(int64_t), "NumPy's lengths are intptr_t");

// The start of DLPackExchangeAPI, in its major version 1.
struct ExchangeTable {
  uint32_t major_version, minor_version;
  const void* older_table;
  const void* other_functions[3];
  // It may be null, and returns 0 unless it has set a Python error. It makes no stream wait.
  int (*describe)(void* object, nb::dlpack::dltensor* tensor);
};

template <typename Contents>
const Contents* Open(const nb::object& capsule, const char* name) {
  if (PyCapsule_IsValid(capsule.ptr(), name) == 0) return nullptr;
  return static_cast<const Contents*>(PyCapsule_GetPointer(capsule.ptr(), name));
}

bool IsRowMajor(const nb::dlpack::dltensor& tensor) {
  int64_t expected = 1;
  for (int axis = tensor.ndim - 1; axis >= 0; expected *= tensor.shape[axis--]) {
    if (tensor.shape[axis] != 1 && tensor.strides[axis] != expected) return false;
  }
  return true;
}

nb::dlpack::dtype_code CodeOf(const ArrayInterface& array) {
  using Code = nb::dlpack::dtype_code;
  if (array.kind == 'f') return Code::Float;
  if (array.kind == 'i') return Code::Int;
  if (array.kind == 'u') return Code::UInt;
  // ml_dtypes' bfloat16 shows as two bytes of no type. No kernel takes the rest.
  return array.kind == 'V' ? Code::Bfloat : Code::Bool;
}

}  // namespace

bool Borrowed::Borrow(nb::handle object, bool writes) noexcept {
  return PyObject_CheckBuffer(object.ptr()) != 0 ? FromNumPy(object, writes) : FromTable(object);
}

size_t Borrowed::size() const {
  return std::accumulate(shape_, shape_ + ndim_, size_t{1}, std::multiplies<>());
}

bool Borrowed::FromNumPy(nb::handle object, bool writes) {
  static const nb::handle kName = PyUnicode_InternFromString("__array_struct__");
  description_ = nb::getattr(object, kName, nb::none());
  const auto* array = Open<ArrayInterface>(description_, nullptr);
  const int flags = ArrayInterface::kDense | (writes ? ArrayInterface::kWritable : 0);
  if (array == nullptr || (array->flags & flags) != flags || array->item_size > 16) return false;
  data_ = array->data;
  dtype_ = {static_cast<uint8_t>(CodeOf(*array)), static_cast<uint8_t>(8 * array->item_size), 1};
  ndim_ = array->rank;
  shape_ = array->lengths;
  return true;
}

bool Borrowed::FromTable(nb::handle object) {
  static const nb::handle kName = PyUnicode_InternFromString("__dlpack_c_exchange_api__");
  const auto* table =
      Open<ExchangeTable>(nb::getattr(object, kName, nb::none()), "dlpack_exchange_api");
  if (table == nullptr || table->major_version != 1 || table->describe == nullptr) return false;
  nb::dlpack::dltensor tensor;
  if (table->describe(object.ptr(), &tensor) != 0) {
    PyErr_Clear();
    return false;
  }
  data_ = tensor.data == nullptr ? nullptr : static_cast<char*>(tensor.data) + tensor.byte_offset;
  dtype_ = tensor.dtype;
  device_type_ = tensor.device.device_type;
  device_id_ = tensor.device.device_id;
  ndim_ = tensor.ndim;
  shape_ = tensor.shape;
  return size() == 0 || IsRowMajor(tensor);
}

}  // namespace fakequant::python

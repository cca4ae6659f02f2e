#include "ops/python/host_array.h"

#include <nanobind/ndarray.h>

#include <cstdint>
#include <utility>

#include "ops/python/arrays.h"

namespace fakequant::python {
namespace {

// NumPy's array interface protocol, which needs none of its headers.
struct ArrayInterface {
  static constexpr int kDense = 0x1 /*contiguous*/ | 0x100 /*aligned*/ | 0x200 /*not swapped*/;
  static constexpr int kWritable = 0x400;

  int two;
  int rank;
  char kind;
  int item_size;
  int flags;
  const intptr_t* lengths;
  const intptr_t* strides;
  void* data;

  bool Holds(char of_kind, int bytes) const { return kind == of_kind && item_size == bytes; }
};

// The start of DLPackExchangeAPI, in its major version 1.
struct ExchangeTable {
  uint32_t major_version, minor_version;
  const void* older_table;
  const void* other_functions[3];
  // It may be null, and returns 0 unless it has set a Python error.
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

}  // namespace

std::optional<HostArray> ReadNumPy(nb::handle object) {
  static const nb::handle kName = PyUnicode_InternFromString("__array_struct__");
  nb::object capsule = nb::getattr(object, kName, nb::none());
  const auto* array = Open<ArrayInterface>(capsule, nullptr);
  if (array == nullptr || (array->flags & ArrayInterface::kDense) != ArrayInterface::kDense) {
    return std::nullopt;
  }
  const DType dtype = array->Holds('f', 4)   ? DType::kFloat32
                      : array->Holds('f', 8) ? DType::kFloat64
                      : array->Holds('f', 2) ? DType::kFloat16
                      : array->Holds('V', 2) ? DType::kBfloat16
                      : array->Holds('i', 8) ? DType::kInt64
                                             : DType::kOther;
  // What has no axes may be a scalar, which would take a result and drop it.
  const bool is_writable = (array->flags & ArrayInterface::kWritable) != 0 && array->rank > 0;
  return HostArray{{array->data, dtype, Shape(array->lengths, array->lengths + array->rank)},
                   array->Holds('i', 4),
                   is_writable,
                   std::move(capsule)};
}

std::optional<HostArray> ReadTensor(nb::handle object) {
  static const nb::handle kName = PyUnicode_InternFromString("__dlpack_c_exchange_api__");
  const auto* table =
      Open<ExchangeTable>(nb::getattr(object, kName, nb::none()), "dlpack_exchange_api");
  if (table == nullptr || table->major_version != 1 || table->describe == nullptr) {
    return std::nullopt;
  }
  nb::dlpack::dltensor tensor;
  if (table->describe(object.ptr(), &tensor) != 0) {
    PyErr_Clear();
    return std::nullopt;
  }
  if (tensor.device.device_type != nb::device::cpu::value || tensor.data == nullptr ||
      !IsRowMajor(tensor)) {
    return std::nullopt;
  }
  return HostArray{{static_cast<char*>(tensor.data) + tensor.byte_offset, DTypeOf(tensor.dtype),
                    Shape(tensor.shape, tensor.shape + tensor.ndim)},
                   tensor.dtype == nb::dtype<int32_t>(),
                   /*is_writable=*/true,
                   {}};
}

}  // namespace fakequant::python

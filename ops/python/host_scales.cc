#include "ops/python/host_scales.h"

#include <cstdint>
#include <new>
#include <utility>

#include "core/float_environment.h"

namespace fakequant::python {
namespace {

namespace nb = nanobind;
using kernels::Buffer;
using kernels::DType;

// Copies `values` or, with a step of 0, repeats the first.
template <typename W, typename Source>
Buffer Convert(const Source* values, int64_t step, Shape shape, ScaleMemory& memory) {
  const internal::DefaultFloatEnvironment environment;
  const int64_t count = ElementCount(shape);
  memory.copy.reset(new std::byte[count * sizeof(W)]);
  W* const copy = new (memory.copy.get()) W[count];
  for (int64_t i = 0; i < count; ++i) copy[i] = static_cast<W>(values[i * step]);
  return {copy, kernels::kDTypeOf<W>, std::move(shape)};
}

template <typename W>
std::optional<Buffer> ReadScale(const char* name, nb::handle value, ArrayReader reader, Shape shape,
                                ScaleMemory& memory) {
  if (PyFloat_CheckExact(value.ptr()) || PyLong_CheckExact(value.ptr())) {
    const double number = PyFloat_AsDouble(value.ptr());
    if (number == -1 && PyErr_Occurred() != nullptr) {
      PyErr_Clear();
      internal::Fail(name, " must be finite, got an integer beyond float64");
    }
    return Convert<W>(&number, 0, std::move(shape), memory);
  }
  std::optional<HostArray> array = reader(value);
  if (!array) return std::nullopt;
  Buffer& given = array->buffer;
  const bool single = given.shape.empty() || (shape.empty() && ElementCount(given.shape) == 1);
  if (!single && given.shape != shape) return std::nullopt;
  if (!single && given.dtype == kernels::kDTypeOf<W>) {
    memory.owner = std::move(array->owner);
    return std::move(given);
  }
  const auto convert = [&](auto type) {
    return Convert<W>(static_cast<decltype(type)*>(given.data), single ? 0 : 1, std::move(shape),
                      memory);
  };
  if (given.dtype == DType::kFloat32) return convert(float{});
  if (given.dtype == DType::kFloat64) return convert(double{});
  if (given.dtype == DType::kInt64) return convert(int64_t{});
  if (array->is_int32) return convert(int32_t{});
  return std::nullopt;
}

}  // namespace

bool HostScales::Read(const nb::tuple& values, ArrayReader reader, const Scheme& scheme,
                      const Buffer& x) {
  using kernels::ScaleBuffers;
  constexpr std::pair<const char*, std::optional<Buffer> ScaleBuffers::*> kFields[] = {
      {"scale", &ScaleBuffers::scale},
      {"range", &ScaleBuffers::range},
      {"zero_point", &ScaleBuffers::zero_point},
      {"tensor_scale", &ScaleBuffers::tensor_scale}};
  if (values.size() != memory_.size()) return false;
  const auto read = x.dtype == DType::kFloat64 ? ReadScale<double> : ReadScale<float>;
  for (size_t i = 0; i < memory_.size(); ++i) {
    const nb::handle value = values[i];
    if (value.is_none()) continue;
    const auto& [name, field] = kFields[i];
    const bool per_group = field != &ScaleBuffers::tensor_scale;
    buffers_.*field =
        read(name, value, reader, per_group ? scheme.ScaleShape(x.shape) : Shape{}, memory_[i]);
    if (!(buffers_.*field)) return false;
  }
  return true;
}

}  // namespace fakequant::python

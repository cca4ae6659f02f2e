#include "ops/python/given_scales.h"

#include <algorithm>
#include <cstdint>

#include "core/float_environment.h"

namespace fakequant::python {
namespace {

constexpr const char* kNames[] = {"scale", "range", "zero_point", "tensor_scale"};

Shape ShapeFor(size_t index, const Scheme& scheme, const Shape& x) {
  return index == 3 ? Shape{} : scheme.ScaleShape(x);
}

std::optional<double> AsNumber(nb::handle value) {
  if (!PyFloat_CheckExact(value.ptr()) && !PyLong_CheckExact(value.ptr())) return std::nullopt;
  const double number = PyFloat_AsDouble(value.ptr());
  if (PyErr_Occurred() == nullptr) return number;
  PyErr_Clear();
  return std::nullopt;
}

// Calls `visit` with the array's values, if they have a usual dtype.
template <typename Visit, typename... Types>
bool VisitAs(const Input& array, Visit visit, Types... /*types*/) {
  return (... || (array.dtype() == nb::dtype<Types>() &&
                  (visit(static_cast<const Types*>(array.data())), true)));
}

template <typename Visit>
bool VisitUsual(const Input& array, Visit visit) {
  return VisitAs(array, visit, float{}, double{}, int32_t{}, int64_t{});
}

bool Suits(const Input& array, const Shape& shape) {
  const int64_t* lengths = array.shape_ptr();
  return array.ndim() == 0 || (shape.empty() && array.size() == 1) ||
         std::equal(shape.begin(), shape.end(), lengths, lengths + array.ndim());
}

// Copies `values` or, with a step of 0, repeats the first.
template <typename W, typename Source>
Buffer Convert(const Source* values, size_t step, const Shape& shape, std::vector<W>& memory) {
  const internal::DefaultFloatEnvironment environment;
  memory.resize(ElementCount(shape));
  for (size_t i = 0; i < memory.size(); ++i) memory[i] = static_cast<W>(values[i * step]);
  return {memory.data(), kernels::kDTypeOf<W>, shape};
}

}  // namespace

bool GivenScales::Fit(const Shape& x, const Scheme& scheme, const nb::tuple& values) {
  for (size_t i = 0; i < std::size(kNames); ++i) {
    const nb::handle value = values[i];
    if (value.is_none() || AsNumber(value)) continue;
    Input array;
    if (!array.Borrow(value, /*writes=*/false) || !Place(array).on_host() ||
        array.data() == nullptr || !Suits(array, ShapeFor(i, scheme, x)) ||
        !VisitUsual(array, [](const auto* /*values*/) {})) {
      return false;
    }
  }
  return true;
}

GivenScales::GivenScales(const Input& x, const Scheme& scheme, const nb::tuple& values) {
  const Place at(x);
  const bool is_wide = x.dtype() == nb::dtype<double>();
  const auto read = [&](size_t i) -> std::optional<Buffer> {
    const nb::handle value = values[i];
    if (value.is_none()) return std::nullopt;
    const Shape shape = ShapeFor(i, scheme, Shape(x.shape_ptr(), x.shape_ptr() + x.ndim()));
    const auto convert = [&](const auto* source, size_t step) {
      return is_wide ? Convert(source, step, shape, doubles_[i])
                     : Convert(source, step, shape, floats_[i]);
    };
    if (const auto number = AsNumber(value); number && at.on_host()) return convert(&*number, 0);
    const Input& array = arrays_[i] = nb::cast<Input>(value);
    Buffer buffer = at.View(kNames[i], array);
    const bool is_ready =
        buffer.shape == shape && buffer.dtype == (is_wide ? DType::kFloat64 : DType::kFloat32);
    if (!is_ready && at.on_host() && Suits(array, shape)) {
      VisitUsual(array, [&](const auto* source) { buffer = convert(source, array.size() != 1); });
    }
    return buffer;
  };
  buffers_ = {read(0), read(1), read(2), read(3)};
}

}  // namespace fakequant::python

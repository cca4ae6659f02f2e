#pragma once

// Views of borrowed arrays, and calls of kernels on them.

#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>

#include <tuple>

#include "kernels/general.h"
#include "kernels/observers.h"
#include "ops/python/borrowed.h"

namespace fakequant::python {

namespace nb = nanobind;
using kernels::Buffer;
using kernels::DType;

using Input = BorrowedFor</*kWrites=*/false>;
using Output = BorrowedFor</*kWrites=*/true>;
template <typename Array>
using ScaleArrays = std::tuple<std::optional<Array>, std::optional<Array>, std::optional<Array>,
                               std::optional<Array>>;
// The range, count, history, pending extremes and share.
using StateArrays = std::tuple<Output, Output, Output, Output, Output>;
// The seed, or a tensor of one; the offset; the number of random bits.
using Random = std::tuple<uint64_t, std::optional<Input>, uint64_t, int>;
// For GPU tensors: the stream, and allocate(bytes), which gives (owner, address).
using Queue = std::optional<std::tuple<uintptr_t, nb::callable>>;

template <typename T>
using HostArray = nb::ndarray<T, nb::c_contig, nb::device::cpu>;

template <typename T>
TensorView<T> ViewOf(const HostArray<T>& array) {
  return {array.data(), Shape(array.shape_ptr(), array.shape_ptr() + array.ndim())};
}

inline DType DTypeOf(nb::dlpack::dtype dtype) {
  using Code = nb::dlpack::dtype_code;
  constexpr std::tuple<Code, int, DType> kKnown[] = {
      {Code::Float, 32, DType::kFloat32}, {Code::Bfloat, 16, DType::kBfloat16},
      {Code::Float, 16, DType::kFloat16}, {Code::Float, 64, DType::kFloat64},
      {Code::Int, 8, DType::kInt8},       {Code::UInt, 8, DType::kUint8},
      {Code::Int, 16, DType::kInt16},     {Code::UInt, 16, DType::kUint16},
      {Code::UInt, 32, DType::kUint32},   {Code::Int, 64, DType::kInt64}};
  for (const auto& [code, bits, known] : kKnown) {
    if (dtype.code == static_cast<uint8_t>(code) && dtype.bits == bits) return known;
  }
  return DType::kOther;
}

// The device of a call's first tensor, which all the others must share.
class Place {
 public:
  explicit Place(const Borrowed& x) : type_(x.device_type()), index_(x.device_id()) {
    // Page-locked memory is the host's.
    if (type_ == nb::device::cuda_host::value) type_ = nb::device::cpu::value;
  }

  Buffer View(const char* name, const Borrowed& array) const {
    const Place other(array);
    if (other.type_ != type_ || (!on_host() && other.index_ != index_)) {
      internal::Fail(name, " must be on the device of x");
    }
    if (array.data() == nullptr && array.size() > 0) internal::Fail(name, " holds no data");
    return {array.data(), DTypeOf(array.dtype()),
            Shape(array.shape_ptr(), array.shape_ptr() + array.ndim())};
  }

  template <typename Array>
  std::optional<Buffer> View(const char* name, const std::optional<Array>& array) const {
    return array ? std::optional(View(name, *array)) : std::nullopt;
  }

  template <typename Array>
  kernels::ScaleBuffers Scales(const ScaleArrays<Array>& arrays) const {
    const auto& [scale, range, zero_point, tensor_scale] = arrays;
    return {View("scale", scale), View("range", range), View("zero_point", zero_point),
            View("tensor_scale", tensor_scale)};
  }

  kernels::StateBuffers State(const StateArrays& arrays) const {
    const auto& [range, count, history, pending, share] = arrays;
    return {View("range", range), View("count", count), View("history", history),
            View("pending", pending), View("share", share)};
  }

  Randomness Draws(const Random& random) const {
    const auto& [seed, seed_tensor, offset, bits] = random;
    if (!seed_tensor) return {seed, nullptr, offset, bits};
    const auto view = kernels::View<const int64_t>("seed", View("seed", *seed_tensor));
    if (view.size() != 1) internal::Fail("seed must have one element, got ", view.size());
    return {0, reinterpret_cast<const uint64_t*>(view.data), offset, bits};
  }

  // `queue` must outlive the result.
  kernels::Device Device(const Queue& queue) const {
    if (on_host()) return CPUContext();
    if (queue && type_ == nb::device::cuda::value) return Context<CUDA>(*queue);
    if (queue && type_ == nb::device::rocm::value) return Context<HIP>(*queue);
    internal::Fail("x must be on a CPU or on a CUDA or HIP device, got DLPack device type ", type_);
  }

  bool on_host() const { return type_ == nb::device::cpu::value; }

 private:
  template <typename Platform>
  GPUContext<Platform> Context(const Queue::value_type& queue) const {
    const auto allocator = [allocate = nb::handle(std::get<1>(queue))](size_t bytes) {
      const nb::gil_scoped_acquire acquire;
      auto [owner, address] = nb::cast<std::tuple<nb::object, uintptr_t>>(allocate(bytes));
      // NOLINTNEXTLINE(performance-no-int-to-ptr)
      return Scratch(reinterpret_cast<void*>(address), [held = owner.release()](void* /*memory*/) {
        const nb::gil_scoped_acquire acquire_again;
        held.dec_ref();
      });
    };
    // NOLINTNEXTLINE(performance-no-int-to-ptr)
    return {index_, reinterpret_cast<void*>(std::get<0>(queue)), allocator};
  }

  int type_;
  int index_;
};

// The arguments are made first, with the GIL held.
template <typename Kernel, typename... Arguments>
void RunWithoutGil(Kernel kernel, const Arguments&... arguments) {
  const nb::gil_scoped_release release;
  kernel(arguments...);
}

// A conversion would be a hidden copy, and for an output a lost result.
template <typename... Arguments, size_t... kIndex>
void DefineExact(nb::module_& module, const char* name, void (*function)(Arguments...),
                 std::index_sequence<kIndex...> /*all but the queue*/) {
  module.def(name, function, (static_cast<void>(kIndex), nb::arg().noconvert())...,
             nb::arg().none());
}

template <typename... Arguments>
void Define(nb::module_& module, const char* name, void (*function)(Arguments...)) {
  DefineExact(module, name, function, std::make_index_sequence<sizeof...(Arguments) - 1>());
}

}  // namespace fakequant::python

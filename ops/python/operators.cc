// The general operators on anything that DLPack or the buffer protocol can lend, with no copy.

#include "ops/python/operators.h"

#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>

#include <tuple>

#include "kernels/general.h"
#include "kernels/observers.h"

namespace fakequant::python {
namespace {

namespace nb = nanobind;
using kernels::Buffer;
using kernels::DType;

using Input = nb::ndarray<nb::ro, nb::c_contig>;
using Output = nb::ndarray<nb::c_contig>;
template <typename Array>
using ScaleArrays = std::tuple<std::optional<Array>, std::optional<Array>, std::optional<Array>,
                               std::optional<Array>>;
// The range, count, history and pending extremes.
using StateArrays = std::tuple<Output, Output, Output, Output>;
// The seed, or a tensor of one; the offset; the number of random bits.
using Random = std::tuple<uint64_t, std::optional<Input>, uint64_t, int>;
// For GPU tensors: the stream, and allocate(bytes), which gives (owner, address).
using Queue = std::optional<std::tuple<uintptr_t, nb::callable>>;

DType DTypeOf(nb::dlpack::dtype dtype) {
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
  explicit Place(const Input& x) : type_(x.device_type()), index_(x.device_id()) {
    // Page-locked memory is the host's.
    if (type_ == nb::device::cuda_host::value) type_ = nb::device::cpu::value;
  }

  template <typename Array>
  Buffer Plain(const char* name, const Array& array) const {
    const Place other{Input(array)};
    if (other.type_ != type_ || (!on_host() && other.index_ != index_)) {
      internal::Fail(name, " must be on the device of x");
    }
    if (array.data() == nullptr && array.size() > 0) internal::Fail(name, " holds no data");
    return {const_cast<void*>(static_cast<const void*>(array.data())), DTypeOf(array.dtype()),
            Shape(array.shape_ptr(), array.shape_ptr() + array.ndim())};
  }

  // NumPy cannot lend bfloat16, so the package lends its bits as uint16.
  template <typename Array>
  Buffer Values(const char* name, const Array& array) const {
    Buffer buffer = Plain(name, array);
    if (buffer.dtype == DType::kUint16) buffer.dtype = DType::kBfloat16;
    return buffer;
  }

  template <typename Array>
  kernels::ScaleBuffers Scales(const ScaleArrays<Array>& arrays) const {
    const auto optional = [&](const char* name, const std::optional<Array>& array) {
      return array ? std::optional(Plain(name, *array)) : std::nullopt;
    };
    const auto& [scale, range, zero_point, tensor_scale] = arrays;
    return {optional("scale", scale), optional("range", range), optional("zero_point", zero_point),
            optional("tensor_scale", tensor_scale)};
  }

  kernels::StateBuffers State(const StateArrays& arrays) const {
    const auto& [range, count, history, pending] = arrays;
    return {Plain("range", range), Plain("count", count), Plain("history", history),
            Plain("pending", pending)};
  }

  Randomness Draws(const Random& random) const {
    const auto& [seed, seed_tensor, offset, bits] = random;
    if (!seed_tensor) return {seed, nullptr, offset, bits};
    const auto view = kernels::View<const int64_t>("seed", Plain("seed", *seed_tensor));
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

 private:
  bool on_host() const { return type_ == nb::device::cpu::value; }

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

void Cast(const Input& x, const Format& format, std::string_view rounding, bool saturate,
          const Random& random, const Output& out, const Queue& queue) {
  const Place at(x);
  RunWithoutGil(kernels::Cast, at.Device(queue), at.Values("x", x), format,
                CastOptions{ParseRounding(rounding), saturate, at.Draws(random)},
                at.Values("out", out));
}

void FakeQuantize(const Input& x, const Scheme& scheme, const ScaleArrays<Input>& given,
                  const Random& random, bool keep_non_finite, const Output& out,
                  const Queue& queue) {
  const Place at(x);
  RunWithoutGil(kernels::FakeQuantize, at.Device(queue), at.Values("x", x), scheme,
                at.Scales(given), at.Draws(random), keep_non_finite, at.Values("out", out));
}

void ClippedGradient(const Input& x, const Input& out_grad, const Scheme& scheme,
                     const ScaleArrays<Input>& given, const Random& random, const Output& x_grad,
                     const Queue& queue) {
  const Place at(x);
  RunWithoutGil(kernels::ClippedGradient, at.Device(queue), at.Values("x", x),
                at.Values("out_grad", out_grad), scheme, at.Scales(given), at.Draws(random),
                at.Values("x_grad", x_grad));
}

void LearnedGradient(const Input& x, const Input& out_grad, const Scheme& scheme,
                     const ScaleArrays<Input>& given, const Random& random, bool clipped,
                     const Output& x_grad, const ScaleArrays<Output>& scale_grads,
                     const Queue& queue) {
  const Place at(x);
  RunWithoutGil(kernels::LearnedGradient, at.Device(queue), at.Values("x", x),
                at.Values("out_grad", out_grad), scheme, at.Scales(given), at.Draws(random),
                clipped ? Estimator::kClipped : Estimator::kIdentity, at.Values("x_grad", x_grad),
                at.Scales(scale_grads));
}

void Quantize(const Input& x, const Scheme& scheme, const ScaleArrays<Input>& given,
              const Random& random, const Output& codes, const ScaleArrays<Output>& used,
              const Queue& queue) {
  const Place at(x);
  RunWithoutGil(kernels::Quantize, at.Device(queue), at.Values("x", x), scheme, at.Scales(given),
                at.Draws(random), at.Plain("codes", codes), at.Scales(used));
}

void Dequantize(const Input& codes, const Scheme& scheme, const ScaleArrays<Input>& scales,
                const Output& out, const Queue& queue) {
  const Place at(codes);
  RunWithoutGil(kernels::Dequantize, at.Device(queue), at.Plain("codes", codes), scheme,
                at.Scales(scales), at.Values("out", out));
}

void Observe(const Input& x, const Scheme& scheme, std::string_view observer, std::string_view mode,
             const StateArrays& state, const Output& first, const Output& zero_point,
             const Queue& queue) {
  const Place at(x);
  RunWithoutGil(kernels::Observe, at.Device(queue), at.Values("x", x), scheme,
                kernels::ParseObserver(observer), kernels::ParseObserverMode(mode), at.State(state),
                at.Plain("scales", first), at.Plain("zero_point", zero_point));
}

void Fold(const Input& extremes, std::string_view observer, const StateArrays& state,
          const Queue& queue) {
  const Place at(extremes);
  RunWithoutGil(kernels::Fold, at.Device(queue), at.Plain("extremes", extremes),
                kernels::ParseObserver(observer), at.State(state));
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

}  // namespace

void BindOperators(nb::module_& module) {
  Define(module, "cast", Cast);
  Define(module, "fake_quantize", FakeQuantize);
  Define(module, "clipped_gradient", ClippedGradient);
  Define(module, "learned_gradient", LearnedGradient);
  Define(module, "quantize", Quantize);
  Define(module, "dequantize", Dequantize);
  Define(module, "observe", Observe);
  Define(module, "fold", Fold);
}

}  // namespace fakequant::python

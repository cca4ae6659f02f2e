#pragma once

// Dense arrays of any framework, read in place. A DLPack capsule for each would take longer than a
// small kernel.

#include <nanobind/ndarray.h>

#include <cstdint>

namespace fakequant::python {

class Borrowed {
 public:
  // Takes a NumPy array or scalar, or a tensor with DLPack's table of C functions, if it is
  // row-major, aligned and in the host's byte order. The caller must know that a tensor's
  // memory holds its values, and must keep `object` alive.
  bool Borrow(nanobind::handle object, bool writes) noexcept;

  void* data() const { return data_; }
  nanobind::dlpack::dtype dtype() const { return dtype_; }
  int device_type() const { return device_type_; }
  int device_id() const { return device_id_; }
  size_t ndim() const { return ndim_; }
  const int64_t* shape_ptr() const { return shape_; }
  size_t itemsize() const { return dtype_.bits / 8; }
  size_t size() const;
  size_t nbytes() const { return size() * itemsize(); }

 private:
  bool FromNumPy(nanobind::handle object, bool writes);
  bool FromTable(nanobind::handle object);

  void* data_ = nullptr;
  nanobind::dlpack::dtype dtype_;
  int device_type_ = nanobind::device::cpu::value;
  int device_id_ = 0;
  size_t ndim_ = 0;
  const int64_t* shape_ = nullptr;
  // NumPy's description, which holds a scalar's data too.
  nanobind::object description_;
};

template <bool kWrites>
struct BorrowedFor : Borrowed {};

}  // namespace fakequant::python

template <bool kWrites>
struct nanobind::detail::type_caster<fakequant::python::BorrowedFor<kWrites>> {
  NB_TYPE_CASTER(fakequant::python::BorrowedFor<kWrites>, const_name("dense array"))

  // NOLINTNEXTLINE(readability-identifier-naming)
  bool from_python(handle object, uint32_t /*flags*/, cleanup_list* /*cleanup*/) noexcept {
    return value.Borrow(object, kWrites);
  }
};

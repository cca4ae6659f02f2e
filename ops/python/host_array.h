#pragma once

// Arrays on the host, read in place. Lending one through a DLPack capsule, and checking it in
// Python first, takes longer than a small kernel.

#include <nanobind/nanobind.h>

#include <optional>

#include "kernels/buffer.h"

namespace fakequant::python {

// Dense, aligned and in the host's byte order.
struct HostArray {
  // Its dtype is kOther for int32, which no kernel takes.
  kernels::Buffer buffer;
  bool is_int32;
  bool is_writable;
  // The data of a NumPy scalar lives only as long as this.
  nanobind::object owner;
};

// Gives nothing for an object of another kind, or one that would need a copy.
using ArrayReader = std::optional<HostArray> (*)(nanobind::handle object);

// Takes any two bytes of no type for bfloat16, which is how ml_dtypes' shows.
std::optional<HostArray> ReadNumPy(nanobind::handle object);

// By DLPack's table of C functions, which recent versions of torch have. The caller must know that
// the tensor's memory holds its values.
std::optional<HostArray> ReadTensor(nanobind::handle object);

}  // namespace fakequant::python

#pragma once

#include <nanobind/nanobind.h>

#include <array>
#include <cstddef>
#include <memory>

#include "kernels/general.h"
#include "ops/python/host_array.h"

namespace fakequant::python {

// What keeps a scale's values alive.
struct ScaleMemory {
  // Of values that are read in place.
  nanobind::object owner;
  // Of those that had to be converted or repeated.
  std::unique_ptr<std::byte[]> copy;
};

// A call's scale, range, zero_point and tensor_scale, brought on the host to the dtype and shape
// that kernels take.
class HostScales {
 public:
  // Whether each value is None, a Python number, or an array of a usual dtype that fits x.
  bool Read(const nanobind::tuple& values, ArrayReader reader, const Scheme& scheme,
            const kernels::Buffer& x);

  const kernels::ScaleBuffers& buffers() const { return buffers_; }

 private:
  kernels::ScaleBuffers buffers_;
  std::array<ScaleMemory, 4> memory_;
};

}  // namespace fakequant::python

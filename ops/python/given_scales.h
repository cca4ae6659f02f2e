#pragma once

#include <array>
#include <vector>

#include "ops/python/arrays.h"

namespace fakequant::python {

// A call's scale, range, zero_point and tensor_scale, in the dtype and shape that kernels take. On
// the host it converts and repeats whatever `Fit` accepts.
class GivenScales {
 public:
  // Whether each is None, a Python number, or an array on the host that has a usual dtype and
  // suits an x of this shape.
  static bool Fit(const Shape& x, const Scheme& scheme, const nb::tuple& values);

  GivenScales(const Input& x, const Scheme& scheme, const nb::tuple& values);

  const kernels::ScaleBuffers& buffers() const { return buffers_; }

 private:
  std::array<Input, 4> arrays_;
  std::array<std::vector<float>, 4> floats_;
  std::array<std::vector<double>, 4> doubles_;
  kernels::ScaleBuffers buffers_;
};

}  // namespace fakequant::python

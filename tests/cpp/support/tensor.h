#pragma once

// A tensor on any device, whose dtype is a run-time value, so that each test is compiled once.

#include <cstdint>
#include <optional>
#include <vector>

#include "fakequant/fakequant.h"

namespace fakequant::testing {

enum class DType { kFloat16, kBfloat16, kFloat32, kFloat64, kCode8, kCode16, kCode32, kInt64 };

constexpr DType kFloatTypes[] = {DType::kFloat16, DType::kBfloat16, DType::kFloat32,
                                 DType::kFloat64};

const char* Name(DType dtype);
int SizeOf(DType dtype);
// That of the scales and the arithmetic.
DType ScaleTypeOf(DType dtype);
DType CodeTypeOf(const Format& format);

// A double holds any element exactly. Codes are unsigned.
using Values = std::vector<double>;

class Device;

// Copies share their memory. Guard bytes on both sides show a stray write on any device.
class Tensor {
 public:
  // Every byte holds a pattern. The first element lies `shift` elements past an aligned address.
  Tensor(Device& device, DType dtype, Shape shape, int shift = 0);
  // `dtype` must hold the values exactly.
  Tensor(Device& device, DType dtype, Shape shape, const Values& values, int shift = 0);

  DType dtype() const { return dtype_; }
  const Shape& shape() const { return shape_; }

  void Write(const Values& values) const;
  // Throws if a guard byte has changed.
  Values Read() const;
  bool IsUnwritten() const;

  // `shape` elements from element `first` on, which may reach past the end.
  Tensor Slice(int64_t first, Shape shape) const;

  template <typename T>
  TensorView<T> As() const {
    return {static_cast<T*>(data()), shape_};
  }

 private:
  void* data() const { return static_cast<char*>(memory_.get()) + start_; }
  std::vector<unsigned char> Download() const;

  Device* device_;
  DType dtype_;
  Shape shape_;
  size_t start_, guard_before_, bytes_;
  Scratch memory_;
};

using OptionalTensor = std::optional<Tensor>;

}  // namespace fakequant::testing

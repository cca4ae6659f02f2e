#include "tests/cpp/support/tensor.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <stdexcept>

#include "tests/cpp/support/device.h"
#include "tests/cpp/support/reference.h"

namespace fakequant::testing {
namespace {

constexpr unsigned char kPattern = 0x5a;

template <typename To, typename From>
uint64_t BitsOf(From value) {
  To bits = 0;
  std::memcpy(&bits, &value, sizeof(bits));
  return bits;
}

template <typename To>
To FromBits(uint64_t bits) {
  To value = 0;
  std::memcpy(&value, &bits, sizeof(value));
  return value;
}

uint64_t Store(DType dtype, double value) {
  if (dtype == DType::kFloat64) return BitsOf<uint64_t>(value);
  if (dtype == DType::kFloat32) return BitsOf<uint32_t>(static_cast<float>(value));
  if (dtype == DType::kBfloat16) return BitsOf<uint32_t>(static_cast<float>(value)) >> 16;
  if (dtype == DType::kFloat16) return reference::Encode(value, reference::FormatOf(dtype));
  return static_cast<int64_t>(value);
}

double Fetch(DType dtype, uint64_t bits) {
  if (dtype == DType::kFloat64) return FromBits<double>(bits);
  if (dtype == DType::kFloat32) return FromBits<float>(bits);
  if (dtype == DType::kBfloat16) return FromBits<float>(bits << 16);
  if (dtype == DType::kFloat16) return reference::Decode(bits, reference::FormatOf(dtype));
  return static_cast<double>(static_cast<int64_t>(bits));
}

bool HoldsPattern(const unsigned char* first, const unsigned char* end) {
  return std::all_of(first, end, [](unsigned char byte) { return byte == kPattern; });
}

}  // namespace

const char* Name(DType dtype) {
  constexpr const char* kNames[] = {"float16", "bfloat16", "float32", "float64",
                                    "uint8",   "uint16",   "uint32",  "int64"};
  return kNames[static_cast<int>(dtype)];
}

int SizeOf(DType dtype) {
  constexpr int kSizes[] = {2, 2, 4, 8, 1, 2, 4, 8};
  return kSizes[static_cast<int>(dtype)];
}

DType ScaleTypeOf(DType dtype) { return dtype == DType::kFloat64 ? dtype : DType::kFloat32; }

DType CodeTypeOf(const Format& format) {
  const int bytes = format.code_size();
  return bytes == 1 ? DType::kCode8 : bytes == 2 ? DType::kCode16 : DType::kCode32;
}

Tensor::Tensor(Device& device, DType dtype, Shape shape, int shift)
    : device_(&device),
      dtype_(dtype),
      shape_(std::move(shape)),
      start_(device.guard_bytes() + static_cast<size_t>(shift) * SizeOf(dtype)),
      guard_before_(start_),
      bytes_(start_ + ElementCount(shape_) * SizeOf(dtype) + device.guard_bytes()),
      memory_(device.Allocate(std::max<size_t>(bytes_, 1))) {
  const std::vector<unsigned char> pattern(bytes_, kPattern);
  if (bytes_ > 0) device.Copy(memory_.get(), pattern.data(), bytes_);
}

Tensor::Tensor(Device& device, DType dtype, Shape shape, const Values& values, int shift)
    : Tensor(device, dtype, std::move(shape), shift) {
  Write(values);
}

void Tensor::Write(const Values& values) const {
  if (static_cast<int64_t>(values.size()) != ElementCount(shape_)) {
    throw std::logic_error("the test's values do not fit its shape");
  }
  const size_t size = SizeOf(dtype_);
  std::vector<unsigned char> bytes(values.size() * size + sizeof(uint64_t));
  for (size_t i = 0; i < values.size(); ++i) {
    const uint64_t bits = Store(dtype_, values[i]);
    std::memcpy(&bytes[i * size], &bits, sizeof(bits));
  }
  if (!values.empty()) device_->Copy(data(), bytes.data(), values.size() * size);
}

std::vector<unsigned char> Tensor::Download() const {
  std::vector<unsigned char> bytes(bytes_ + sizeof(uint64_t));
  if (bytes_ > 0) device_->Copy(bytes.data(), memory_.get(), bytes_);
  return bytes;
}

Values Tensor::Read() const {
  const std::vector<unsigned char> bytes = Download();
  const unsigned char* const end = bytes.data() + bytes_;
  if (!HoldsPattern(bytes.data(), bytes.data() + guard_before_) ||
      !HoldsPattern(end - device_->guard_bytes(), end)) {
    throw std::runtime_error("a functor wrote outside a tensor");
  }
  const size_t size = SizeOf(dtype_);
  Values values(ElementCount(shape_));
  for (size_t i = 0; i < values.size(); ++i) {
    uint64_t bits = 0;
    std::memcpy(&bits, &bytes[start_ + i * size], sizeof(bits));
    values[i] = Fetch(dtype_, bits & ~uint64_t{0} >> (64 - 8 * size));
  }
  return values;
}

bool Tensor::IsUnwritten() const {
  const std::vector<unsigned char> bytes = Download();
  return HoldsPattern(bytes.data(), bytes.data() + bytes_);
}

Tensor Tensor::Slice(int64_t first, Shape shape) const {
  Tensor slice = *this;
  slice.start_ += first * SizeOf(dtype_);
  slice.shape_ = std::move(shape);
  return slice;
}

}  // namespace fakequant::testing

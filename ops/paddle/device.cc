#include "ops/paddle/device.h"

#include <cstddef>

#include "core/huge_pages.h"

namespace fakequant::plugin {
namespace {

using internal::AdviseHugePages;
using internal::kHugePage;

// Paddle's allocator would leave a part at each end that no huge page can cover. posix_memalign
// would map fresh pages for every call, where malloc learns to keep them.
class HugePages final : public phi::Allocation {
 public:
  HugePages(size_t bytes, const phi::Place& place)
      : Allocation(nullptr, bytes, place), memory_(new std::byte[bytes + kHugePage]) {
    ptr_ = memory_.get();
    size_t room = bytes + kHugePage;
    AdviseHugePages(std::align(kHugePage, bytes, ptr_, room), bytes);
  }

 private:
  std::unique_ptr<std::byte[]> memory_;
};

}  // namespace

kernels::Device DeviceAt(const phi::Place& place) {
  return pd::WithContext(place, [](const auto& context) { return kernels::Device(context); });
}

paddle::Tensor Allocate(const Shape& shape, phi::DataType dtype, const phi::Place& place) {
  const size_t bytes = ElementCount(shape) * phi::SizeOf(dtype);
  if (place.GetType() != phi::AllocationType::CPU || bytes < kHugePage) {
    return pd::Empty(shape, dtype, place);
  }
  return paddle::Tensor(
      std::make_shared<phi::DenseTensor>(std::make_shared<HugePages>(bytes, place),
                                         phi::DenseTensorMeta(dtype, common::make_ddim(shape))));
}

}  // namespace fakequant::plugin

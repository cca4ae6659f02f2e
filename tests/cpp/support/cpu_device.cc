#include <algorithm>
#include <cstring>

#include "tests/cpp/support/device_on.h"
#include "tests/cpp/support/suite.h"

namespace fakequant::testing {
namespace {

class CPUDevice : public DeviceOn<CPUContext> {
 public:
  using DeviceOn::DeviceOn;

  bool is_gpu() const override { return false; }
  // The widest packet.
  size_t guard_bytes() const override { return sanitized ? 0 : 64; }
  void Copy(void* to, const void* from, size_t bytes) override { std::memcpy(to, from, bytes); }
  std::function<void()> Capture(const std::function<void()>& work) override { return work; }
};

Opened Open(const std::string& isa) {
  const std::vector<std::string> supported = CPUContext::SupportedIsas();
  if (std::count(supported.begin(), supported.end(), isa) == 0) {
    return {nullptr, "this processor has no " + isa};
  }
  return {std::make_unique<CPUDevice>(CPUContext(isa)), ""};
}

const bool kRegistered = [] {
  for (const char* isa : {"baseline", "avx2", "avx512"}) {
    Devices()[isa] = [isa] { return Open(isa); };
  }
  return true;
}();

}  // namespace
}  // namespace fakequant::testing

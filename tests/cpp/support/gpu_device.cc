// Compiled for each GPU platform, real or emulated. FAKEQUANT_BACKEND is the device's name.

#ifdef FAKEQUANT_USE_HIP
#include <hip/hip_runtime_api.h>
#define RUNTIME(name) hip##name
#else
#include <cuda_runtime_api.h>
#define RUNTIME(name) cuda##name
#endif

#include <stdexcept>

#include "tests/cpp/support/device_on.h"

#define TEXT_OF(name) #name
#define TEXT(name) TEXT_OF(name)

namespace fakequant::testing {
namespace {

using Context = GPUContext<FAKEQUANT_PLATFORM>;
using Stream = RUNTIME(Stream_t);

void Check(RUNTIME(Error_t) error) {
  if (error != RUNTIME(Success)) throw std::runtime_error(RUNTIME(GetErrorString)(error));
}

// It starts as large keys, so that a kernel which counts on zeros fails.
Scratch AllocateOn(Stream stream, size_t bytes) {
  void* memory = nullptr;
  Check(RUNTIME(MallocAsync)(&memory, bytes, stream));
  Check(RUNTIME(MemsetAsync)(memory, 0x7e, bytes, stream));
  return {memory, [stream](void* freed) { Check(RUNTIME(FreeAsync)(freed, stream)); }};
}

// The stream does not wait for the default one, so a launch that strays there is a race.
class GPUDevice : public DeviceOn<Context> {
 public:
  explicit GPUDevice(Stream stream)
      : DeviceOn(Context(0, stream, [stream](size_t bytes) { return AllocateOn(stream, bytes); })),
        stream_(stream) {}
  ~GPUDevice() override { static_cast<void>(RUNTIME(StreamDestroy)(stream_)); }

  bool is_gpu() const override { return true; }
  size_t guard_bytes() const override { return 0; }

  void Copy(void* to, const void* from, size_t bytes) override {
    Check(RUNTIME(MemcpyAsync)(to, from, bytes, RUNTIME(MemcpyDefault), stream_));
    Check(RUNTIME(StreamSynchronize)(stream_));
  }

  // In the global mode, any call that waits for the device or allocates at once fails the capture.
  std::function<void()> Capture(const std::function<void()>& work) override {
    Check(RUNTIME(StreamBeginCapture)(stream_, RUNTIME(StreamCaptureModeGlobal)));
    work();
    RUNTIME(Graph_t) graph = nullptr;
    Check(RUNTIME(StreamEndCapture)(stream_, &graph));
    RUNTIME(GraphExec_t) executable = nullptr;
    Check(RUNTIME(GraphInstantiateWithFlags)(&executable, graph, 0));
    const std::shared_ptr<void> owner(nullptr, [graph, executable](void* /*nothing*/) {
      Check(RUNTIME(GraphExecDestroy)(executable));
      Check(RUNTIME(GraphDestroy)(graph));
    });
    return [this, executable, owner] { Check(RUNTIME(GraphLaunch)(executable, stream_)); };
  }

 private:
  Stream stream_;
};

Opened Open() {
  if (QueryGPU<FAKEQUANT_PLATFORM>().device_count == 0) {
    return {nullptr, "the " TEXT(FAKEQUANT_BACKEND) " backend is compiled, but there is no device"};
  }
  Stream stream = nullptr;
  Check(RUNTIME(StreamCreateWithFlags)(&stream, RUNTIME(StreamNonBlocking)));
  return {std::make_unique<GPUDevice>(stream), ""};
}

const bool kRegistered = Devices().emplace(TEXT(FAKEQUANT_BACKEND), Open).second;

}  // namespace
}  // namespace fakequant::testing

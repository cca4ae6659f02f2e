// That the emulator catches faults, and what only it can see of the backend: its launches.

#include "tests/emulator/emulator.h"

#include <set>

#include "tests/cpp/support/shapes.h"
#include "tests/cpp/support/suite.h"

extern "C" uint64_t shared_memory[];

namespace fakequant::testing {
namespace {

using emulator::machine;
using emulator::position;

class Emulator : public ::testing::TestWithParam<const char*> {
 protected:
  void SetUp() override { machine = {}; }
  void TearDown() override { machine = {}; }

  Device& device() const { return *opened_.device; }

 private:
  const Opened opened_ = Devices().at(GetParam())();
};

INSTANTIATE_TEST_SUITE_P(, Emulator, ::testing::Values("wave32", "wave64"));

TEST_P(Emulator, FailsWithoutAnyOneBarrierOfTheFusedKernel) {
  const Shape shape = {4, 4096};
  const Scheme scheme = Scheme::Parse("int8:axis=0");
  const Values x = RandomValues(ElementCount(shape), DType::kFloat32, 1);
  const Values expected = reference::Quantize(x, shape, DType::kFloat32, scheme).values;
  // It has three, so removing a fourth changes nothing.
  for (int barrier = 0; barrier <= 3; ++barrier) {
    machine.removed_barrier = barrier;
    const Tensor tensor(device(), DType::kFloat32, shape, x);
    device().FakeQuantize(tensor, scheme, {}, {}, tensor);
    EXPECT_EQ(static_cast<bool>(SameBits(tensor.Read(), expected)), barrier == 3) << barrier;
  }
}

TEST_P(Emulator, FailsOnAnOverrun) {
  const Tensor whole(device(), DType::kFloat32, {65}, Values(65));
  const Tensor overrun = Tensor(device(), DType::kFloat32, {64}).Slice(0, {65});
  EXPECT_DEATH(device().Cast(overrun, Format::Int(8), {}, whole), "heap-buffer-overflow");
  EXPECT_DEATH(device().Cast(whole, Format::Int(8), {}, overrun), "heap-buffer-overflow");
}

TEST(EmulatorFaults, DivergenceAndSharedOverrunAbort) {
  const auto run = [](int wavefront, const std::function<void()>& kernel) {
    emulator::RunGrid({1, 64, 8, wavefront}, kernel);
  };
  const auto first_warp_shuffles = [] {
    if (position.thread.x < 32) emulator::ShuffleXor(0, 1, 32);
  };
  const auto first_thread_waits = [] {
    if (position.thread.x == 0) emulator::Barrier();
  };
  run(32, first_warp_shuffles);
  EXPECT_DEATH(run(64, first_warp_shuffles), "shuffle that part of a wavefront misses");
  EXPECT_DEATH(run(32, first_thread_waits), "barrier that part of a block misses");
  EXPECT_DEATH(run(32, [] { shared_memory[position.thread.x] = 0; }), "use-after-poison");
}

// Launches are recorded as they are captured, and never run.
std::vector<emulator::LaunchRecord> Launches(Device& device, DType dtype, const Shape& shape,
                                             const std::string& scheme, bool reduce = false) {
  const Scheme parsed = Scheme::Parse(scheme);
  const Tensor x(device, dtype, shape);
  const Tensor codes(device, DType::kCode8, shape);
  const ScaleTensors used = EmptyScales(device, dtype, shape, parsed);
  machine.launches.clear();
  device.Capture([&] {
    reduce ? device.Quantize(x, parsed, {}, {}, codes, used)
           : device.FakeQuantize(x, parsed, {}, {}, x);
  });
  return machine.launches;
}

TEST_P(Emulator, TestedShapesReachEveryKernelThatReadsX) {
  std::set<const void*> kernels;
  for (const DType dtype : kFloatTypes) {
    for (const Geometry& geometry : Geometries()) {
      for (const bool codes : {false, true}) {
        const std::string scheme = std::string("int8:") + geometry.groups;
        for (const auto& launch : Launches(device(), dtype, geometry.shape, scheme, codes)) {
          if (launch.grid.shared_bytes > 0) kernels.insert(launch.kernel);
        }
      }
    }
  }
  // Three that reduce and five that map, for each dtype.
  EXPECT_EQ(kernels.size(), 4 * (3 + 5));
}

TEST_P(Emulator, GroupsThatFitABlockTakeOneLaunch) {
  for (const DType dtype : kFloatTypes) {
    for (const char* scheme :
         {"mxfp4", "int4:block=128", "int8:axis=0", "int8:block=128x128", "int4:axis=0,block=32"}) {
      EXPECT_EQ(Launches(device(), dtype, {128, 8192}, scheme).size(), 1) << scheme;
    }
  }
}

// Three launches: clear the keys, reduce, and map.
template <typename Platform>
void RunTwoPasses(int device, void* stream) {
  const GPUContext<Platform> context(device, stream,
                                     [](size_t bytes) { return CPUContext().Allocate(bytes); });
  std::vector<double> x(20000);
  const TensorView<double> view(x.data(), {20000});
  FakeQuantizeFunctor<GPUContext<Platform>, double>()(context, view, {}, {}, view);
}

template <typename Platform>
void CheckLaunches() {
  machine = {};
  // An emulated stream that is not capturing.
  void* stream[1] = {};
  RunTwoPasses<Platform>(1, static_cast<void*>(stream));
  ASSERT_EQ(machine.launches.size(), 3);
  for (const auto& launch : machine.launches) {
    EXPECT_TRUE(launch.device == 1 && launch.stream == stream);
  }
  EXPECT_EQ(machine.device, 0);
  for (int refused = 0; refused < 3; ++refused) {
    machine = {};
    machine.refused_launch = refused;
    EXPECT_THROW(RunTwoPasses<Platform>(1, nullptr), DeviceError);
    EXPECT_EQ(machine.device, 0);
  }
  machine = {};
  EXPECT_THROW(RunTwoPasses<Platform>(emulator::Machine::kDevices, nullptr), DeviceError);
  EXPECT_NO_THROW(RunTwoPasses<Platform>(0, nullptr));
}

TEST(EmulatorLaunches, UseTheContextsDeviceAndStreamAndAreChecked) {
  CheckLaunches<emulator::Wave32>();
  CheckLaunches<emulator::Wave64>();
}

}  // namespace
}  // namespace fakequant::testing

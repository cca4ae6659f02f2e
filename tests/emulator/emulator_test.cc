// That the emulator catches faults, and what only it can see of the backend: its launches.

#include "tests/emulator/emulator.h"

#include <set>

#include "tests/cpp/support/shapes.h"
#include "tests/cpp/support/suite.h"
#include "tests/cpp/support/usual.h"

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

TEST_P(Emulator, FailsWithoutAnyOneBarrier) {
  const Shape shape = {4, 4099};
  const Values x = RandomValues(ElementCount(shape), DType::kFloat32, 1);
  // Panels, runs, and blocks of odd rows, with the barriers that each has.
  for (const auto& [text, barriers] :
       {std::pair("int8:axis=0,rounding=up", 3), {"int8:axis=0", 1}, {"int8:block=32", 1}}) {
    const Scheme scheme = Scheme::Parse(text);
    const Values expected = reference::Quantize(x, shape, DType::kFloat32, scheme).values;
    for (int barrier = 0; barrier <= barriers; ++barrier) {
      machine.removed_barrier = barrier;
      const Tensor tensor(device(), DType::kFloat32, shape, x);
      device().FakeQuantize(tensor, scheme, {}, {}, tensor);
      EXPECT_EQ(static_cast<bool>(SameBits(tensor.Read(), expected)), barrier == barriers)
          << text << ", " << barrier;
    }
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
std::vector<emulator::LaunchRecord> Launches(Device& device, const std::function<void()>& work) {
  machine.launches.clear();
  device.Capture(work);
  return machine.launches;
}

std::vector<emulator::LaunchRecord> Launches(Device& device, DType dtype, const Shape& shape,
                                             const std::string& scheme, bool to_codes = false) {
  const Scheme parsed = Scheme::Parse(scheme);
  const Tensor x(device, dtype, shape);
  const Tensor out(device, to_codes ? DType::kCode8 : dtype, shape);
  const ScaleTensors used = EmptyScales(device, dtype, shape, parsed);
  return Launches(device, [&] {
    to_codes ? device.Quantize(x, parsed, {}, {}, out, used)
             : device.FakeQuantize(x, parsed, {}, {}, out);
  });
}

TEST_P(Emulator, TestedShapesReachEveryKernelOfPanels) {
  std::set<const void*> kernels;
  for (const Geometry& geometry : Geometries()) {
    for (const bool codes : {false, true}) {
      const std::string scheme = std::string("int8:") + geometry.groups;
      for (const auto& launch :
           Launches(device(), DType::kFloat64, geometry.shape, scheme, codes)) {
        if (launch.grid.shared_bytes > 0) kernels.insert(launch.kernel);
      }
    }
  }
  // Three that reduce and five that map.
  EXPECT_EQ(kernels.size(), 3 + 5);
}

TEST_P(Emulator, UsualJobsReachEveryFlatKernel) {
  for (const DType dtype : {DType::kBfloat16, DType::kFloat32}) {
    std::set<const void*> maps;
    std::set<const void*> reductions;
    for (const UsualJob& job : UsualJobs()) {
      if (job.text.find("symmetric=false") != std::string::npos && job.text[0] != 'g') continue;
      machine.launches.clear();
      RunUsual(device(), job, dtype, Values(ElementCount(job.shape)), job.shift);
      maps.insert(machine.launches.back().kernel);
      if (machine.launches.size() > 1 && job.shift == 0)
        reductions.insert(machine.launches[0].kernel);
    }
    // All of funcs/gpu/paths.h but the masked gradient. Blocks have two kernels for each path.
    EXPECT_EQ(maps.size(), 14 + 5 + 2 * 8);
    EXPECT_EQ(reductions.size(), 2);
  }
}

TEST_P(Emulator, GroupsThatFitABlockTakeOneLaunch) {
  for (const DType dtype : kFloatTypes) {
    for (const char* scheme :
         {"mxfp4", "int4:block=128", "int8:axis=0", "int8:block=128x128", "int4:axis=0,block=32"}) {
      for (const bool codes : {false, true}) {
        EXPECT_EQ(Launches(device(), dtype, {512, 8192}, scheme, codes).size(), 1) << scheme;
      }
    }
  }
}

// An H100 has 132 multiprocessors. Only the launches that read x are at either end.
TEST_P(Emulator, SmallTensorsFillTheDevice) {
  for (const DType dtype : {DType::kBfloat16, DType::kFloat32}) {
    for (const Shape& shape : {Shape{256, 256}, {768, 768}, {16, 4096}, {255, 259}, {1024, 64}}) {
      for (const char* scheme : {"int8", "int8:axis=0", "int8:axis=1", "int4:block=32", "nvfp4",
                                 "uint8:axis=0,symmetric=false", "nf4"}) {
        const auto launches = Launches(device(), dtype, shape, scheme);
        EXPECT_GE(std::min(launches.front().grid.blocks, launches.back().grid.blocks), 132)
            << scheme << " on " << ::testing::PrintToString(shape) << " of " << Name(dtype);
      }
    }
  }
}

TEST_P(Emulator, ALayerTakesOneLaunchInEvaluationAndThreeInTraining) {
  using internal::ObserverMode;
  constexpr DType kFloat = DType::kFloat32;
  for (const Shape& shape : {Shape{64, 4096}, {32, 64, 7, 7}, {8, 16, 56, 56}, {255, 257}}) {
    for (const char* text : {"int8", "int8:axis=1", "uint8:symmetric=false", "nvfp4"}) {
      const Scheme scheme = Scheme::Parse(text);
      const bool two_levels = scheme.has_tensor_scale();
      const Shape groups = two_levels ? Shape{} : scheme.ScaleShape(shape);
      const Tensor each(device(), kFloat, groups);
      const Tensor sides(device(), kFloat, {ElementCount(groups) * (scheme.symmetric ? 1 : 2)});
      const ObserverTensors state = {sides, each, sides, sides, each};
      const Tensor x(device(), DType::kBfloat16, shape);
      const Tensor sample(device(), DType::kInt64, {});
      ScaleTensors given;
      (two_levels ? given.tensor_scale : scheme.symmetric ? given.range : given.scale) = each;
      if (!scheme.symmetric) given.zero_point = each;
      const auto train = [&] {
        device().Observe(x, scheme, {}, ObserverMode::kStore, state, given, sample);
        device().FakeQuantize(x, scheme, given, {}, x);
      };
      SCOPED_TRACE(text + (" on " + ::testing::PrintToString(shape)));
      EXPECT_EQ(Launches(device(), train).size(), 3);
      EXPECT_EQ(Launches(device(), [&] { device().Recall(x, scheme, {}, state, x); }).size(), 1);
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

TEST(EmulatorLaunches, CreateNoContextOnAnotherGpu) {
  machine = {};
  RunTwoPasses<emulator::Wave32>(1, nullptr);
  EXPECT_FALSE(machine.has_context[0] || machine.has_current);
  RunTwoPasses<emulator::Wave32>(0, nullptr);
  machine.has_current = true;
  RunTwoPasses<emulator::Wave32>(1, nullptr);
  EXPECT_TRUE(machine.has_current && machine.device == 0);
}

}  // namespace
}  // namespace fakequant::testing

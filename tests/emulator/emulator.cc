#include "tests/emulator/emulator.h"

#include <sanitizer/asan_interface.h>

#include <algorithm>
#include <boost/context/fiber.hpp>
#include <boost/context/protected_fixedsize_stack.hpp>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <memory>

// What kernels declare as `extern __shared__`.
extern "C" {
alignas(16) uint64_t shared_memory[fakequant::emulator::kSharedBytes / sizeof(uint64_t)];
}

namespace fakequant::emulator {

Position position;
Machine machine;

namespace {

namespace context = boost::context;

constexpr size_t kStackBytes = 128 << 10;
constexpr int kMostThreads = 1024;

enum class State { kReady, kAtShuffle, kAtBarrier, kDone };

struct Thread {
  context::fiber fiber, scheduler;
  State state;
  int barriers;
  // The shuffle that it waits in.
  uint64_t sent, received;
  int distance, width;
};

// Never destroyed: that would unwind stacks of which AddressSanitizer knows nothing.
Thread* const threads = new Thread[kMostThreads]();
Thread* running = nullptr;
const std::function<void()>* running_kernel = nullptr;

[[noreturn]] void Abort(const char* fault) {
  std::fprintf(stderr, "emulator: %s, in block %u\n", fault, position.block.x);
  std::abort();
}

void Wait(State state) {
  Thread& self = *running;
  self.state = state;
  self.scheduler = std::move(self.scheduler).resume();
}

void Resume(int index) {
  running = &threads[index];
  position.thread.x = index;
  if (!running->fiber) {
    running->fiber =
        context::fiber(std::allocator_arg, context::protected_fixedsize_stack(kStackBytes),
                       [](context::fiber&& scheduler) -> context::fiber {
                         running->scheduler = std::move(scheduler);
                         while (true) {
                           (*running_kernel)();
                           Wait(State::kDone);
                         }
                       });
  }
  threads[index].fiber = std::move(threads[index].fiber).resume();
}

int Count(int first, int end, State state) {
  int count = 0;
  for (int i = first; i < end; ++i) count += threads[i].state == state ? 1 : 0;
  return count;
}

// Until each of its threads is at a barrier or done.
void RunWavefront(int first, int end, bool backward) {
  while (true) {
    for (int i = first; i < end; ++i) Resume(backward ? first + end - 1 - i : i);
    const int shuffling = Count(first, end, State::kAtShuffle);
    if (shuffling == 0) return;
    if (shuffling != end - first) Abort("a shuffle that part of a wavefront misses");
    for (int i = first; i < end; ++i) {
      Thread& thread = threads[i];
      const int source = i ^ thread.distance;
      if (source >= end || source / thread.width != i / thread.width) {
        Abort("a shuffle from outside the warp");
      }
      thread.received = threads[source].sent;
    }
  }
}

void RunBlock(const Grid& grid, bool backward) {
  const int count = static_cast<int>(grid.threads);
  // As keys these are large, and as floats they are finite, so neither use can pass unseen.
  std::memset(shared_memory, 0x7e, grid.shared_bytes);
  for (int i = 0; i < count; ++i) threads[i].barriers = 0;
  const int wavefronts = (count + grid.wavefront - 1) / grid.wavefront;
  while (true) {
    for (int i = 0; i < wavefronts; ++i) {
      const int first = (backward ? wavefronts - 1 - i : i) * grid.wavefront;
      RunWavefront(first, std::min(first + grid.wavefront, count), backward);
    }
    const int done = Count(0, count, State::kDone);
    if (done == count) return;
    if (done > 0) Abort("a barrier that part of a block misses");
  }
}

}  // namespace

void RunGrid(const Grid& grid, const std::function<void()>& kernel) {
  if (grid.blocks == 0 || grid.threads == 0 || grid.threads > kMostThreads ||
      grid.shared_bytes > kSharedBytes) {
    Abort("a launch that no GPU accepts");
  }
  running_kernel = &kernel;
  position.threads.x = grid.threads;
  position.blocks.x = grid.blocks;
  ASAN_POISON_MEMORY_REGION(shared_memory, kSharedBytes);
  ASAN_UNPOISON_MEMORY_REGION(shared_memory, grid.shared_bytes);
  for (unsigned block = 0; block < grid.blocks; ++block) {
    position.block.x = block;
    RunBlock(grid, /*backward=*/block % 2 == 1);
  }
}

void Barrier() {
  if (running->barriers++ != machine.removed_barrier) Wait(State::kAtBarrier);
}

uint64_t ShuffleXor(uint64_t value, int distance, int width) {
  Thread& self = *running;
  self.sent = value;
  self.distance = distance;
  self.width = width;
  Wait(State::kAtShuffle);
  return self.received;
}

}  // namespace fakequant::emulator

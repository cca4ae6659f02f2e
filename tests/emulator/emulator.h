#pragma once

// Runs GPU kernels on the CPU, for tests: one fiber for each thread, one block at a time.
//
// Each thread runs as far ahead as its barriers and shuffles allow, and blocks take turns to start
// from their first and their last thread, so a missing barrier gives wrong results. Shared memory
// starts as rubbish, and AddressSanitizer guards its end. A barrier or shuffle that some thread
// misses aborts. Races between blocks or streams, and speed, cannot be seen.

#include <cstddef>
#include <cstdint>
#include <functional>
#include <vector>

namespace fakequant::emulator {

// The platforms' tags: CUDA's runtime on warps of 32, and HIP's on wavefronts of 64.
struct Wave32 {};
struct Wave64 {};

struct Index {
  unsigned x;
};

struct Position {
  Index thread, block, threads, blocks;
};

// Of the thread that is running.
extern Position position;

struct Grid {
  unsigned blocks, threads;
  size_t shared_bytes;
  int wavefront;
};

constexpr size_t kSharedBytes = 48 << 10;

void RunGrid(const Grid& grid, const std::function<void()>& kernel);

// For kernels.
void Barrier();
uint64_t ShuffleXor(uint64_t value, int distance, int width);

struct LaunchRecord {
  const void* kernel;
  int device;
  const void* stream;
  Grid grid;
};

// What tests may watch, and the faults that they may plant.
struct Machine {
  static constexpr int kDevices = 2;
  int device = 0;
  // Selecting a device creates its context, and makes that the current one.
  bool has_context[kDevices] = {};
  bool has_current = false;
  std::vector<LaunchRecord> launches;

  // The launch that finds this many in `launches` is refused.
  int refused_launch = -1;
  // Every thread walks through its barrier of this number, as if it were not in the source.
  int removed_barrier = -1;
};

extern Machine machine;

}  // namespace fakequant::emulator

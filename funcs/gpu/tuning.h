#pragma once

// The GPU kernels' constants. No result depends on them. They were chosen from an H100's published
// figures and the disassembly, and have not been measured.
//
// A slot is what one thread loads with one instruction: a vector, or else one element. In a round,
// each thread of a block has a few slots in flight.

#include <cstdint>

#include "fakequant/detail/lane.h"

namespace fakequant::FAKEQUANT_BACKEND {

// Shuffles stay within this many lanes, on a wavefront of 64 too.
constexpr int kWarp = 32;
constexpr int kVectorBytes = 16;

// Slots in flight for each thread.
constexpr int kVectorDepth = 4;
constexpr int kScalarDepth = 8;
// Scalars that share the branches of one Transform.
constexpr int kScalarsAtOnce = 4;

// A block has about kThreads, and up to kMostThreads if that keeps a group in registers.
constexpr int kThreads = 256;
constexpr int kMostThreads = 512;
// Of kMostThreads each. It holds the common kernels to 64 registers.
constexpr int kResidentBlocks = 2;
// HIP takes fewer than 2^32 threads in one launch.
constexpr int64_t kMostBlocks = 1 << 22;

// The most groups that one block keeps in shared memory.
constexpr int kMostGroups = 512;

// A block reads a larger group twice, the second time from cache. The resident blocks of an H100
// then span 33 MiB of its 50.
constexpr int kMostFusedRounds = 4;
// More rounds mean fewer atomics in a reduction, and fewer solves of each column's step.
constexpr int kMostReduceRounds = 8;
constexpr int kMostColumnRounds = 4;
// Rounds are added only while there remain blocks for a few waves over the device.
constexpr int64_t kEnoughBlocks = 2048;

// A strip of a matrix is a warp's slots wide. A cache line will do if that saves a pass.
constexpr int kLineBytes = 128;
// Fewer rows do not repay keeping a step for each column.
constexpr int kLeastColumnRows = 4;

// The values that one block adds to a histogram, and the 32-bit counts that it keeps meanwhile.
constexpr int64_t kCountedPerBlock = 1 << 14;
constexpr int kMostSharedCells = 4096;

}  // namespace fakequant::FAKEQUANT_BACKEND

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
// Scalars that share one pass through the formulas' branches.
template <typename T>
inline constexpr int kScalarsAtOnce = sizeof(T) == 8 ? 2 : 4;

// A block has about kThreads, and up to kMostThreads if that keeps a group in registers.
constexpr int kThreads = 256;
constexpr int kMostThreads = 512;
// Of kMostThreads each. It holds a reduction of panels to 64 registers.
constexpr int kResidentBlocks = 2;
// A thread of a flat kernel takes this many elements, which repay finding them and their scale.
constexpr int kFlatShare = 32;
// The threads that a multiprocessor is to hold of a flat kernel, which sets its registers: 64, or
// 128 where the slots or the draws take many.
constexpr int kLeanThreads = 1024;
constexpr int kHeavyThreads = 512;
// The fewest slots that repay a team.
constexpr int kLeastRunSlots = 8;
// A small tensor is cut into this many blocks if it can be.
constexpr int64_t kLeastBlocks = 256;
// From kLeastSplit elements, to have a block for each of these goes before keeping a group in one.
constexpr int64_t kMultiprocessors = 132;
constexpr int64_t kLeastSplit = 1 << 16;
// Two waves of a flat reduction's blocks. Each leaves partial keys for the merge.
constexpr int64_t kReducingBlocks = 2 * kLeanThreads / kThreads * kMultiprocessors;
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

// The most values that one block adds to a histogram, and the 32-bit counts that it keeps
// meanwhile.
constexpr int64_t kCountedPerBlock = 1 << 14;
constexpr int kMostSharedCells = 4096;

}  // namespace fakequant::FAKEQUANT_BACKEND

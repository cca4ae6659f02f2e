#pragma once

#include <cstdint>
#include <functional>

namespace fakequant::internal {

// Less work does not repay waking a thread.
constexpr int64_t kLeastElementsPerThread = 1 << 17;

// Calls task(i) for each i below `count`, on the caller and up to `most_threads` - 1 workers.
// Tasks start in order. If any throws, so does this.
//
// Each thread calls `prepare` first, to allocate what its tasks need. A worker that runs out of
// memory there leaves the tasks to the others, so that no output is left half written.
void ParallelFor(
    int64_t count, int64_t most_threads, const std::function<void(int64_t)>& task,
    void (*prepare)() = [] {});

}  // namespace fakequant::internal

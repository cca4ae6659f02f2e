#pragma once

#include <cstdint>
#include <functional>

namespace fakequant::internal {

// Calls task(i) for each i below `count`, on the caller and up to `most_threads` - 1 workers.
// Tasks start in order. If any throws, so does this.
void ParallelFor(int64_t count, int64_t most_threads, const std::function<void(int64_t)>& task);

}  // namespace fakequant::internal

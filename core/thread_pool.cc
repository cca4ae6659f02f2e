#include "core/thread_pool.h"

#include <pthread.h>
#include <sched.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <memory>
#include <mutex>
#include <thread>
#include <unsupported/Eigen/CXX11/ThreadPool>

#include "core/float_environment.h"
#include "core/text.h"
#include "fakequant/context.h"

namespace fakequant {
namespace {

constexpr int kMostThreads = 1024;

int CheckedCount(const char* name, int64_t count, const std::string& typed) {
  if (count < 1 || count > kMostThreads) {
    internal::Fail(name, " must be an integer from 1 to ", kMostThreads, ", got ", typed);
  }
  return static_cast<int>(count);
}

int DefaultCount() {
  const char* text = std::getenv("FAKEQUANT_NUM_THREADS");
  if (text != nullptr && *text != '\0') {
    const std::string digits = internal::Normalize(text);
    char* end = nullptr;
    const int64_t count = std::strtol(digits.c_str(), &end, 10);
    return CheckedCount("FAKEQUANT_NUM_THREADS", *end == '\0' ? count : 0, text);
  }
#ifdef __linux__
  cpu_set_t allowed;
  if (sched_getaffinity(0, sizeof(allowed), &allowed) == 0) return CPU_COUNT(&allowed);
#endif
  return std::clamp(static_cast<int>(std::thread::hardware_concurrency()), 1, kMostThreads);
}

// 0 until it is first set or asked for.
std::atomic<int> thread_count{0};

struct Workers {
  std::mutex mutex;
  std::shared_ptr<Eigen::ThreadPool> pool;
};

// Never destroyed: at exit, and in a forked child, its threads cannot be joined.
Workers* workers = [] {
  // A child has none of the parent's threads, and may have been forked with the mutex held.
  pthread_atfork(nullptr, nullptr, [] { workers = new Workers; });
  return new Workers;
}();

std::shared_ptr<Eigen::ThreadPool> PoolOf(int size) {
  const std::lock_guard<std::mutex> lock(workers->mutex);
  if (!workers->pool || workers->pool->NumThreads() != size) {
    // Idle workers sleep at once, so that they never compete with the framework's own threads.
    workers->pool = std::make_shared<Eigen::ThreadPool>(size, /*allow_spinning=*/false);
  }
  return workers->pool;
}

// Shared with workers, which may wake after the call has returned and then find nothing to do.
struct Progress {
  std::atomic<int64_t> started{0};
  std::atomic<int64_t> finished{0};
};

}  // namespace

void SetNumThreads(int count) {
  thread_count = CheckedCount("the number of threads", count, std::to_string(count));
}

int GetNumThreads() {
  if (thread_count == 0) {
    int unset = 0;
    thread_count.compare_exchange_strong(unset, DefaultCount());
  }
  return thread_count;
}

void internal::ParallelFor(int64_t count, int64_t most_threads,
                           const std::function<void(int64_t)>& task) {
  const int allowed = GetNumThreads();
  const int64_t threads = std::min({count, most_threads, int64_t{allowed}});
  if (threads <= 1) {
    for (int64_t i = 0; i < count; ++i) task(i);
    return;
  }
  const auto progress = std::make_shared<Progress>();
  const auto work = [progress, count, task = &task] {
    const DefaultFloatEnvironment environment;
    for (int64_t i = progress->started++; i < count; i = progress->started++) {
      (*task)(i);
      ++progress->finished;
    }
  };
  const std::shared_ptr<Eigen::ThreadPool> pool = PoolOf(allowed - 1);
  for (int64_t i = 1; i < threads; ++i) pool->Schedule(work);
  work();
  // Only tasks that are already running remain, and each is short.
  while (progress->finished < count) std::this_thread::yield();
}

}  // namespace fakequant

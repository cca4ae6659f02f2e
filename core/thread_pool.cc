#include "core/thread_pool.h"

#include <pthread.h>
#include <sched.h>

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <cstdlib>
#include <deque>
#include <exception>
#include <memory>
#include <mutex>
#include <new>
#include <system_error>
#include <thread>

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

// Sleeps when idle, so that it never competes with the framework's own threads. Eigen's pool would
// start all its threads at once, and hang if the system refused one.
class Pool {
 public:
  // Has up to `count` workers call `work`: fewer if the system allows no more threads.
  void Offer(const std::function<void()>& work, size_t count) {
    std::unique_lock<std::mutex> lock(mutex_);
    try {
      for (; size_ < count; ++size_) std::thread([this] { Serve(); }).detach();
    } catch (const std::system_error&) {
      count = size_;
    }
    queue_.insert(queue_.end(), count, work);
    lock.unlock();
    for (size_t i = 0; i < count; ++i) offered_.notify_one();
  }

 private:
  [[noreturn]] void Serve() {
    while (true) {
      std::unique_lock<std::mutex> lock(mutex_);
      offered_.wait(lock, [this] { return !queue_.empty(); });
      const std::function<void()> work = std::move(queue_.front());
      queue_.pop_front();
      lock.unlock();
      work();
    }
  }

  std::mutex mutex_;
  std::condition_variable offered_;
  std::deque<std::function<void()>> queue_;
  size_t size_ = 0;
};

// Never destroyed, as its threads outlive main.
Pool* pool = [] {
  // A child has none of the parent's threads, and may have been forked with the mutex held.
  pthread_atfork(nullptr, nullptr, [] { pool = new Pool; });
  return new Pool;
}();

// Shared with workers, which may wake after the call has returned and then find nothing to do.
struct Progress {
  std::atomic<int64_t> started{0};
  std::atomic<int64_t> finished{0};
  std::atomic<bool> failed{false};
  std::exception_ptr error;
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
                           const std::function<void(int64_t)>& task, void (*prepare)()) {
  prepare();
  const int64_t threads = std::min({count, most_threads, int64_t{GetNumThreads()}});
  if (threads <= 1) {
    for (int64_t i = 0; i < count; ++i) task(i);
    return;
  }
  const auto progress = std::make_shared<Progress>();
  const auto work = [progress, count, task = &task, prepare] {
    try {
      prepare();
    } catch (const std::bad_alloc&) {
      return;
    }
    const DefaultFloatEnvironment environment;
    for (int64_t i = progress->started++; i < count; i = progress->started++) {
      try {
        (*task)(i);
      } catch (...) {
        if (!progress->failed.exchange(true)) progress->error = std::current_exception();
      }
      ++progress->finished;
    }
  };
  pool->Offer(work, threads - 1);
  work();
  // Only tasks that are already running remain, and each is short.
  while (progress->finished < count) std::this_thread::yield();
  if (progress->error) std::rethrow_exception(progress->error);
}

}  // namespace fakequant

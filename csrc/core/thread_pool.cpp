#include "thread_pool.h"

#include <chrono>

namespace ascend_llm {
namespace {

// Longer than the Python between two steps, so that workers stay awake while a request runs.
constexpr std::chrono::milliseconds kSpinTime{2};
constexpr int kSpinsPerYield = 256;

// Returns true each time it has offered the core to other processes.
bool spin(unsigned& spins) {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
  if (++spins % kSpinsPerYield) return false;
  std::this_thread::yield();
  return true;
}

}  // namespace

ThreadPool::ThreadPool(int threads) {
  try {
    for (int thread = 1; thread < threads; ++thread) {
      workers_.emplace_back([this, thread] { work(thread); });
    }
  } catch (...) {
    stop();
    throw;
  }
}

ThreadPool::~ThreadPool() { stop(); }

void ThreadPool::stop() {
  {
    std::lock_guard<std::mutex> lock(mutex_);
    stopping_ = true;
  }
  wake_.notify_all();
  for (std::thread& worker : workers_) worker.join();
}

void ThreadPool::run_job(Job job) {
  job_ = job;
  finished_.store(0, std::memory_order_relaxed);
  unclaimed_ = job.tasks;
  if (sleepers_ > 0) {
    std::lock_guard<std::mutex> lock(mutex_);
    wake_.notify_all();
  }
  while (run_one_task(0)) {
  }
  for (unsigned spins = 0; finished_.load(std::memory_order_acquire) < job.tasks;) spin(spins);
}

bool ThreadPool::run_one_task(int thread) {
  int64_t left = unclaimed_.load(std::memory_order_relaxed);
  while (left > 0) {
    if (!unclaimed_.compare_exchange_weak(left, left - 1)) continue;
    job_.call(job_.body, job_.tasks - left, thread);  // job_ cannot change while this task is unfinished
    finished_.fetch_add(1, std::memory_order_release);
    return true;
  }
  return false;
}

void ThreadPool::work(int thread) {
  using Clock = std::chrono::steady_clock;
  while (!stopping_) {
    while (run_one_task(thread)) {
    }
    const Clock::time_point bedtime = Clock::now() + kSpinTime;
    for (unsigned spins = 0; unclaimed_.load(std::memory_order_relaxed) == 0 && !stopping_;) {
      if (!spin(spins) || Clock::now() < bedtime) continue;
      std::unique_lock<std::mutex> lock(mutex_);
      ++sleepers_;
      wake_.wait(lock, [this] { return unclaimed_ > 0 || stopping_; });
      --sleepers_;
      break;
    }
  }
}

}  // namespace ascend_llm

#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <thread>
#include <vector>

namespace ascend_llm {

// Runs numbered tasks on the calling thread and its workers, for one caller at a time.
// A job ends when its tasks are done, not when every worker has reported, so a worker that has lost its
// core delays nothing unless it holds a task. Workers spin briefly between jobs and then sleep.
class ThreadPool {
 public:
  explicit ThreadPool(int threads);
  ~ThreadPool();

  int threads() const { return static_cast<int>(workers_.size()) + 1; }

  // Calls body(task, thread) for each task in [0, tasks). The body must not throw.
  template <class Body>
  void run(int64_t tasks, const Body& body) {
    if (tasks <= 1 || threads() == 1) {
      for (int64_t task = 0; task < tasks; ++task) body(task, 0);
      return;
    }
    run_job({tasks, &body, [](const void* erased, int64_t task, int thread) {
               (*static_cast<const Body*>(erased))(task, thread);
             }});
  }

 private:
  struct Job {
    int64_t tasks;
    const void* body;
    void (*call)(const void* body, int64_t task, int thread);
  };

  void run_job(Job job);
  bool run_one_task(int thread);
  void work(int thread);
  void stop();

  std::vector<std::thread> workers_;
  std::mutex mutex_;
  std::condition_variable wake_;
  std::atomic<int> sleepers_{0};
  std::atomic<bool> stopping_{false};
  alignas(64) std::atomic<int64_t> unclaimed_{0};
  Job job_{};
  alignas(64) std::atomic<int64_t> finished_{0};
};

}  // namespace ascend_llm

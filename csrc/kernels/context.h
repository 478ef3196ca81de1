#pragma once

#include <algorithm>
#include <cstdlib>
#include <memory>
#include <new>

#include "../core/tensor.h"
#include "../core/thread_pool.h"
#include "../simd/arithmetic.h"

namespace ascend_llm {

// Uninitialised working memory on cache-line borders. It only grows.
class Scratch {
 public:
  template <class T = float>
  T* reserve(int64_t rows, int64_t row_size) {
    int64_t count;
    if (__builtin_mul_overflow(rows, row_size, &count) || count > kMaxCount) throw std::bad_alloc();
    const int64_t bytes = round_up(std::max<int64_t>(count, 1) * sizeof(T), 64);
#ifdef __SANITIZE_ADDRESS__
    capacity_ = 0;  // spare capacity would hide an overrun
#endif
    if (bytes > capacity_) {
      memory_.reset();
      capacity_ = 0;
      memory_.reset(std::aligned_alloc(64, bytes));
      if (!memory_) throw std::bad_alloc();
      capacity_ = bytes;
    }
    return static_cast<T*>(memory_.get());
  }

 private:
  static constexpr int64_t kMaxCount = int64_t{1} << 48;  // past any memory, and its bytes cannot overflow

  struct Free {
    void operator()(void* memory) const { std::free(memory); }
  };
  std::unique_ptr<void, Free> memory_;
  int64_t capacity_ = 0;
};

// What a kernel runs with. One kernel at a time may use it.
struct Context {
  Context(const Arithmetic& arithmetic, int threads, bool one_stream)
      : math(arithmetic), one_stream(one_stream), pool(threads) {}

  // Calls body(row) for each row. Little work stays on this thread: waking another would cost more.
  template <class Body>
  void for_rows(int64_t rows, int64_t row_size, const Body& body) {
    constexpr int64_t kValuesPerTask = 16384;
    const int64_t batch = ceil_div(kValuesPerTask, std::max<int64_t>(row_size, 1));
    pool.run(ceil_div(rows, batch), [&](int64_t task, int) {
      for (int64_t row = task * batch; row < std::min(rows, (task + 1) * batch); ++row) body(row);
    });
  }

  const Arithmetic& math;
  const bool one_stream;  // see PanelProduct
  ThreadPool pool;
  Scratch scratch;
};

}  // namespace ascend_llm

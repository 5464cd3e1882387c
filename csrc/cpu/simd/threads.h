// Running tasks on torch's OpenMP threads, and the scratch memory they use.
#pragma once

#include <algorithm>
#include <atomic>
#include <exception>
#include <new>

#include "simd/vector.h"

namespace ff::FF_ISA {

// Uninitialised and aligned to a cache line.
template <class T = float>
class Buffer {
 public:
  explicit Buffer(Index count)
      : data_(count ? static_cast<T*>(::operator new(count * sizeof(T), kAlignment)) : nullptr) {}
  Buffer(const Buffer&) = delete;
  Buffer& operator=(const Buffer&) = delete;
  ~Buffer() { ::operator delete(data_, kAlignment); }

  operator T*() const { return data_; }

 private:
  static constexpr std::align_val_t kAlignment{kCacheLine};
  T* data_;
};

inline void zero(float* data, Index count) { std::fill_n(data, count, 0.0f); }

// Tiny probabilities make subnormal products, which cost some x86 cores a hundred cycles each.
class FlushSubnormals {
#if FF_X86_BITS
 public:
  FlushSubnormals() { _mm_setcsr(saved_ | _MM_FLUSH_ZERO_ON); }
  ~FlushSubnormals() { _mm_setcsr(saved_); }

 private:
  unsigned saved_ = _mm_getcsr();
#endif
};

// Waking other threads costs about as much as this many multiply-adds.
constexpr double kWorthThreads = 1 << 20;

inline int threads_for(double multiply_adds, int threads) {
  return multiply_adds < kWorthThreads ? 1 : threads;
}

// Each thread calls make_worker() once, for its scratch, and then worker(task) for the tasks that
// it claims. Which thread runs a task must not affect the result.
template <class MakeWorker>
void run_tasks(Index tasks, int threads, MakeWorker&& make_worker) {
  std::atomic<Index> next{0};
  // Neighbouring tasks share pages and cache lines, so they are claimed in runs. The runs shrink,
  // so that threads finish together.
  const auto claim = [&] {
    const Index run = std::max<Index>(1, (tasks - next.load()) / (4 * threads));
    const Index first = next.fetch_add(run);
    return std::pair(first, std::min(first + run, tasks));
  };
  const auto work = [&] {
    auto run = claim();
    if (run.first >= tasks) return;
    [[maybe_unused]] FlushSubnormals flush;
    auto worker = make_worker();
    for (; run.first < tasks; run = claim()) {
      for (Index task = run.first; task < run.second; ++task) worker(task);
    }
    finish_streaming();
  };
  if (threads == 1 || tasks <= 1) return work();

  std::exception_ptr failure;
  std::atomic<bool> failed{false};
  // Always the whole team: libgomp ends and restarts threads when its size changes.
#pragma omp parallel num_threads(threads)
  try {
    work();
  } catch (...) {
    if (!failed.exchange(true)) failure = std::current_exception();
  }
  if (failure) std::rethrow_exception(failure);
}

}  // namespace ff::FF_ISA

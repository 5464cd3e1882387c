// Fetching the next task's rows while this one computes.
//
// Short sequences alternate between waiting for memory and multiplying. A burst of prefetches would
// wait just the same, so the product takes one small step here after each block of sums.
#pragma once

#include "simd/elements.h"

namespace ff::FF_ISA {

class Prefetcher {
 public:
  // Starts a new queue, to be spread over the next `steps` steps.
  void restart(Index steps) {
    next_ = end_ = 0, queued_bytes_ = 0, steps_ = std::max<Index>(1, steps);
  }

  // Queues the first rows of a matrix, unless their elements are scattered.
  void add(Matrix m, Index rows, Index columns) {
    if (m.column_stride != 1 && m.row_stride == 1) m = m.transposed(), std::swap(rows, columns);
    if (!m || m.column_stride != 1 || rows <= 0 || columns <= 0 || end_ == kMostStreams) return;
    const int size = size_of(m.dtype);
    streams_[end_++] = {m.data, m.row_stride * size, columns * size, rows};
    queued_bytes_ += rows * columns * size;
    step_bytes_ = std::min(kMostStepBytes, ceil_div(queued_bytes_, steps_));
  }

  FF_INLINE void step() {
    if (next_ != end_) fetch_some();
  }

 private:
  static constexpr int kMostStreams = 10;
  static constexpr Index kMostStepBytes = 16 * kCacheLine;  // about the misses that a core can hold

  struct Stream {
    const char* row;
    Index stride, row_bytes, rows;
  };

  __attribute__((noinline)) void fetch_some() {
    Stream s = streams_[next_];
    for (Index done = 0; done < step_bytes_ && s.rows; done += s.row_bytes, --s.rows) {
      for (Index i = 0; i < s.row_bytes; i += kCacheLine) __builtin_prefetch(s.row + i, 0, 2);
      s.row += s.stride;
    }
    streams_[next_] = s;
    next_ += !s.rows;
  }

  Stream streams_[kMostStreams];
  int next_ = 0, end_ = 0;
  Index queued_bytes_ = 0, steps_ = 1, step_bytes_ = 0;
};

}  // namespace ff::FF_ISA

// What the row-wise kernels share: dealing rows to threads, and summing down the columns.
#pragma once

#include "simd/dropout.h"
#include "simd/elements.h"
#include "simd/threads.h"

namespace ff::FF_ISA {

// A row of floats, padded for whole vectors and whole dropout blocks.
class RowBuffer : public Buffer<> {
 public:
  explicit RowBuffer(Index width) : Buffer<>(round_up(width, DropoutMask::kRowBlock)) {}

  // A parameter vector as floats, or `absent` throughout if there is none.
  RowBuffer(const Tensor& vector, Index width, float absent) : RowBuffer(width) {
    if (vector) {
      read_row(Matrix(vector).transposed(), width, *this);
    } else {
      std::fill_n(static_cast<float*>(*this), round_up(width, kLanes), absent);
    }
  }
};

// The split depends on the thread count alone, so sums over its tasks repeat.
struct RowTasks {
  Index rows, count;
  int threads;

  RowTasks(Index rows, Index width, int all_threads)
      : rows(rows), threads(threads_for(32.0 * rows * width, all_threads)) {
    count = threads == 1 ? 1 : std::min<Index>(rows, 4 * threads);
  }
  Index first_row(Index task) const { return rows * task / count; }

  // make_worker() gives a function of a row's number.
  template <class MakeWorker>
  void for_each_row(MakeWorker&& make_worker) const {
    run_tasks(count, threads, [&] {
      return [&, worker = make_worker()](Index task) mutable {
        for (Index row = first_row(task); row < first_row(task + 1); ++row) worker(row);
      };
    });
  }
};

// `vectors` sums down the columns, one after another, each padded to whole vectors.
class ColumnSums {
 public:
  ColumnSums(const RowTasks& tasks, Index width, int vectors)
      : tasks_(tasks),
        width_(width),
        floats_(vectors * stride()),
        task_sums_(tasks.count * floats_) {}

  Index stride() const { return round_up(width_, kLineFloats); }

  // make_worker() gives a function of a row's number and of the sums that it should add to.
  template <class MakeWorker>
  void for_each_row(MakeWorker&& make_worker) {
    run_tasks(tasks_.count, tasks_.threads, [&] {
      return [&, worker = make_worker(), recent = Buffer<>(floats_)](Index task) mutable {
        float* sums = task_sums_ + task * floats_;
        zero(sums, floats_);
        const Index end = tasks_.first_row(task + 1);
        for (Index first = tasks_.first_row(task); first < end; first += kRecentRows) {
          zero(recent, floats_);
          for (Index row = first; row < std::min(first + kRecentRows, end); ++row) {
            worker(row, recent);
          }
          for (Index i = 0; i < floats_; i += kLanes) {
            store(sums + i, load(sums + i) + load(recent + i));
          }
        }
      };
    });
  }

  void write(int vector, const Tensor& target) const {
    if (!target) return;
    for_each_vector(width_, [&](Index i, int count) FF_LAMBDA {
      Vec sum = {};
      for (Index task = 0; task < tasks_.count; ++task) {
        sum += load(task_sums_ + task * floats_ + vector * stride() + i);
      }
      row_of(target).store(i, count, sum);
    });
  }

 private:
  static constexpr Index kRecentRows = 128;  // summing in two stages keeps the error small

  const RowTasks& tasks_;
  const Index width_, floats_;
  const Buffer<> task_sums_;
};

}  // namespace ff::FF_ISA

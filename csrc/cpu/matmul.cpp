// A large matrix product with fp32 arithmetic, in any of the three dtypes and any orientation.
//
// A task is a rectangle of the output. For each slab of the summed axis it packs blocks of B that
// fit the second-level cache. Six rows of A at a time run across the block while the next six are
// fetched, so A is packed beforehand only if its rows are not contiguous.
#include <cmath>
#include <vector>

#include "kernels.h"
#include "packing.h"
#include "threads.h"

namespace ff::FF_ISA {
namespace {

constexpr Index kSlabDepth = 384;
constexpr Index kSlabStride = padded_stride(kSlabDepth);
constexpr Index kPackedColumns = kLanes == 16 ? 256 : 128;  // of B: half of a typical L2
constexpr Index kMostTaskRows = 1056, kMostTaskColumns = 2048;
static_assert(kSlabDepth % kLanes == 0 && kPackedColumns % kBlockColumns == 0);

// B as panels of [depth][kBlockColumns], each read from end to end by one block of sums.
struct Panels {
  static constexpr Index kFloats = kSlabDepth * kBlockColumns + 16;  // staggered across cache sets
  float* words;

  FF_INLINE float* operator()(std::size_t depth, std::size_t column) const {
    return words + column / kBlockColumns * kFloats + depth * kBlockColumns +
           column % kBlockColumns;
  }
};

// Contiguous rows of floats, a cache line from each of eight rows in turn. One row of a block is
// too short to keep enough misses in flight, and is scattered over all the panels.
void pack_lines(Matrix source, Index rows, Index columns, Panels target) {
  const float* floats = reinterpret_cast<float*>(source.data);
  for (Index first = 0; first < rows; first += 8) {
    for (Index column = 0; column < columns; column += kLineFloats) {
      for (Index row = first; row < std::min(first + 8, rows); ++row) {
        unroll<kLineFloats / kLanes>([&](auto i) FF_LAMBDA {
          const Index at = column + i * kLanes;
          store(target(row, at), load(floats + row * source.row_stride + at));
        });
      }
    }
  }
}

// Packs [rows, columns] along whichever axis is contiguous in memory.
template <class Target>
void pack_either_way(Matrix source, Index rows, Index columns, Target target) {
  if (source.row_stride == 1 && source.column_stride != 1) {
    pack_transposed<FloatMath, Sum::kOverRows>(source.transposed(), columns, rows, target);
  } else {
    pack<FloatMath, Sum::kOverRows>(source, rows, columns, target);
  }
}

// C = addend + A·B. The addend is C itself, or one row for all: the bias, or zeros.
struct AddTo {
  float* c;
  Index stride;
  const float* addend;
  Index addend_stride;

  FF_INLINE void operator()(Index row, Index column, Vec sum) const {
    store(c + row * stride + column, load(addend + row * addend_stride + column) + sum);
  }
  AddTo from(Index row, Index column) const {
    return {c + row * stride + column, stride, addend + row * addend_stride + column,
            addend_stride};
  }
};

// Each block of sums also fetches two of the six rows at `next`.
template <int Rows>
__attribute__((noinline)) void multiply_across(RowMajor a, const Matrix& next, Panels b,
                                               Index columns, Index depth, AddTo finish) {
  for (Index column = 0; column < columns; column += kBlockColumns) {
    const AddTo block = finish.from(0, column);
    unroll<Rows * ceil_div(kBlockColumns, kLineFloats)>([&](auto i) FF_LAMBDA {
      __builtin_prefetch(block.c + i % Rows * block.stride + i / Rows * kLineFloats, 1);
    });
    const Index pair = 2 * (column / kBlockColumns) % kBlockRows;
    multiply_block<FloatMath, Rows, kBlockVectors>(
        {a.words, a.stride, 1}, {b(0, column), kBlockColumns}, depth, 0, 0, block,
        next.from(pair).data, next.from(pair + 1).data);
  }
}

bool has_contiguous_rows(const Tensor& t) { return t.stride[1] == 1; }

// Rows that lie a multiple of 4 KB apart compete for the same sets of the first-level cache.
bool is_usable_in_place(Matrix a) { return a.dtype == DType::kFloat32 && a.row_stride % 1024; }

struct Rectangle {
  Index row, rows, column, columns;

  Index area() const { return rows * columns; }
};

// The first rectangle of the cut with the least packing, among those that give every thread the
// same number of tasks.
Rectangle choose_grid(Index rows, Index columns, int threads) {
  const Index fewest_down = ceil_div(rows, kMostTaskRows);
  const Index fewest_across = ceil_div(columns, kMostTaskColumns);
  constexpr double kPackingCost = kLanes;  // multiply-adds per element packed
  Rectangle best = {};
  double least = HUGE_VAL;
  for (Index down = fewest_down; down < fewest_down + threads; ++down) {
    for (Index across = fewest_across; across < fewest_across + threads; ++across) {
      const Rectangle cell = {0, round_up(ceil_div(rows, down), kBlockRows), 0,
                              round_up(ceil_div(columns, across), kBlockColumns)};
      const double cost = ceil_div(down * across, threads) *
                          (cell.area() + kPackingCost * (cell.rows + cell.columns));
      if (cost < least) least = cost, best = cell;
    }
  }
  return best;
}

// Rectangles that shrink towards the end, so that a slow thread does not keep the others waiting.
// The cut does not change the order of any sum.
class Tasks {
 public:
  Tasks(const MatmulProblem& p, Rectangle cell, int threads)
      : threads_(threads),
        shrinks_(threads > 1 && has_contiguous_rows(p.a)),  // or each half would pack A again
        depth_(p.a.size[1]),
        area_left_(p.a.size[0] * p.b.size[1]) {
    const Index rows = p.a.size[0], columns = p.b.size[1];
    for (Index column = 0; column < columns; column += cell.columns) {
      for (Index row = 0; row < rows; row += cell.rows) {
        add({row, std::min(cell.rows, rows - row), column,
             std::min(cell.columns, columns - column)});
      }
    }
  }

  Index count() const { return list_.size(); }
  Rectangle operator[](Index task) const { return list_[task]; }

 private:
  static constexpr Index kFewestRows = 192, kFewestColumns = 4 * kBlockColumns;

  void add(Rectangle r) {
    const bool is_large = shrinks_ && 3 * threads_ * r.area() > 2 * area_left_ &&
                          r.area() * depth_ > 4 * kWorthThreads;
    if (is_large && r.columns >= 2 * kFewestColumns) {
      const Index step = r.columns > kPackedColumns ? kPackedColumns : kBlockColumns;
      const Index half = round_up(r.columns / 2, step);
      add({r.row, r.rows, r.column, half}), add({r.row, r.rows, r.column + half, r.columns - half});
    } else if (is_large && r.rows >= 2 * kFewestRows) {
      const Index half = round_up(r.rows / 2, kBlockRows);
      add({r.row, half, r.column, r.columns});
      add({r.row + half, r.rows - half, r.column, r.columns});
    } else {
      list_.push_back(r), area_left_ -= r.area();
    }
  }

  const int threads_;
  const bool shrinks_;
  const Index depth_;
  Index area_left_;
  std::vector<Rectangle> list_;
};

class Worker {
 public:
  Worker(const MatmulProblem& p, const Tensor& out, Rectangle largest)
      : p_(p),
        out_(out),
        // Sums are formed in the output itself where whole blocks of floats fit it.
        direct_(out.dtype == DType::kFloat32),
        sums_stride_(padded_stride(direct_ ? kBlockColumns : largest.columns)),
        a_(has_contiguous_rows(p.a) ? 0 : round_up(largest.rows, kLanes) * kSlabStride),
        b_(kPackedColumns / kBlockColumns * Panels::kFloats),
        bias_(largest.columns),
        sums_(!direct_ || out.size[1] % kBlockColumns ? largest.rows * sums_stride_ : 0) {}

  void run(Rectangle task) {
    const Index row = task.row, rows = task.rows, column = task.column, columns = task.columns;
    const Matrix out = out_.from(row, column);
    const Index direct = direct_ ? columns / kBlockColumns * kBlockColumns : 0;
    zero(bias_, round_up(columns, kBlockColumns));
    if (p_.bias) read_row(Matrix(p_.bias).transposed().from(0, column), columns, bias_);
    if (p_.accumulate && direct < columns) {
      zero(sums_, rows * sums_stride_);
      pack<FloatMath, Sum::kOverRows>(out.from(0, direct), rows, columns - direct,
                                      {sums_, sums_stride_});
    }

    const Index total_depth = p_.a.size[1], slabs = ceil_div(total_depth, kSlabDepth);
    const Index slab_depth = round_up(ceil_div(total_depth, slabs), kLanes);
    for (Index k = 0; k < total_depth; k += slab_depth) {
      const Index depth = std::min(slab_depth, total_depth - k);
      Matrix a = Matrix(p_.a).from(row, k);
      if (a_) pack_either_way(a, rows, depth, RowMajor{a_, kSlabStride}), a = {a_, kSlabStride};
      const auto across = [&](Index first, Index end, float* c, Index stride) {
        const bool starts = k == 0 && !p_.accumulate;
        const AddTo finish = {c, stride, starts ? bias_ + first : c, starts ? 0 : stride};
        for (Index j = first; j < end; j += kPackedColumns) {
          multiply_slab(a, Matrix(p_.b).from(k, column + j), rows,
                        std::min(kPackedColumns, end - j), depth, finish.from(0, j - first));
        }
      };
      across(0, direct, reinterpret_cast<float*>(out.data), out.row_stride);
      across(direct, columns, sums_, sums_stride_);
    }
    if (direct < columns) {
      write_rows(sums_, sums_stride_, rows, columns - direct, 1, out.from(0, direct));
    }
  }

 private:
  void multiply_slab(Matrix a, Matrix b, Index rows, Index columns, Index depth, AddTo finish) {
    const Panels panels = {b_};
    if (columns % kBlockColumns) {
      zero(panels(0, columns - columns % kBlockColumns), Panels::kFloats);
    }
    if (b.dtype == DType::kFloat32 && b.column_stride == 1 && columns % kLineFloats == 0) {
      pack_lines(b, depth, columns, panels);
    } else {
      pack_either_way(b, depth, columns, panels);
    }
    constexpr decltype(&multiply_across<1>) kByRows[] = {multiply_across<1>, multiply_across<2>,
                                                         multiply_across<3>, multiply_across<4>,
                                                         multiply_across<5>, multiply_across<6>};
    static_assert(kBlockRows == 6);
    for (Index row = 0; row < rows; row += kBlockRows) {
      const Index count = std::min<Index>(kBlockRows, rows - row);
      RowMajor left = {reinterpret_cast<float*>(a.from(row).data), a.row_stride};
      if (!is_usable_in_place(a)) {
        left = {copied_rows_, kSlabStride};
        pack<FloatMath, Sum::kOverRows>(a.from(row), count, depth, left);
      }
      const Matrix next = a.from(row + 2 * kBlockRows <= rows ? row + kBlockRows : 0);
      kByRows[count - 1](left, next, panels, columns, depth, finish.from(row, 0));
    }
  }

  const MatmulProblem& p_;
  const Matrix out_;
  const bool direct_;
  const Index sums_stride_;
  Buffer<> a_, b_, bias_, sums_;
  alignas(kCacheLine) float copied_rows_[kBlockRows * kSlabStride];
};

}  // namespace

// No size may be zero.
void matmul(const MatmulProblem& p, const Tensor& out, int threads) {
  const Index rows = out.size[0], columns = out.size[1];
  threads = threads_for(double(rows + kLanes) * columns * p.a.size[1], threads);
  const Rectangle cell = choose_grid(rows, columns, threads);
  const Tasks tasks(p, cell, threads);
  run_tasks(tasks.count(), threads, [&] {
    return [&, worker = Worker(p, out, cell)](Index task) mutable { worker.run(tasks[task]); };
  });
}

}  // namespace ff::FF_ISA

// A large matrix product with fp32 sums, in any of the three dtypes and any orientation.
//
// A task is a rectangle of the output. For each slab of the summed axis it packs blocks of B that
// fit the second-level cache. Six rows of A at a time run across the block while the next six are
// fetched, so A is packed beforehand only if its rows are not contiguous.
#include <cmath>
#include <vector>

#include "kernels.h"
#include "matmul/packing.h"
#include "simd/threads.h"

#if defined(FF_AMX)
#include "amx/product.h"
#endif

namespace ff::FF_ISA {
namespace {

constexpr Index kSlabDepth = 384;  // in words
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

// Contiguous rows, a cache line of words from each of eight rows in turn. One row of a block is
// too short to keep enough misses in flight, and is scattered over all the panels.
template <class Math>
void pack_lines(Matrix source, Index rows, Index columns, Panels target) {
  with_words<Math, Sum::kOverRows>(source, rows, columns, [&](const auto reader) FF_LAMBDA {
    const Index plain = reader.plain_rows();
    for (Index first = 0; first < plain; first += 8) {
      for (Index column = 0; column < columns; column += kLineFloats) {
        for (Index row = first; row < std::min(first + 8, plain); ++row) {
          unroll<kLineFloats / kLanes>([&](auto i) FF_LAMBDA {
            const Index at = column + i * kLanes;
            store(target(row, at), reader.template words<true>(row, at));
          });
        }
      }
    }
    if (plain == reader.word_rows()) return;
    for (Index column = 0; column < columns; column += kLanes) {
      store(target(plain, column), reader.template words<false>(plain, column));
    }
  });
}

// Packs [rows, columns] along whichever axis is contiguous in memory.
template <class Math, Sum Axis, class Target>
void pack_either_way(Matrix source, Index rows, Index columns, Target target) {
  constexpr Sum kOther = Axis == Sum::kOverRows ? Sum::kOverColumns : Sum::kOverRows;
  if (source.row_stride == 1 && source.column_stride != 1) {
    pack_transposed<Math, kOther>(source.transposed(), columns, rows, target);
  } else {
    pack<Math, Axis>(source, rows, columns, target);
  }
}

// C = addend + A·B. The addend is the sum so far, or one row for all: the bias, or zeros.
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
template <class Math, int Rows>
__attribute__((noinline)) void multiply_across(RowMajor a, const Matrix& next, Panels b,
                                               Index columns, Index words, AddTo finish,
                                               Prefetcher& ahead) {
  for (Index column = 0; column < columns; column += kBlockColumns) {
    ahead.step();
    const AddTo block = finish.from(0, column);
    unroll<Rows * ceil_div(kBlockColumns, kLineFloats)>([&](auto i) FF_LAMBDA {
      const Index row = i % Rows, line = i / Rows * kLineFloats;
      __builtin_prefetch(block.c + row * block.stride + line, 1);
      __builtin_prefetch(block.addend + row * block.addend_stride + line);
    });
    const Index pair = 2 * (column / kBlockColumns) % kBlockRows;
    multiply_block<Math, Rows, kBlockVectors>({a.words, a.stride, 1}, {b(0, column), kBlockColumns},
                                              words, 0, 0, block, next.from(pair).data,
                                              next.from(pair + 1).data);
  }
}

// How a strip of A's rows, which stays in the first-level cache, runs across the panels.
template <class M>
struct VectorStrips {
  using Math = M;
  static constexpr Index kRows = kBlockRows, kMostWords = kSlabDepth;
  static constexpr Index kDepthStep = Math::kDepth;  // rows read in place must end on one
  Prefetcher ahead;

  // `next` has the rows of the following strip.
  void multiply(RowMajor a, Index rows, Matrix next, Panels b, Index columns, Index depth,
                AddTo finish) {
    constexpr decltype(&multiply_across<Math, 1>) kByRows[] = {
        multiply_across<Math, 1>, multiply_across<Math, 2>, multiply_across<Math, 3>,
        multiply_across<Math, 4>, multiply_across<Math, 5>, multiply_across<Math, 6>};
    static_assert(kRows == 6);
    kByRows[rows - 1](a, next, b, columns, ceil_div(depth, Math::kDepth), finish, ahead);
  }
};

#if defined(FF_AMX)
struct AmxStrips {
  using Math = PairMath;
  static constexpr Index kRows = amx::kBlockSide, kMostWords = 256;  // 32 KB of a cache of 48
  static constexpr Index kDepthStep = amx::kSide * Math::kDepth;
  amx::Lease lease;
  Prefetcher ahead;

  void multiply(RowMajor a, Index rows, Matrix, Panels b, Index columns, Index depth,
                AddTo finish) {
    const Index words = ceil_div(depth, Math::kDepth);
    for (Index column = 0; column < columns; column += amx::kBlockSide) {
      const AddTo to = finish.from(0, column);
      const amx::Product block = {{a.words, a.stride},
                                  {b(0, column), kBlockColumns},
                                  {to.addend, to.addend_stride},
                                  {to.c, to.stride},
                                  rows,
                                  columns - column,
                                  words};
      amx::multiply_block<true>(block, 0, 0, ahead);
    }
  }
};
#endif

bool has_contiguous_rows(const Tensor& t) { return t.stride[1] == 1; }

// The rows must consist of whole words. Those that lie a multiple of 4 KB apart compete for the
// same sets of the first-level cache.
template <class Strips>
bool is_usable_in_place(Matrix a, Index depth) {
  const Index bytes_apart = a.row_stride * size_of(a.dtype);
  return size_of(a.dtype) * Strips::Math::kDepth == sizeof(float) &&
         depth % Strips::kDepthStep == 0 &&
         (reinterpret_cast<std::uintptr_t>(a.data) | bytes_apart) % sizeof(float) == 0 &&
         bytes_apart % 4096;
}

struct Rectangle {
  Index row, rows, column, columns;

  Index area() const { return rows * columns; }
};

// The first rectangle of the cut with the least packing, among those that give every thread the
// same number of tasks.
Rectangle choose_grid(Index rows, Index columns, Index strip_rows, int threads) {
  const Index fewest_down = ceil_div(rows, kMostTaskRows);
  const Index fewest_across = ceil_div(columns, kMostTaskColumns);
  constexpr double kPackingCost = kLanes;  // multiply-adds per element packed
  Rectangle best = {};
  double least = HUGE_VAL;
  for (Index down = fewest_down; down < fewest_down + threads; ++down) {
    for (Index across = fewest_across; across < fewest_across + threads; ++across) {
      const Rectangle cell = {0, round_up(ceil_div(rows, down), strip_rows), 0,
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
  Tasks(const MatmulProblem& p, Rectangle cell, Index strip_rows, int threads)
      : threads_(threads),
        strip_rows_(strip_rows),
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
      const Index half = round_up(r.rows / 2, strip_rows_);
      add({r.row, half, r.column, r.columns});
      add({r.row + half, r.rows - half, r.column, r.columns});
    } else {
      list_.push_back(r), area_left_ -= r.area();
    }
  }

  const int threads_;
  const Index strip_rows_;
  const bool shrinks_;
  const Index depth_;
  Index area_left_;
  std::vector<Rectangle> list_;
};

template <class Strips>
class Worker {
  using Math = typename Strips::Math;
  static constexpr Index kRows = Strips::kRows;

 public:
  Worker(const MatmulProblem& p, const Tensor& out, Rectangle largest)
      : p_(p),
        out_(out),
        slabs_(ceil_div(p.a.size[1], Strips::kMostWords * Math::kDepth)),
        // Sums are formed in the output itself where whole blocks of floats fit it.
        direct_(out.dtype == DType::kFloat32),
        sums_stride_(padded_stride(direct_ ? kBlockColumns : largest.columns)),
        a_(has_contiguous_rows(p.a) ? 0 : round_up(largest.rows, kLanes) * kSlabStride),
        b_(kPackedColumns / kBlockColumns * Panels::kFloats),
        bias_(largest.columns),
        sums_(needs_sums() ? largest.rows * sums_stride_ : 0) {}

  void run(Rectangle task) {
    const Index row = task.row, rows = task.rows, column = task.column, columns = task.columns;
    const Matrix out = out_.from(row, column), b = Matrix(p_.b).from(0, column);
    const Index direct = direct_ ? columns / kBlockColumns * kBlockColumns : 0;
    zero(bias_, round_up(columns, kBlockColumns));
    if (p_.bias) read_row(Matrix(p_.bias).transposed().from(0, column), columns, bias_);
    if (p_.accumulate && direct < columns) {
      zero(sums_, rows * sums_stride_);
      pack<FloatMath, Sum::kOverRows>(out.from(0, direct), rows, columns - direct,
                                      {sums_, sums_stride_});
    }

    const Index total_depth = p_.a.size[1];
    const Index slab_depth = round_up(ceil_div(total_depth, slabs_), kLanes * Math::kDepth);
    for (Index k = 0; k < total_depth; k += slab_depth) {
      const Index depth = std::min(slab_depth, total_depth - k);
      const bool starts = k == 0 && !p_.accumulate, ends = k + depth == total_depth;
      Matrix a = Matrix(p_.a).from(row, k);
      if (a_) {
        pack_either_way<Math, Sum::kOverColumns>(a, rows, depth, RowMajor{a_, kSlabStride});
        a = {a_, kSlabStride};
      }
      const auto across = [&](Index first, Index end, RowMajor sums, Matrix result) {
        for (Index j = first; j < end; j += kPackedColumns) {
          const Index width = std::min(kPackedColumns, end - j);
          float* const c = sums.words ? sums(0, j - first) : nullptr;
          pack_panels(b.from(k, j), depth, width);
          // Weights come from main memory, so the next block of B is fetched during this one.
          const bool wraps = j + width == columns;
          const Index next_k = wraps ? k + depth : k, next_j = wraps ? 0 : j + width;
          strips_.ahead.restart(rows / kRows * (width / kBlockColumns));
          strips_.ahead.add(b.from(next_k, next_j), std::min(depth, total_depth - next_k),
                            std::min(kPackedColumns, columns - next_j));
          multiply_slab(a, rows, width, depth,
                        {c, sums.stride, starts ? bias_ + j : c, starts ? 0 : sums.stride},
                        result.from(0, j));
        }
      };
      across(0, direct, {reinterpret_cast<float*>(out.data), out.row_stride}, {});
      across(direct, columns, {sums_, sums_stride_}, ends ? out : Matrix());
    }
  }

 private:
  bool needs_sums() const {
    return (slabs_ > 1 || p_.accumulate) && (!direct_ || p_.b.size[1] % kBlockColumns);
  }

  void pack_panels(Matrix b, Index depth, Index columns) {
    const Panels panels = {b_};
    if (columns % kBlockColumns) {
      zero(panels(0, columns - columns % kBlockColumns), Panels::kFloats);
    }
    if (b.column_stride == 1 && columns % kLineFloats == 0) {
      pack_lines<Math>(b, depth, columns, panels);
    } else {
      pack_either_way<Math, Sum::kOverRows>(b, depth, columns, panels);
    }
  }

  // With a `result`, the sums are final. They go there instead, by way of a strip in the cache.
  void multiply_slab(Matrix a, Index rows, Index columns, Index depth, AddTo sums, Matrix result) {
    const bool in_place = a_ || is_usable_in_place<Strips>(a, depth);
    for (Index row = 0; row < rows; row += kRows) {
      const Index count = std::min(kRows, rows - row);
      RowMajor left = {copied_rows_, kSlabStride};
      if (in_place) {
        left = {reinterpret_cast<float*>(a.from(row).data),
                a.row_stride * size_of(a.dtype) / Index{sizeof(float)}};
      } else {
        pack<Math, Sum::kOverColumns>(a.from(row), count, depth, left);
      }
      const AddTo finish = result
                               ? AddTo{strip_, kStripStride, sums.addend + row * sums.addend_stride,
                                       sums.addend_stride}
                               : sums.from(row, 0);
      const Matrix next = a.from(row + 2 * kRows <= rows ? row + kRows : 0);
      strips_.multiply(left, count, next, {b_}, columns, depth, finish);
      if (result) write_rows(strip_, kStripStride, count, columns, 1, result.from(row));
    }
  }

  static constexpr Index kStripStride = padded_stride(kPackedColumns);

  const MatmulProblem& p_;
  const Matrix out_;
  const Index slabs_;
  const bool direct_;
  const Index sums_stride_;
  Strips strips_;
  Buffer<> a_, b_, bias_, sums_;
  alignas(kCacheLine) float copied_rows_[kRows * kSlabStride], strip_[kRows * kStripStride];
};

template <class Strips>
void run_rectangles(const MatmulProblem& p, const Tensor& out, int threads) {
  const Rectangle cell = choose_grid(out.size[0], out.size[1], Strips::kRows, threads);
  const Tasks tasks(p, cell, Strips::kRows, threads);
  run_tasks(tasks.count(), threads, [&] {
    return
        [&, worker = Worker<Strips>(p, out, cell)](Index task) mutable { worker.run(tasks[task]); };
  });
}

}  // namespace

// No size may be zero. If A is bf16 and the CPU multiplies pairs, B is rounded to bf16 too.
void matmul(const MatmulProblem& p, const Tensor& out, int threads) {
  const Index rows = out.size[0], columns = out.size[1];
  threads = threads_for(double(rows + kLanes) * columns * p.a.size[1], threads);
  if (has_few_rows(p, out)) return matmul_few_rows(p, out, threads);
#if defined(FF_AMX)
  if (p.amx && p.a.dtype == DType::kBFloat16) return run_rectangles<AmxStrips>(p, out, threads);
#endif
  with_math(p.a.dtype,
            [&](auto math) { run_rectangles<VectorStrips<decltype(math)>>(p, out, threads); });
}

}  // namespace ff::FF_ISA

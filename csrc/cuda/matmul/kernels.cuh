// A·B for fp16 matrices, on the P100's double-rate `half2` arithmetic.
//
// A block takes 128 x 128 results and a thread 8 x 8. Terms are summed in fp16 chains, and each
// chain is then folded into fp32. A block whose sums cannot be trusted does them again in fp32.
// The grid is [tiles across, tiles down, splits of the depth].
#pragma once

#include "common/block.cuh"
#include "matmul/epilogue.cuh"
#include "matmul/sums.cuh"

namespace ff {

struct MatmulParams {
  matmul::Operand a, b;
  matmul::Output out;  // each split has its own `rows` of it
  u32 depth;
  u32 split_depth;  // a multiple of 64
  u32 chain;        // its terms: 64, 32 or 16, or 0 for fp32 throughout
};

namespace matmul {

union Shared {
  Slabs<> slabs[2];
  float4 finished[kRun / 2][2][kThreads];  // half of each thread's rows
};

FF_DEVICE u32 first_row() { return blockIdx.y * kTile; }
FF_DEVICE u32 first_column() { return blockIdx.x * kTile; }

FF_DEVICE u32 first_depth(const MatmulParams& p) { return blockIdx.z * p.split_depth; }
FF_DEVICE int own_terms(const MatmulParams& p) {
  return min(p.split_depth, p.depth - first_depth(p));
}

// The main loop, for as many whole chains as there are terms. Gives the terms that are left.
//
// One slab is multiplied while the next arrives in the other buffer: first A's part and then B's,
// since there are registers for only one.
template <typename A, typename B, int kChain>
FF_DEVICE int add_chains(const MatmulParams& p, Sums& sums) {
  constexpr int kSlabs = kChain / kSlabDepth;
  static_assert(kSlabs % 2 == 0, "a chain ends in the buffer that it began with");
  int left = own_terms(p);
  if (left < kChain) return left;
  auto& slabs = shared_memory<Shared>().slabs;
  A a(p.a, first_row(), p.out.rows, first_depth(p));
  B b(p.b, first_column(), p.out.columns, first_depth(p));
  Run piece = b.fetch();
  A::commit(a.fetch(), slabs[0].a);
  B::commit(piece, slabs[0].b);
  __syncthreads();

#pragma unroll 1
  do {
    left -= kChain;
    Chain chain;
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
      auto& now = slabs[slab % 2];
      auto& next = slabs[1 - slab % 2];
      const bool has_next = slab < kSlabs - 1 || left >= kChain;
      a.advance(), b.advance();
      if (has_next) piece = a.fetch();
      chain.extend<A, 0, kSlabDepth / 2>(now);
      A::commit(piece, next.a);
      if (has_next) piece = b.fetch();
      chain.extend<A, kSlabDepth / 2, kSlabDepth - 2>(now);
      B::commit(piece, next.b);
      chain.extend<A, kSlabDepth - 2, kSlabDepth>(now);  // while the stores land
      __syncthreads();
    }
    chain.fold_into(sums);
  } while (left >= kChain);
  return left;
}

// The block's last terms, however many: in fp32, or with a chain for each slab. Gives 0.
template <typename A, typename B, bool kInFp32>
FF_DEVICE int add_slabs(const MatmulParams& p, Sums& sums, int left) {
  auto& slabs = shared_memory<Shared>().slabs[0];
  const u32 begin = first_depth(p) + own_terms(p) - left;
  A a(p.a, first_row(), p.out.rows, begin);
  B b(p.b, first_column(), p.out.columns, begin);
#pragma unroll 1
  for (; left > 0; left -= kSlabDepth, a.advance(), b.advance()) {
    const Run of_a = A::depth() < left ? a.fetch() : Run{};
    const Run of_b = B::depth() < left ? b.fetch() : Run{};
    A::commit(of_a, slabs.a);
    B::commit(of_b, slabs.b);
    __syncthreads();
    if constexpr (kInFp32) {
      add_widened<A>(sums, slabs);
    } else {
      Chain chain;
      chain.extend<A, 0, kSlabDepth>(slabs);
      chain.fold_into(sums);
    }
    __syncthreads();
  }
  return 0;
}

// Whether the block's chains overflowed, which no later term undoes, or all its sums have one sign.
// A common part then outweighs the rest, and its rounding errors may add up instead of cancelling.
FF_DEVICE bool is_doubtful(const Sums& sums) {
  float total = 0, below = 0, above = 0;
  FF_EACH_SUM(i, j) {
    total += sums[i][j];
    below = fmaxf(below, -sums[i][j]);
    above = fmaxf(above, sums[i][j]);
  }
  const bool overflowed = __syncthreads_or(!(fabsf(total) <= kFloatMax));
  const bool some_below = __syncthreads_or(below > 0), some_above = __syncthreads_or(above > 0);
  return overflowed || some_below != some_above;
}

// Shared memory lets a loop index the sums, so that `finish` is not compiled for each row.
template <typename... Activations>
FF_DEVICE void write(const Output& out, const Sums& sums) {
  auto& finished = shared_memory<Shared>().finished;
  const u32 row = first_row() + own_row(), column = first_column() + own_column();
  if (column >= out.columns) return;
#pragma unroll
  for (int first = 0; first < kRun; first += kRun / 2) {
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      store_floats<4>(&finished[i / 2][i % 2][threadIdx.x].x, sums[first + i / 2] + i % 2 * 4);
    }
#pragma unroll 1
    for (int i = 0; i < kRun / 2 && row + first + i < out.rows; ++i) {
      float values[kRun];
      load_floats<4>(values, &finished[i][0][threadIdx.x].x);
      load_floats<4>(values + 4, &finished[i][1][threadIdx.x].x);
      finish<Activations...>(out, blockIdx.z * out.rows + row + first + i, column, values);
    }
  }
}

}  // namespace matmul

// A and B are the operands' readers.
template <typename A, typename B, typename... Activations>
FF_DEVICE void multiply(const MatmulParams& p) {
  using namespace matmul;
  Sums sums = {};
  int left = p.chain == 64   ? add_chains<A, B, 64>(p, sums)
             : p.chain == 32 ? add_chains<A, B, 32>(p, sums)
             : p.chain == 16 ? add_slabs<A, B, false>(p, sums, own_terms(p))
                             : own_terms(p);
  if (is_doubtful(sums)) {
    FF_EACH_SUM(i, j) sums[i][j] = 0;
    left = own_terms(p);
  }
  add_slabs<A, B, true>(p, sums, left);
  write<Activations...>(p.out, sums);
}

struct AddSplitsParams {
  matmul::Output out;
  const float* partial;  // [splits, rows, columns rounded up to runs]
  u32 splits;
};

// In a fixed order, so that results repeat bit for bit. A thread takes a run.
template <typename... Activations>
FF_DEVICE void add_splits(const AddSplitsParams& p) {
  using namespace matmul;
  const u32 across = ceil_div<u32>(p.out.columns, kRun), runs = p.out.rows * across;
  const u32 run = blockIdx.x * kThreads + threadIdx.x;
  if (run >= runs) return;
  float values[kRun] = {};
#pragma unroll 4
  for (u32 split = 0; split < p.splits; ++split) {
    Columns{kRun, true}.add(values, p.partial + (i64{split} * runs + run) * kRun);
  }
  finish<Activations...>(p.out, run / across, run % across * kRun, values);
}

}  // namespace ff

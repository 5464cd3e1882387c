// A thread's 8 x 8 sums, and the two ways to add a slab's terms to them.
#pragma once

#include "matmul/operand.cuh"

#define FF_EACH_SUM(i, j) \
  _Pragma("unroll") for (int i = 0; i < kRun; ++i) _Pragma("unroll") for (int j = 0; j < kRun; ++j)

namespace ff::matmul {

using Sums = float[kRun][kRun];

template <typename Shared = Slab>
struct Slabs {
  Shared a, b;
};

// A warp has 32 rows and 64 columns. Lanes i and i ^ 2 share their rows, and i and i ^ 1 their
// columns, which lets the card serve a 16-byte load for half a warp at once.
FF_DEVICE u32 own_row() {
  return (threadIdx.x / 64 * 4 + threadIdx.x / 16 % 2 * 2 + threadIdx.x % 2) * kRun;
}
FF_DEVICE u32 own_column() { return (threadIdx.x / 32 % 2 * 8 + threadIdx.x / 2 % 8) * kRun; }

// The thread's elements at one depth. `A` is the reader that left A's.
template <typename A>
struct Terms {
  static constexpr int kSpread = A::kSpread;
  Vector<Half, kSpread * kRun> a;  // the compiler loads it once for both depths of a pair
  Run b;
  int first;

  template <typename Shared>
  FF_DEVICE Terms(Slabs<Shared>& slabs, u32 group, int depth)
      : a(decltype(a)::load(slabs.a.at(group, depth - depth % kSpread, kSpread * own_row()))),
        b(Run::load(slabs.b.at(group, depth, own_column()))),
        first(depth % kSpread) {}

  FF_DEVICE u32 word(int row) const { return a.words[(kSpread * row + first) / 2]; }
  FF_DEVICE bool is_high(int row) const { return (kSpread * row + first) % 2; }
};

// Sums in fp16, two to a register. Each term is rounded into them, so they must stay short.
struct Chain {
  Run rows[kRun] = {};

  // Adds the terms at depths [kBegin, kEnd): 16 HFMA2 for each load.
  template <typename A, int kBegin, int kEnd, typename Shared>
  FF_DEVICE void extend(Slabs<Shared>& slabs) {
#pragma unroll
    for (int depth = kBegin; depth < kEnd; ++depth) {
      const Terms<A> terms(slabs, depth / 4, depth % 4);
#pragma unroll
      for (int i = 0; i < kRun; ++i) {
        ptx::fma_half2(rows[i].words, terms.word(i), terms.is_high(i), terms.b.words);
      }
    }
  }

  FF_DEVICE void fold_into(Sums& sums) const {
    Sums widened;
#pragma unroll
    for (int i = 0; i < kRun; ++i) rows[i].to_floats(widened[i]);
    FF_EACH_SUM(i, j) sums[i][j] += widened[i][j];
  }
};

template <typename A>
FF_DEVICE void add_widened(Sums& sums, Slabs<>& slabs) {
#pragma unroll 1
  for (int group = 0; group < kSlabDepth / 4; ++group) {
#pragma unroll
    for (int depth = 0; depth < 4; ++depth) {
      const Terms<A> terms(slabs, group, depth);
      float a[kRun], b[kRun];
      terms.b.to_floats(b);
#pragma unroll
      for (int i = 0; i < kRun; ++i) {
        const float2 pair = unpack_pair<Half>(terms.word(i));
        a[i] = terms.is_high(i) ? pair.y : pair.x;
      }
      FF_EACH_SUM(i, j) sums[i][j] = fmaf(a[i], b[j], sums[i][j]);
    }
  }
}

}  // namespace ff::matmul

// Brings an operand from global to shared memory, a slab at a time.
//
// A line is a row of A or a column of B: the `depth` elements that one sum reads. A slab is 16
// elements of each of a tile's 128 lines. In shared memory neighbouring lines touch, however they
// lay before, so that a thread loads its eight lines together.
#pragma once

#include "common/half2.cuh"
#include "common/vector.cuh"

namespace ff::matmul {

constexpr int kThreads = 256, kTile = 128, kSlabDepth = 16;
constexpr int kRun = 8;  // the lines of each operand that a thread multiplies

using Run = Vector<Half, kRun>;

// Its address and stride are multiples of 16 bytes, and zeros fill up its contiguous axis to one.
struct Operand {
  const Half* data;
  i64 stride;  // along the other axis
};

// Groups of four depths. The padding sends those that a warp writes at once to different banks.
struct Slab {
  static constexpr int kPadding = 16;
  Half groups[kSlabDepth / 4][4 * kTile + kPadding];

  FF_DEVICE Half* at(u32 group, u32 depth, u32 place) {
    return groups[group] + depth * kTile + place;
  }
};

// In both readers, a thread moves eight elements, and lines end up kSpread apart. `fetch` only
// starts the load, and `commit` waits for it. The last line stands in for those beyond it, which
// spares a predicate.

// For either operand, where neighbouring lines touch already.
struct Copier {
  static constexpr int kSpread = 1;
  const Half* source;
  i64 step;

  static FF_DEVICE u32 depth() { return threadIdx.x / (kTile / kRun); }
  static FF_DEVICE u32 line() { return threadIdx.x % (kTile / kRun) * kRun; }

  FF_DEVICE Copier(const Operand& operand, u32 first_line, u32 lines, u32 first_depth)
      : source(operand.data + (first_depth + depth()) * operand.stride +
               min(first_line + line(), (lines - 1) / kRun * kRun)),
        step(kSlabDepth * operand.stride) {}

  // Left to itself, the compiler would spend registers on the multiples of `step`.
  FF_DEVICE void advance() { source = ptx::opaque(source + step); }
  FF_DEVICE Run fetch() const { return Run::load_readonly(source); }

  template <typename Shared>
  static FF_DEVICE void commit(const Run& piece, Shared& slab) {
    piece.store(slab.at(depth() / 4, depth() % 4, line()));
  }
};

// For contiguous lines. B's move by single elements, since the halves of its words have to be two
// lines. HFMA2 takes A's factor from either half, so there a word keeps its two depths.
template <int kWidth>
struct Transposer {
  static constexpr int kSpread = kWidth;
  const Half* source;

  static FF_DEVICE u32 depth() { return threadIdx.x % 2 * kRun; }
  static FF_DEVICE u32 line() { return threadIdx.x / 2; }

  FF_DEVICE Transposer(const Operand& operand, u32 first_line, u32 lines, u32 first_depth)
      : source(operand.data + min(first_line + line(), lines - 1) * operand.stride + first_depth +
               depth()) {}

  FF_DEVICE void advance() { source += kSlabDepth; }
  // Not through the read-only cache, whose loads the compiler would hoist past barriers.
  FF_DEVICE Run fetch() const { return Run::load(source); }

  template <typename Shared>
  static FF_DEVICE void commit(const Run& piece, Shared& slab) {
#pragma unroll
    for (int i = 0; i < kRun; i += kWidth) {
      Half* const target = slab.at(depth() / 4 + i / 4, i % 4, kWidth * line());
      if constexpr (kWidth == 2) {
        Vector<Half, 2>{{piece.words[i / 2]}}.store(target);
      } else {
        target->bits = piece.words[i / 2] >> i % 2 * 16;
      }
    }
  }
};

}  // namespace ff::matmul

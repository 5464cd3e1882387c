// The matrix product on AMX's tiles, from the operands that PairMath packs.
//
// A block of sums is 2 × 2 tiles, beside two tiles of A and two of B. Tiles are always whole, since
// a new configuration is slow. The last rows of a matrix pass through a padded copy instead, so
// nothing is read or written that the vector product would not touch.
#pragma once

#include "amx/lease.h"
#include "matmul/packing.h"

namespace ff::FF_ISA::amx {

static_assert(kSide == kLanes);
constexpr int kBlockSide = 2 * kSide;

__attribute__((noinline)) inline void copy_rows(Right source, Index rows, RowMajor target) {
  for (Index row = 0; row < rows; ++row) {
    ff::FF_ISA::store(target(row, 0), ff::FF_ISA::load(source.words + row * source.stride));
  }
}

template <int Tile, bool Once = false>
FF_INLINE void load_rows(Right source, Index rows, float* spare) {
  if (__builtin_expect(rows >= kSide, 1)) return load<Tile, Once>(source.words, source.stride);
  copy_rows(source, rows, {spare, kSide});
  std::fill(spare + rows * kSide, spare + kSide * kSide, 0.0f);
  load<Tile>(spare, kSide);
}

template <int Tile>
FF_INLINE void store_rows(RowMajor target, Index rows, float* spare) {
  if (__builtin_expect(rows >= kSide, 1)) return store<Tile>(target.words, target.stride);
  store<Tile>(spare, kSide);
  copy_rows({spare, kSide}, rows, target);
}

// C = addend + A·B. The rows of A are padded with zeros to whole vectors. The addend may be C, one
// row for all (with a stride of 0), or absent.
struct Product {
  Right a, b, addend;
  RowMajor c;
  Index rows, columns, words;
};

template <bool ReadsBOnce = false>
__attribute__((noinline)) void multiply_block(const Product p, Index row, Index column,
                                              Prefetcher& ahead) {
  alignas(kCacheLine) float spare[kSide * kSide];
  const auto from = [](Right m, Index i, Index j)
                        FF_LAMBDA { return Right{m.words + i * m.stride + j, m.stride}; };
  const bool tall = p.rows - row > kSide, wide = p.columns - column > kSide;
  const auto for_each_sum = [&](auto&& body) FF_LAMBDA {
    unroll<4>([&](auto c) FF_LAMBDA {
      if ((tall || c < 2) && (wide || c % 2 == 0)) {
        body(c, row + c / 2 * kSide, column + c % 2 * kSide);
      }
    });
  };

  for_each_sum([&](auto c, Index i, Index j) FF_LAMBDA {
    p.addend.words ? load_rows<c>(from(p.addend, i, j), p.rows - i, spare) : zero<c>();
  });
  for (Index k = 0; k < p.words; k += kSide) {
    ahead.step();
    // An operand is loaded just before its first use, so that loads overlap the products.
    for_each_sum([&](auto c, Index i, Index j) FF_LAMBDA {
      constexpr int kA = 4 + c / 2, kB = 6 + c % 2;
      if (c % 2 == 0) load_rows<kA>(from(p.a, i, k), p.rows - i, spare);
      if (c < 2) load_rows<kB, ReadsBOnce>(from(p.b, k, j), p.words - k, spare);
      multiply_add<c, kA, kB>();
    });
  }
  for_each_sum([&](auto c, Index i, Index j)
                   FF_LAMBDA { store_rows<c>({p.c(i, j), p.c.stride}, p.rows - i, spare); });
}

}  // namespace ff::FF_ISA::amx

// Attention's products, on vectors or on AMX's tiles.
//
// A pass first `multiply`s to get scores, and then `start`s the products that read the softmax's
// result. Those need not be done before `finish`: the next softmax calls `step` as it goes, so that
// AMX works beside the vector units. B and C must be left alone until then.
#pragma once

#include "attention/head.h"
#include "matmul/packing.h"
#include "simd/threads.h"

#if defined(FF_AMX)
#include "amx/product.h"
#endif

namespace ff::FF_ISA {

constexpr Index kTileStride = padded_stride(kTile);
constexpr Index kTileFloats = kTile * kTileStride;

// Floats as [key][query], kTileStride apart.
struct ScoreTile {
  float* floats;
  int keys, queries;

  Matrix matrix() const { return {floats, kTileStride}; }
  int lanes() const { return round_up(queries, kLanes); }
};

template <class M>
class VectorProducts {
 public:
  using Math = M;
  Prefetcher ahead;

  void multiply(Left a, Right b, Index rows, Index columns, Index depth, Assign result) {
    ff::FF_ISA::multiply<Math>(a, b, rows, columns, depth, result, ahead);
  }

  // The tile times B, summed over its queries (kOverColumns) or over its keys (kOverRows).
  template <Sum Axis, class Finish>
  void start(ScoreTile tile, Right b, Index columns, Finish result) {
    const float* words = tile.floats;
    if constexpr (Math::kDepth > 1) {
      pack<Math, Axis>(tile.matrix(), tile.keys, tile.lanes(), {pairs_, kTileStride});
      words = pairs_;
    }
    const bool by_key = Axis == Sum::kOverColumns;
    ff::FF_ISA::multiply<Math>(by_key ? Left{words, kTileStride, 1} : Left{words, 1, kTileStride},
                               b, by_key ? tile.keys : tile.queries, columns,
                               by_key ? tile.queries : tile.keys, result, ahead);
  }

  FF_INLINE void step() {}
  void finish() {}

 private:
  Buffer<> pairs_{Math::kDepth > 1 ? kTileFloats : 0};
};

#if defined(FF_AMX)
class AmxProducts {
 public:
  using Math = PairMath;
  Prefetcher ahead;

  void multiply(Left a, Right b, Index rows, Index columns, Index depth, Assign result) {
    const RowMajor c = {result.c, result.stride};
    const amx::Product p = {{a.words, a.row_stride}, b, {}, c, rows, columns, ceil_div(depth, 2)};
    // Each strip of rows is scaled while the tiles work on the next.
    for (Index row = 0; row < rows + amx::kBlockSide; row += amx::kBlockSide) {
      for (Index column = 0; column < columns; column += amx::kBlockSide) {
        if (row < rows) amx::multiply_block(p, row, column, ahead);
        if (row == 0 || result.factor == 1) continue;
        const Index width = std::min<Index>(amx::kBlockSide, columns - column);
        for (Index i = row - amx::kBlockSide; i < std::min(row, rows); ++i) {
          scale(c(i, column), width, result.factor);
        }
      }
    }
  }

  template <Sum Axis>
  void start(ScoreTile tile, Right b, Index columns, Accumulate result) {
    const RowMajor a = {pairs_ + started_ * kTile * kPairStride, kPairStride};
    const bool by_key = Axis == Sum::kOverColumns;
    if constexpr (by_key) {
      pack<Math, Axis>(tile.matrix(), tile.keys, tile.lanes(), a);
    } else {
      pack_transposed<Math, Axis>(tile.matrix(), tile.keys, tile.lanes(), a);
    }
    queue_[started_++] = {{a.words, a.stride},
                          b,
                          {result.c, result.stride},
                          {result.c, result.stride},
                          by_key ? tile.keys : tile.queries,
                          columns,
                          ceil_div(by_key ? tile.queries : tile.keys, 2)};
  }

  // After the first few tiles of keys, few queries meet a new largest score.
  template <Sum Axis>
  void start(ScoreTile tile, Right b, Index columns, RescaleAndAccumulate result) {
    for (int first = 0; first < tile.queries; first += kLanes) {
      const Vec factors = first_lanes(load(result.row_factors + first), tile.queries - first, 1);
      for (auto changed = lane_bits(factors != 1.0f); changed; changed &= changed - 1) {
        const int row = first + __builtin_ctz(changed);
        scale(result.c + row * result.stride, columns, result.row_factors[row]);
      }
    }
    start<Axis>(tile, b, columns, Accumulate{result.c, result.stride});
  }

  FF_INLINE void step() {
    if (done_ != started_) multiply_next_block();
  }
  void finish() {
    while (done_ != started_) multiply_next_block();
    done_ = started_ = 0;
  }

 private:
  static constexpr int kMostStarted = 3;
  static constexpr Index kPairStride = padded_stride(kTile / 2);

  static FF_INLINE void scale(float* row, Index columns, float factor) {
    for (Index i = 0; i < columns; i += kLanes) store(row + i, load(row + i) * factor);
  }

  __attribute__((noinline)) void multiply_next_block() {
    const amx::Product& p = queue_[done_];
    if (p.columns) amx::multiply_block(p, row_, column_, ahead);
    if ((column_ += amx::kBlockSide) < p.columns) return;
    column_ = 0;
    if ((row_ += amx::kBlockSide) < p.rows) return;
    row_ = 0, ++done_;
  }

  amx::Lease lease_;
  Buffer<> pairs_{kMostStarted * kTile * kPairStride};
  amx::Product queue_[kMostStarted];
  int started_ = 0, done_ = 0;
  Index row_ = 0, column_ = 0;  // of the next block
};
#endif

template <class T>
struct Tag {
  using Type = T;
};

// Calls body with the Tag of the fastest products that the problem allows.
template <class Body>
void with_products(const AttentionProblem& p, Body&& body) {
#if defined(FF_AMX)
  if (p.amx && p.query.dtype == DType::kBFloat16) return body(Tag<AmxProducts>{});
#endif
  with_math(p.query.dtype, [&](auto math) { body(Tag<VectorProducts<decltype(math)>>{}); });
}

}  // namespace ff::FF_ISA

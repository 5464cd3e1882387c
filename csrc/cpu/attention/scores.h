// A tile of scores, as the forward and the backward pass both compute it, bit for bit.
//
// Tiles are transposed: a row is a key, and queries lie in the vector lanes. Softmax then needs no
// reduction across lanes, and a padded key is just a row that is not computed.
#pragma once

#include "attention/mask.h"
#include "attention/products.h"
#include "attention/query_block.h"
#include "simd/dropout.h"
#include "simd/threads.h"
#include "simd/vector_math.h"

namespace ff::FF_ISA {

static_assert(KeySpan::kStep == kDraws);

// A tile of keys or values, packed for one kind of product. Keys that nobody sees become zeros,
// because a weight of zero would not cancel a NaN.
template <class Math, Sum Axis>
class KeyTile {
 public:
  explicit KeyTile(Index width)
      : width_(width), stride_(padded_stride(width)), words_(kTile * stride_) {}

  void fill(Matrix source, KeySet seen) {
    const KeySpan span(seen);
    pack<Math, Axis>(source.from(span.begin), span.size(), width_, {from(span.begin), stride_});
    for (KeySet holes = key_range(span.begin, span.end) & ~seen; holes; holes &= holes - 1) {
      clear_packed_row<Math, Axis>({words_, stride_}, __builtin_ctzll(holes), width_);
    }
  }

  Left left(int first_key) const { return {from(first_key), stride_, 1}; }
  Right right(int first_key) const { return {from(first_key), stride_}; }

 private:
  float* from(int key) const {
    return words_ + (Axis == Sum::kOverRows ? key / Math::kDepth : key) * stride_;
  }

  Index width_, stride_;
  Buffer<> words_;
};

// Tiles of queries, or of their outputs' gradients, each packed as [width][query].
template <class Math>
class TransposedTiles {
 public:
  TransposedTiles(Index width, int tiles)
      : width_(width),
        tile_words_(round_up(width, kLanes) * kTileStride),
        words_(tiles * tile_words_) {}

  void fill(int t, Matrix source, int queries) {
    pack_transposed<Math, Sum::kOverColumns>(source, queries, width_,
                                             {words_ + t * tile_words_, kTileStride});
  }
  Right operator[](int t) const { return {words_ + t * tile_words_, kTileStride}; }

 private:
  Index width_, tile_words_;
  Buffer<> words_;
};

// Calls body(pointer, key, query) for each vector of a tile.
template <class Body>
FF_INLINE void for_each_score(float* tile, KeySpan span, int queries, Body&& body) {
  for (int key = span.begin; key < span.end; ++key) {
    for (int query = 0; query < queries; query += kLanes) {
      body(tile + key * kTileStride + query, key, query);
    }
  }
}

inline void add_bias(const Head& head, const TileMask& mask, KeySpan span, int queries,
                     float* scores) {
  if (!head.bias.row_stride) {
    return for_each_score(scores, span, queries, [&](float* score, int key, int) FF_LAMBDA {
      store(score, load(score) + mask.bias[key]);
    });
  }
  for (int query = 0; query < queries; query += kLanes) {
    for (int key = span.begin / kLanes * kLanes; key < span.end; key += kLanes) {
      Vec square[kLanes];
      unroll<kLanes>([&](auto i) FF_LAMBDA {
        square[i] = query + i < queries ? load(mask.bias + (query + i) * kTile + key) : Vec{};
      });
      transpose(square);
      unroll<kLanes>([&](auto i) FF_LAMBDA {
        float* score = scores + (key + i) * kTileStride + query;
        if (key + i >= span.begin && key + i < span.end) store(score, load(score) + square[i]);
      });
    }
  }
}

// The pairs of a tile that share a distance. They are numbered from the last key and the first
// query, so that a vector of queries meets a vector of diagonals.
class Diagonals {
 public:
  static constexpr int kMost = 2 * kTile;

  Diagonals(const Head& head, QueryTile tile, Index first_key, KeySpan span)
      : last_key_(span.end - 1), farthest_(first_key + last_key_ - head.position(tile.first)) {}

  int number(int key, int query) const { return last_key_ - key + query; }
  Index distance(int number) const { return farthest_ - number; }

 private:
  int last_key_;
  Index farthest_;
};

inline void add_relative_bias(const Head& head, QueryTile tile, Index first_key, KeySpan span,
                              float* scores) {
  const Diagonals diagonals(head, tile, first_key, span);
  float biases[Diagonals::kMost];
  for (int i = 0; i < diagonals.number(span.begin, round_up(tile.count, kLanes)); ++i) {
    biases[i] = head.relative_bias.at(diagonals.distance(i));
  }
  for_each_score(scores, span, tile.count, [&](float* score, int key, int query) FF_LAMBDA {
    store(score, load(score) + load(biases + diagonals.number(key, query)));
  });
}

// Sets the scores that are not allowed to -inf, up to the span's padded end.
inline void apply_mask(const TileMask& mask, KeySpan span, int queries, float* scores) {
  KeySet hidden = key_range(span.begin, span.padded_end()) & ~mask.seen_by_all;
  for (; hidden; hidden &= hidden - 1) {
    const int key = __builtin_ctzll(hidden);
    float* row = scores + key * kTileStride;
    const bool partly = contains(mask.seen_by_any, key);
    for (int query = 0; query < queries; query += kLanes) {
      Vec score = splat(-kInfinity);
      if (partly) {
        const BitVec seen = load<BitVec>(mask.halves[key / 32] + query) & (1u << key % 32);
        score = seen == 0u ? score : load(row + query);
      }
      store(row + query, score);
    }
  }
}

// Fills rows [span.begin, span.padded_end()) of `scores`. With a soft cap, `cap_slopes` takes its
// derivative, unless it is null.
template <class Products, class Keys>
void compute_scores(const Head& head, const TileMask& mask, QueryTile tile, Index first_key,
                    const Keys& keys, Right queries, float* scores, float* cap_slopes,
                    Products& products) {
  const AttentionProblem& p = head.problem;
  const KeySpan span(mask.seen_by_any);
  const float cap = p.softcap;
  products.multiply(
      keys.left(span.begin), queries, span.size(), tile.count, p.query.size[3],
      Assign{scores + span.begin * kTileStride, kTileStride, cap ? p.scale / cap : p.scale});
  if (cap) {
    for_each_score(scores, span, tile.count, [&](float* score, int, int) FF_LAMBDA {
      const Vec squashed = tanh(load(score));
      store(score, squashed * cap);
      if (cap_slopes) store(cap_slopes + (score - scores), 1.0f - squashed * squashed);
    });
  }
  if (head.bias) add_bias(head, mask, span, tile.count, scores);
  if (head.relative_bias) add_relative_bias(head, tile, first_key, span, scores);
  if (const float slope = head.alibi_slope) {
    const IntVec distances = lane_numbers() + int(head.position(tile.first) - first_key);
    for_each_score(scores, span, tile.count, [&](float* score, int key, int query) FF_LAMBDA {
      store(score, load(score) - slope * abs(to_float(distances + (query - key))));
    });
  }
  apply_mask(mask, span, tile.count, scores);
}

// Dropout factors for a vector of queries from `query` on and eight keys from `key` on.
FF_INLINE void draw_factors(const DropoutMask& dropout, const Head& head, Index query, Index key,
                            Vec (&factors)[kDraws]) {
  dropout.draw(query, key / kDraws, head.number, head.sequence.number, factors);
}

// What to subtract from scores whose maximum is `largest`: -inf minus itself would be NaN.
FF_INLINE Vec softmax_shift(Vec largest) { return largest == -kInfinity ? Vec{} : largest; }

// Writes a block's results from its running softmax and its unnormalised output.
inline void finish_block(const QueryBlock& block, const AttentionOutputs& outputs,
                         const float* largest, const float* sums, RowMajor weighted_values) {
  const Matrix stats = block.head.query_rows(outputs.stats, block.first);
  const Matrix outs = block.head.query_rows(outputs.out, block.first);
  const Matrix remainders = block.head.query_rows(outputs.remainder, block.first);
  const Index width = outs ? outputs.out.size[3] : 0;
  with_elements(outs.data, outs.dtype, [&](auto* first_out) FF_LAMBDA {
    for (Index row = 0; row < block.rows(); ++row) {
      const float inverse = sums[row] == 0 ? 0 : 1 / sums[row];
      if (float* stat = reinterpret_cast<float*>(stats.row(row).data)) {
        stat[0] = largest[row] == -kInfinity ? 0 : largest[row], stat[1] = inverse;
      }

      auto* out = first_out + row * outs.row_stride;
      auto* remainder = reinterpret_cast<decltype(out)>(remainders.row(row).data);
      const float* values = weighted_values(row, 0);
      for_each_vector(width, [&](Index i, int count) FF_LAMBDA {
        const Vec exact = inverse == 0 ? Vec{} : load(values + i) * inverse;
        store_floats(out + i, exact, count);
        if (remainder) store_floats(remainder + i, exact - load_floats(out + i, count), count);
      });
    }
  });
}

}  // namespace ff::FF_ISA

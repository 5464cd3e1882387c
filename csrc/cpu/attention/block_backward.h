// The gradients that one block of queries contributes. With weights P, dropout factors F and
// delta = rowsum(dO·O), each pair of tiles computes the scores again and then
//   dV += (P·F)ᵀ dO    dS = P·(F·(dO Vᵀ) - delta)    dK += dSᵀ Q    dQ += dS K.
// dK and dQ are left for the caller to multiply by the softmax scale.
#pragma once

#include "attention/block_masks.h"
#include "attention/relative_bias_sums.h"
#include "attention/scores.h"

namespace ff::FF_ISA {

constexpr int kBackwardTiles = 2;
constexpr int kBackwardRows = kBackwardTiles * kTile;

// Running sums in fp32, with rows padded to whole vectors.
struct GradientSums {
  RowMajor query;       // from the block's first query
  RowMajor key, value;  // from the sequence's first key
  Matrix bias;          // the head's whole slice, or nothing
  ColumnSums relative_bias;
};

// Every `step`-th key tile, from tile `first` on.
struct KeyTiles {
  Index first = 0, step = 1;
};

template <class Products>
class BlockBackward {
  using Math = typename Products::Math;

 public:
  BlockBackward(const AttentionProblem& p, const AttentionOutputs& outputs, const Tensor& grad_out)
      : outputs_(outputs),
        grad_out_(grad_out),
        dropout_(p.dropout),
        size_(p.query.size[3]),
        value_size_(p.value.size[3]),
        stride_(padded_stride(size_)),
        value_stride_(padded_stride(value_size_)),
        queries_transposed_(size_, kBackwardTiles),
        grads_transposed_(value_size_, kBackwardTiles),
        queries_(kBackwardRows * stride_),
        grads_(kBackwardRows * value_stride_),
        keys_(size_),
        values_(value_size_),
        key_pairs_(kPairs ? size_ : 0),
        masks_(kBackwardTiles),
        weights_(kTileFloats),
        grad_scores_(kTileFloats),
        cap_slopes_(p.softcap ? kTileFloats : 0) {}

  Prefetcher& ahead() { return products_.ahead; }

  static bool has_one_key_tile(const QueryBlock& block) {
    const Index lowest = block.head.first_key(block.first) / kTile;
    return block.head.end_key(block.end - 1) <= (lowest + 1) * kTile;
  }

  void run(const QueryBlock& block, KeyTiles key_tiles, const GradientSums& sums) {
    const auto& [head, first, end] = block;
    const AttentionProblem& p = head.problem;
    bool queries_ready = false;
    const Index lowest = head.first_key(first) / kTile;
    one_key_tile_ = has_one_key_tile(block);
    masks_.begin(head);
    const Index start =
        key_tiles.first + round_up(std::max<Index>(0, lowest - key_tiles.first), key_tiles.step);
    for (Index key = start * kTile; key < head.end_key(end - 1); key += key_tiles.step * kTile) {
      const KeySet seen = masks_.scan(block, key);
      if (!seen) continue;
      if (!std::exchange(queries_ready, true)) prepare_queries(block);
      keys_.fill(head.key_rows(p.key, key), seen);
      values_.fill(head.key_rows(p.value, key), seen);
      bool pairs_ready = !kPairs;
      for (int t = 0; t < block.tiles(); ++t) {
        if (!masks_[t].seen_by_any) continue;
        differentiate(head, {block, t}, t, key, sums);
        products_.finish();
        if (!std::exchange(pairs_ready, true)) key_pairs_.fill(head.key_rows(p.key, key), seen);
        add_products({block, t}, t, key, sums);
      }
    }
    products_.finish();
  }

 private:
  static constexpr bool kPairs = Math::kDepth > 1;

  void prepare_queries(const QueryBlock& block) {
    const Head& head = block.head;
    const Index first = block.first, rows = block.rows();
    const Matrix queries = head.query_rows(head.problem.query, first);
    const Matrix grads = head.query_rows(grad_out_, first);
    pack<Math, Sum::kOverRows>(queries, rows, size_, {queries_, stride_});
    pack<Math, Sum::kOverRows>(grads, rows, value_size_, {grads_, value_stride_});
    for (int t = 0; t * kTile < rows; ++t) {
      const int count = QueryTile(block, t).count;
      queries_transposed_.fill(t, queries.from(t * kTile), count);
      grads_transposed_.fill(t, grads.from(t * kTile), count);
    }

    const float* stats = reinterpret_cast<float*>(head.query_rows(outputs_.stats, first).data);
    for (Index row = 0; row < rows; ++row, stats += outputs_.stats.stride[2]) {
      shifts_[row] = stats[0], inverse_sums_[row] = stats[1];
    }
    // Lanes past the last query get weights of zero.
    for (Index row = rows; row % kLanes; ++row) {
      deltas_[row] = inverse_sums_[row] = 0, shifts_[row] = kInfinity;
    }
    if (one_key_tile_) return;

    const Matrix outs = head.query_rows(outputs_.out, first);
    const Matrix remainders = head.query_rows(outputs_.remainder, first);
    for (Index row = 0; row < rows; ++row) {
      const Row grad = grads.row(row), out = outs.row(row), remainder = remainders.row(row);
      Vec delta = {};
      for_each_vector(value_size_, [&](Index i, int count) FF_LAMBDA {
        const Vec exact = out.load(i, count) + (remainder ? remainder.load(i, count) : Vec{});
        delta += exact * grad.load(i, count, grads.column_stride);
      });
      deltas_[row] = sum_of_lanes(delta);
    }
  }

  void differentiate(const Head& head, QueryTile tile, int t, Index first_key,
                     const GradientSums& sums) {
    const KeySpan span(masks_[t].seen_by_any);
    const int keys = span.size(), queries = tile.count;
    const RowMajor grad_scores = {grad_scores_ + span.begin * kTileStride, kTileStride};

    compute_scores(head, masks_[t], tile, first_key, keys_, queries_transposed_[t], weights_,
                   cap_slopes_, products_);
    products_.multiply(values_.left(span.begin), grads_transposed_[t], keys, queries, value_size_,
                       Assign{grad_scores.words, kTileStride});
    zero(grad_scores(keys, 0), (span.padded_end() - span.end) * kTileStride);
    with_constant(static_cast<bool>(dropout_), [&](auto drops) {
      with_constant(one_key_tile_, [&](auto whole_rows) {
        through_softmax<decltype(drops)::value, decltype(whole_rows)::value>(head, tile, t,
                                                                             first_key, span);
      });
    });
    if (sums.bias) {
      add_to_bias(grad_scores, keys, queries, sums.bias.from(tile.first, first_key + span.begin));
    }
    if (sums.relative_bias) sums.relative_bias.add_tile(head, tile, first_key, span, grad_scores_);
    if (cap_slopes_) {
      for_each_score(grad_scores_, span, queries, [&](float* grad, int, int) FF_LAMBDA {
        store(grad, load(grad) * load(cap_slopes_ + (grad - grad_scores_)));
      });
    }
  }

  void add_products(QueryTile tile, int t, Index first_key, const GradientSums& sums) {
    const KeySpan span(masks_[t].seen_by_any);
    const Index key = first_key + span.begin, word_row = t * kTile / Math::kDepth;
    const ScoreTile weights = {weights_ + span.begin * kTileStride, span.size(), tile.count};
    const ScoreTile grad_scores = {grad_scores_ + span.begin * kTileStride, span.size(),
                                   tile.count};
    products_.template start<Sum::kOverColumns>(
        weights, {grads_ + word_row * value_stride_, value_stride_}, value_size_,
        Accumulate{sums.value(key, 0), sums.value.stride});
    products_.template start<Sum::kOverColumns>(grad_scores,
                                                {queries_ + word_row * stride_, stride_}, size_,
                                                Accumulate{sums.key(key, 0), sums.key.stride});
    products_.template start<Sum::kOverRows>(
        grad_scores, kPairs ? key_pairs_.right(span.begin) : keys_.right(span.begin), size_,
        Accumulate{sums.query(t * kTile, 0), sums.query.stride});
  }

  // Turns scores into P·F, and dO Vᵀ into dS. A tile that holds whole rows gives delta itself, as
  // the mean of F·(dO Vᵀ) under P, which spares reading O.
  template <bool Drops, bool WholeRows>
  void through_softmax(const Head& head, QueryTile tile, int t, Index first_key, KeySpan span) {
    const int end = span.padded_end();
    for (int query = 0; query < tile.count; query += kLanes) {
      const int row = t * kTile + query;
      const Vec shift = load(shifts_ + row), inverse = load(inverse_sums_ + row);
      float *weights = weights_ + query, *grads = grad_scores_ + query;
      Vec delta = WholeRows ? Vec{} : load(deltas_ + row), total = {}, undropped[kTile];
      for (int key = span.begin; key < end; key += kDraws) {
        products_.step();
        Vec factors[kDraws];
        if (Drops) draw_factors(dropout_, head, tile.first + query, first_key + key, factors);
        unroll<kDraws>([&](auto i) FF_LAMBDA {
          const Index at = (key + i) * kTileStride;
          const Vec weight = exp(load(weights + at) - shift) * inverse;
          const Vec grad = Drops ? load(grads + at) * factors[i] : load(grads + at);
          store(weights + at, Drops ? weight * factors[i] : weight);
          // A key with all the weight has no gradient; rounding would leave grad - delta behind.
          store(grads + at, WholeRows ? grad : weight == 1.0f ? Vec{} : weight * (grad - delta));
          if (WholeRows) undropped[key + i] = weight, total += weight, delta += weight * grad;
        });
      }
      if (!WholeRows) continue;
      delta = total == 0.0f ? Vec{} : delta / total;
      for (int key = span.begin; key < end; ++key) {
        float* grad = grads + key * kTileStride;
        store(grad, undropped[key] * (load(grad) - delta));
      }
    }
  }

  static void add_to_bias(RowMajor grad_scores, int keys, int queries, Matrix target) {
    float* bias = reinterpret_cast<float*>(target.data);
    for_each_vector(keys, [&](Index key, int count) FF_LAMBDA {
      const auto add = [&](Index query, Vec grad) FF_LAMBDA {
        float* at = bias + query * target.row_stride + key;
        store_floats(at, load_floats(at, count) + grad, count);
      };
      Vec column_sums = {};
      for (int query = 0; query < queries; query += kLanes) {
        Vec square[kLanes];
        unroll<kLanes>([&](auto i) FF_LAMBDA {
          square[i] = i < count ? load(grad_scores(key + i, query)) : Vec{};
        });
        transpose(square);
        for (int i = 0; i < std::min(kLanes, queries - query); ++i) {
          target.row_stride ? add(query + i, square[i]) : void(column_sums += square[i]);
        }
      }
      if (!target.row_stride) add(0, column_sums);
    });
  }

  const AttentionOutputs& outputs_;
  const Tensor& grad_out_;
  const DropoutMask dropout_;
  const Index size_, value_size_, stride_, value_stride_;
  TransposedTiles<Math> queries_transposed_, grads_transposed_;
  Buffer<> queries_, grads_;
  KeyTile<Math, Sum::kOverColumns> keys_, values_;
  KeyTile<Math, Sum::kOverRows> key_pairs_;  // with one float to a word, keys_ serves for both
  Products products_;
  BlockMasks masks_;
  Buffer<> weights_, grad_scores_, cap_slopes_;
  bool one_key_tile_ = false;  // all keys of the present block lie in one tile
  alignas(kCacheLine) float shifts_[kBackwardRows],
      inverse_sums_[kBackwardRows], deltas_[kBackwardRows];
};

}  // namespace ff::FF_ISA

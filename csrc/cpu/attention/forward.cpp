// Attention's forward pass: an online softmax over tiles of keys.
//
// A task is a block of up to four query tiles of one head. It walks the key tiles that the block
// can see, and packs each once for all of its query tiles.
#include <vector>

#include "attention/block_masks.h"
#include "attention/scores.h"
#include "kernels.h"

namespace ff::FF_ISA {
namespace {

constexpr int kMostTiles = 4;

template <class Products>
class BlockForward {
  using Math = typename Products::Math;

 public:
  BlockForward(const AttentionProblem& p, const AttentionOutputs& outputs, int tiles)
      : outputs_(outputs),
        dropout_(p.dropout),
        value_size_(p.value.size[3]),
        out_stride_(padded_stride(value_size_)),
        queries_(p.query.size[3], tiles),
        keys_(p.query.size[3]),
        values_(value_size_),
        masks_(tiles),
        scores_(kTileFloats),
        out_(tiles * kTile * out_stride_) {}

  // `next` is the block that this thread will most likely run after this one.
  void run(const QueryBlock& block, const QueryBlock& next) {
    const auto& [head, first, end] = block;
    const AttentionProblem& p = head.problem;
    Prefetcher& ahead = products_.ahead;
    ahead.restart(block.prefetch_steps(2));
    block.prefetch(outputs_.out, ahead), block.prefetch(outputs_.remainder, ahead);
    next.prefetch(p.query, ahead);
    next.prefetch_keys(p.key, ahead), next.prefetch_keys(p.value, ahead);

    const int tiles = block.tiles();
    for (int t = 0; t < tiles; ++t) {
      const QueryTile tile(block, t);
      queries_.fill(t, head.query_rows(p.query, tile.first), tile.count);
    }
    std::fill_n(largest_, tiles * kTile, -kInfinity);
    zero(sums_, tiles * kTile);
    zero(out_, (end - first) * out_stride_);
    masks_.begin(head);

    for (Index key = head.first_key(first) / kTile * kTile; key < head.end_key(end - 1);
         key += kTile) {
      const KeySet seen = masks_.scan(block, key);
      if (!seen) continue;
      keys_.fill(head.key_rows(p.key, key), seen);
      bool values_ready = false;
      for (int t = 0; t < tiles; ++t) {
        if (!masks_[t].seen_by_any) continue;
        weigh(head, {block, t}, t, key);
        products_.finish();
        if (!std::exchange(values_ready, true)) values_.fill(head.key_rows(p.value, key), seen);
        add_values({block, t}, t);
      }
    }
    products_.finish();
    finish_block(block, outputs_, largest_, sums_, {out_, out_stride_});
  }

 private:
  void weigh(const Head& head, QueryTile tile, int t, Index first_key) {
    const KeySpan span(masks_[t].seen_by_any);
    compute_scores(head, masks_[t], tile, first_key, keys_, queries_[t], scores_, nullptr,
                   products_);
    dropout_ ? exponentiate<true>(head, tile, t, first_key, span)
             : exponentiate<false>(head, tile, t, first_key, span);
  }

  void add_values(QueryTile tile, int t) {
    const KeySpan span(masks_[t].seen_by_any);
    products_.template start<Sum::kOverRows>(
        {scores_ + span.begin * kTileStride, span.size(), tile.count}, values_.right(span.begin),
        value_size_, RescaleAndAccumulate{out_ + t * kTile * out_stride_, out_stride_, rescale_});
  }

  // Turns scores into weights relative to each query's largest score so far.
  template <bool Drops>
  void exponentiate(const Head& head, QueryTile tile, int t, Index first_key, KeySpan span) {
    const int end = span.padded_end();
    float *largest = largest_ + t * kTile, *sums = sums_ + t * kTile;
    for (int query = 0; query < tile.count; query += kLanes) {
      const float* column = scores_ + query;
      const Vec before = load(largest + query);
      Vec even = before, odd = before;
      for (int key = span.begin; key < end; key += 4) {
        const float* rows = column + key * kTileStride;
        even = max(max(load(rows), load(rows + kTileStride)), even);
        odd = max(max(load(rows + 2 * kTileStride), load(rows + 3 * kTileStride)), odd);
      }
      const Vec now = max(even, odd);
      store(largest + query, now);
      store(rescale_ + query, exp(before - softmax_shift(now)));
    }
    for (int query = 0; query < tile.count; query += kLanes) {
      float* column = scores_ + query;
      const Vec shift = softmax_shift(load(largest + query));
      Vec sum = {};
      for (int key = span.begin; key < end; key += kDraws) {
        products_.step();
        Vec factors[kDraws];
        if (Drops) draw_factors(dropout_, head, tile.first + query, first_key + key, factors);
        unroll<kDraws>([&](auto i) FF_LAMBDA {
          float* score = column + (key + i) * kTileStride;
          // Summing the weights as the product will see them keeps a mean in V out of the error.
          const Vec weight = Math::round(exp(load(score) - shift));
          sum += weight;
          store(score, Drops ? weight * factors[i] : weight);
        });
      }
      store(sums + query, load(sums + query) * load(rescale_ + query) + sum);
    }
  }

  const AttentionOutputs& outputs_;
  const DropoutMask dropout_;
  const Index value_size_, out_stride_;
  TransposedTiles<Math> queries_;
  KeyTile<Math, Sum::kOverColumns> keys_;
  KeyTile<Math, Sum::kOverRows> values_;
  Products products_;
  BlockMasks masks_;
  Buffer<> scores_;
  Buffer<> out_;  // [query][value_size], not yet divided by the sums
  alignas(kCacheLine) float largest_[kMostTiles * kTile], sums_[kMostTiles * kTile],
      rescale_[kTile];
};

// first_tasks[i] is the first task of sequence i, and the last entry is the number of tasks.
std::vector<Index> number_tasks(const Sequences& sequences, Index heads, int tiles) {
  std::vector<Index> first_tasks(sequences.count() + 1);
  for (Index i = 0; i < sequences.count(); ++i) {
    first_tasks[i + 1] = first_tasks[i] + heads * ceil_div(sequences[i].queries, tiles * kTile);
  }
  return first_tasks;
}

template <class Products>
void run_blocks(const AttentionProblem& p, const AttentionOutputs& outputs, int threads) {
  const Sequences sequences(p);
  int tiles = std::clamp<Index>(ceil_div(sequences.most_queries(), kTile), 1, kMostTiles);
  std::vector<Index> first_tasks = number_tasks(sequences, p.query.size[1], tiles);
  while (tiles > 1 && threads > 1 && first_tasks.back() < 4 * threads) {
    first_tasks = number_tasks(sequences, p.query.size[1], tiles /= 2);
  }

  const auto block_of = [&](Index task) -> QueryBlock {
    const auto start = std::upper_bound(first_tasks.begin(), first_tasks.end(), task) - 1;
    const Sequence sequence = sequences[start - first_tasks.begin()];
    const Index rows = tiles * kTile, blocks = ceil_div(sequence.queries, rows);
    // Last blocks first: under a causal mask they take longest.
    const Index first = (blocks - 1 - (task - *start) % blocks) * rows;
    return {Head(p, sequence, (task - *start) / blocks), first,
            std::min(first + rows, sequence.queries)};
  };
  const Index tasks = first_tasks.back();
  run_tasks(tasks, threads, [&] {
    return [&, kernel = BlockForward<Products>(p, outputs, tiles)](Index task) mutable {
      kernel.run(block_of(task), block_of(std::min(task + 1, tasks - 1)));
    };
  });
}

}  // namespace

void attention_tiled(const AttentionProblem& p, const AttentionOutputs& outputs, int threads) {
  with_products(p,
                [&](auto kind) { run_blocks<typename decltype(kind)::Type>(p, outputs, threads); });
}

void attention_forward(const AttentionProblem& p, const AttentionOutputs& outputs, int threads) {
  const Sequences sequences(p);
  for (const Tensor& result : {outputs.out, outputs.remainder, outputs.stats}) {
    sequences.zero_unused_rows(result, p.cu_seqlens_q);
  }
  if (!outputs.stats.elements()) return;
  const auto path = is_decoding_step(p) ? attention_decode : attention_tiled;
  path(p, outputs, threads_for(sequences.total_cost(), threads));
}

}  // namespace ff::FF_ISA

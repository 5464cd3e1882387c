// Sharing attention's backward pass among threads, without atomics, so that results repeat.
//
// A group is one key head of one sequence with its query heads: it owns its rows of dQ, dK and dV.
// Groups that add to the same slice of the bias gradient run in turn, as one unit. A unit is one
// task, unless it is so large a share of the work that it must be split.
#include <vector>

#include "attention/block_backward.h"
#include "kernels.h"

namespace ff::FF_ISA {
namespace {

struct Group {
  Sequence sequence;
  Index key_head;
  Tensor grad_bias;
};

// The groups of each unit. Where sharing a bias leaves fewer units than threads, the sharers are
// dealt among copies of its gradient, which are added up at the end.
class Units {
 public:
  Units(const AttentionProblem& p, const Tensor& grad_bias, int threads)
      : sequences_(p),
        grad_bias_(grad_bias),
        key_heads_(p.key.size[1]),
        sharing_sequences_(grad_bias && grad_bias.size[0] == 1 ? sequences_.count() : 1),
        sharing_heads_(grad_bias && grad_bias.size[1] == 1 ? key_heads_ : 1),
        slices_(sequences_.count() * key_heads_ / sharers()),
        copies_(std::min(sharers(), ceil_div(threads, slices_))),
        extra_copies_((copies_ - 1) * grad_bias.elements()) {
    zero(extra_copies_, (copies_ - 1) * grad_bias.elements());
  }

  Index count() const { return slices_ * copies_; }
  Index size(Index unit) const { return ceil_div(sharers() - unit % copies_, copies_); }

  Group group(Index unit, Index i) const {
    const Index slice = unit / copies_, copy = unit % copies_, sharer = copy + i * copies_;
    const Index head_slices = key_heads_ / sharing_heads_;
    Tensor grad_bias = grad_bias_;
    if (copy) grad_bias.data = reinterpret_cast<char*>(extra_copy(copy));
    return {sequences_[slice / head_slices + sharer / sharing_heads_],
            slice % head_slices + sharer % sharing_heads_, grad_bias};
  }

  void add_up_copies(int threads) const {
    if (copies_ == 1) return;
    constexpr Index kStep = 1 << 14;
    const Index elements = grad_bias_.elements();
    run_tasks(ceil_div(elements, kStep), threads, [&] {
      return [&](Index task) {
        for (Index copy = 1; copy < copies_; ++copy) {
          const float* source = extra_copy(copy) + task * kStep;
          float* target = grad_bias_.as<float>() + task * kStep;
          for_each_vector(std::min(kStep, elements - task * kStep), [&](Index i, int count) {
            const Vec sum = load_floats(target + i, count) + load_floats(source + i, count);
            store_floats(target + i, sum, count);
          });
        }
      };
    });
  }

 private:
  Index sharers() const { return sharing_sequences_ * sharing_heads_; }
  float* extra_copy(Index copy) const { return extra_copies_ + (copy - 1) * grad_bias_.elements(); }

  const Sequences sequences_;
  const Tensor grad_bias_;
  const Index key_heads_, sharing_sequences_, sharing_heads_, slices_, copies_;
  const Buffer<> extra_copies_;
};

template <class Products>
class Backward {
 public:
  Backward(const AttentionProblem& p, const AttentionOutputs& outputs,
           const AttentionGradients& grads, int threads)
      : p_(p),
        outputs_(outputs),
        grads_(grads),
        threads_(threads),
        heads_(heads_per_key_head(p)),
        stride_(round_up(p.query.size[3], kLanes)),
        value_stride_(round_up(p.value.size[3], kLanes)),
        units_(p, grads.bias, threads) {}

  void run() const {
    const Sequences sequences(p_);
    const bool even = !sequences.packed() && units_.count() % threads_ == 0;
    const double large = sequences.total_cost() / (2 * threads_);
    std::vector<Index> whole;
    std::vector<Group> split;
    for (Index unit = 0; unit < units_.count(); ++unit) {
      const Group group = units_.group(unit, 0);
      const bool splits = !even && units_.size(unit) == 1 && most_parts(group) > 1 &&
                          heads_ * sequences.cost(group.sequence) > large;
      splits ? split.push_back(group) : whole.push_back(unit);
    }
    RelativeBiasSums relative(p_, grads_.relative_bias, [&](const Sequence& sequence) {
      return split.empty() ? 1 : std::min<Index>(threads_, blocks({sequence}));
    });
    run_whole(whole, relative);
    if (!split.empty()) run_split(split, relative);
    relative.add_up(threads_);
    units_.add_up_copies(threads_);
  }

 private:
  Index blocks(const Group& group) const {
    return heads_ * ceil_div(group.sequence.queries, kBackwardRows);
  }
  Index most_parts(const Group& group) const {
    return std::min<Index>({threads_, blocks(group), group.sequence.keys / (2 * kTile)});
  }
  Index key_floats(const Group& group) const {
    return group.sequence.keys * (stride_ + value_stride_);
  }

  QueryBlock block(const Group& group, Index n) const {
    const Index per_head = blocks(group) / heads_, first = n % per_head * kBackwardRows;
    return {Head(p_, group.sequence, group.key_head * heads_ + n / per_head), first,
            std::min(first + kBackwardRows, group.sequence.queries)};
  }

  // Queues what block n will write, and then what the block after it will read.
  void prefetch(const Group& group, Index n, const Group& next_group, Prefetcher& ahead) const {
    const QueryBlock now = block(group, n);
    const bool last = n + 1 == blocks(group);
    ahead.restart(now.prefetch_steps(5));
    now.prefetch(grads_.query, ahead);
    if (last) now.prefetch_keys(grads_.key, ahead), now.prefetch_keys(grads_.value, ahead);
    if (last && !blocks(next_group)) return;

    const QueryBlock next = last ? block(next_group, 0) : block(group, n + 1);
    next.prefetch(p_.query, ahead), next.prefetch(grads_.out, ahead);
    if (last) next.prefetch_keys(p_.key, ahead), next.prefetch_keys(p_.value, ahead);
    if (BlockBackward<Products>::has_one_key_tile(next)) return;
    next.prefetch(outputs_.out, ahead), next.prefetch(outputs_.remainder, ahead);
  }

  GradientSums sums(const Group& group, const Head& head, float* queries, float* keys,
                    ColumnSums relative) const {
    return {{queries, stride_},
            {keys, stride_},
            {keys + group.sequence.keys * stride_, value_stride_},
            head.query_rows(group.grad_bias),
            relative};
  }

  void write_queries(const QueryBlock& block, const float* sums) const {
    write_rows(sums, stride_, block.rows(), p_.query.size[3], p_.scale,
               block.head.query_rows(grads_.query, block.first));
  }

  void write_keys(const Group& group, Index first, Index end, const float* sums) const {
    const Head head(p_, group.sequence, group.key_head * heads_);
    write_rows(sums + first * stride_, stride_, end - first, p_.key.size[3], p_.scale,
               head.key_rows(grads_.key, first));
    write_rows(sums + group.sequence.keys * stride_ + first * value_stride_, value_stride_,
               end - first, p_.value.size[3], 1, head.key_rows(grads_.value, first));
  }

  void run_whole(const std::vector<Index>& units, RelativeBiasSums& relative) const {
    Index most_floats = 0;
    for (Index unit : units) most_floats = std::max(most_floats, key_floats(units_.group(unit, 0)));
    run_tasks(units.size(), threads_, [&] {
      return [&, kernel = BlockBackward<Products>(p_, outputs_, grads_.out),
              queries = Buffer<>(kBackwardRows * stride_),
              keys = Buffer<>(most_floats)](Index task) mutable {
        for (Index i = 0; i < units_.size(units[task]); ++i) {
          const Group group = units_.group(units[task], i);
          zero(keys, key_floats(group));
          const bool unit_goes_on = i + 1 < units_.size(units[task]);
          const Index next_unit = units[std::min<Index>(task + 1, units.size() - 1)];
          const Group next =
              unit_goes_on ? units_.group(units[task], i + 1) : units_.group(next_unit, 0);
          for (Index n = 0; n < blocks(group); ++n) {
            const QueryBlock now = block(group, n);
            prefetch(group, n, next, kernel.ahead());
            zero(queries, now.rows() * stride_);
            kernel.run(now, {}, sums(group, now.head, queries, keys, relative.of(now.head, 0)));
            write_queries(now, queries);
          }
          write_keys(group, 0, group.sequence.keys, keys);
        }
      };
    });
  }

  // Query blocks and key tiles are each dealt into `parts` parts. In round r, query part a meets
  // key part (a + r) mod parts, so no two tasks of a round add to the same rows.
  void run_split(const std::vector<Group>& groups, RelativeBiasSums& relative) const {
    const Index block_floats = kBackwardRows * stride_;
    Index parts = 1;
    std::vector<Index> starts = {0};
    for (const Group& group : groups) {
      parts = std::max(parts, most_parts(group));
      starts.push_back(starts.back() + key_floats(group) + blocks(group) * block_floats);
    }
    const Buffer<> memory(starts.back());
    zero(memory, starts.back());

    for (Index round = 0; round <= parts; ++round) {
      run_tasks(groups.size() * parts, threads_, [&] {
        return [&, kernel = BlockBackward<Products>(p_, outputs_, grads_.out)](Index task) mutable {
          const Group& group = groups[task / parts];
          const Index part = task % parts, key_count = group.sequence.keys;
          float* keys = memory + starts[task / parts];
          for (Index n = part; n < blocks(group); n += parts) {
            const QueryBlock now = block(group, n);
            float* queries = keys + key_floats(group) + n * block_floats;
            if (round == parts) {
              write_queries(now, queries);
            } else {
              kernel.run(now, {(part + round) % parts, parts},
                         sums(group, now.head, queries, keys, relative.of(now.head, part)));
            }
          }
          if (round == parts) {
            write_keys(group, key_count * part / parts, key_count * (part + 1) / parts, keys);
          }
        };
      });
    }
  }

  const AttentionProblem& p_;
  const AttentionOutputs& outputs_;
  const AttentionGradients& grads_;
  const int threads_;
  const Index heads_, stride_, value_stride_;
  const Units units_;
};

}  // namespace

void attention_backward(const AttentionProblem& p, const AttentionOutputs& saved,
                        const AttentionGradients& grads, int threads) {
  const Sequences sequences(p);
  if (!saved.stats.elements() || !sequences.count()) {
    for (const Tensor& grad : {grads.query, grads.key, grads.value}) {
      std::fill_n(grad.data, grad.elements() * size_of(grad.dtype), 0);
    }
    return;
  }
  sequences.zero_unused_rows(grads.query, p.cu_seqlens_q);
  sequences.zero_unused_rows(grads.key, p.cu_seqlens_k);
  sequences.zero_unused_rows(grads.value, p.cu_seqlens_k);
  threads = threads_for(sequences.total_cost(), threads);

  // The decoding path rounds its scores differently, and exp would magnify the difference.
  AttentionOutputs outputs = saved;
  const Buffer<char> stats(is_decoding_step(p) ? saved.stats.elements() * sizeof(float) : 0);
  if (stats) {
    outputs.stats.data = stats;
    attention_tiled(p, {{}, {}, outputs.stats}, threads);
  }
  with_products(p, [&](auto kind) {
    Backward<typename decltype(kind)::Type>(p, outputs, grads, threads).run();
  });
}

}  // namespace ff::FF_ISA

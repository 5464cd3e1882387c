// Attention for a few queries, as in a decoding step, where queries cannot fill the vector lanes.
//
// Keys lie in the lanes instead, and K and V are read from memory once for all the heads that
// share them. A task is a stretch of one key head's keys; the stretches are merged at the end.
#include <cmath>
#include <optional>
#include <vector>

#include "attention/scores.h"
#include "kernels.h"

namespace ff::FF_ISA {
namespace {

constexpr int kMostQueries = 4;
constexpr int kFewestStretchTiles = 4;

// A tile of keys or values as rows of floats: the tensor's own memory where that will do.
class FloatRows {
 public:
  explicit FloatRows(Index width) : width_(width) {}

  Right view(Matrix source, KeySet seen) {
    const KeySpan span(seen);
    if (source.dtype == DType::kFloat32 && source.column_stride == 1 && width_ % kLanes == 0 &&
        seen == key_range(span.begin, span.end)) {
      return {reinterpret_cast<float*>(source.from(span.begin).data), source.row_stride};
    }
    if (!copy_) copy_.emplace(width_);
    copy_->fill(source, seen);
    return copy_->right(span.begin);
  }

 private:
  Index width_;
  std::optional<KeyTile<FloatMath, Sum::kOverRows>> copy_;
};

// Lane j of the result is the sum of v[j]. Each level adds pairs of blocks and halves the vectors.
template <int Size = kLanes / 2>
FF_INLINE Vec sums_of_lanes(Vec (&v)[kLanes]) {
  unroll<Size>([&](auto i) FF_LAMBDA {
    v[i] =
        shuffle<Blocks<Size, 0>>(v[i], v[i + Size]) + shuffle<Blocks<Size, 1>>(v[i], v[i + Size]);
  });
  if constexpr (Size > 1) return sums_of_lanes<Size / 2>(v);
  return v[0];
}

// The dot products of one query with `count` keys, in the first lanes.
FF_INLINE Vec dot_products(const float* query, Index width, Right keys, int count) {
  Vec sums[kLanes];
  unroll<kLanes>([&](auto j) FF_LAMBDA { sums[j] = Vec{}; });
  for (Index i = 0; i < width; i += kLanes) {
    const Vec part = load(query + i);
    unroll<kLanes>([&](auto j) FF_LAMBDA {
      if (j < count) sums[j] += part * load(keys.words + j * keys.stride + i);
    });
  }
  return sums_of_lanes(sums);
}

// The softmax of one stretch of keys so far, for each query of each head in the group.
struct Partial {
  float *largest, *sums, *out;

  static Index floats(Index rows, Index out_stride) {
    return rows * out_stride + round_up(2 * rows, 16);
  }
  Partial(float* memory, Index rows, Index out_stride)
      : largest(memory + rows * out_stride), sums(largest + rows), out(memory) {}
};

class StretchDecoder {
 public:
  StretchDecoder(const AttentionProblem& p, Index most_rows)
      : p_(p),
        group_(heads_per_key_head(p)),
        query_stride_(round_up(p.query.size[3], kLanes)),
        out_stride_(padded_stride(p.value.size[3])),
        keys_(p.key.size[3]),
        values_(p.value.size[3]),
        floats_(most_rows * (query_stride_ + 2 * kTile + 1)),
        weights_(floats_),
        biases_(weights_ + most_rows * kTile),
        queries_(biases_ + most_rows * kTile),
        rescale_(queries_ + most_rows * query_stride_),
        seen_(most_rows) {}

  void run(const Sequence& sequence, Index key_head, Index first_key, Index end_key,
           Partial state) {
    heads_.clear();
    for (Index h = 0; h < group_; ++h) heads_.emplace_back(p_, sequence, key_head * group_ + h);
    const Index rows = group_ * sequence.queries;
    for_each_row([&](const Head& head, Index query, Index row) {
      read_row(head.query_rows(p_.query, query), p_.query.size[3], queries_ + row * query_stride_);
    });
    std::fill_n(state.largest, rows, -kInfinity);
    zero(state.sums, rows);
    zero(state.out, rows * out_stride_);

    for (Index key = first_key; key < end_key; key += kTile) {
      KeySet seen = 0;
      for_each_row([&](const Head& head, Index query, Index row) {
        seen |= seen_[row] = scan(head, query, key, biases_ + row * kTile);
      });
      if (!seen) continue;
      ahead_.restart(1);
      if (const Index more = std::min(end_key, sequence.keys) - key - kTile; more > 0) {
        ahead_.add(heads_[0].key_rows(p_.key, key + kTile), std::min<Index>(more, kTile),
                   p_.key.size[3]);
      }
      const KeySpan span(seen);
      const Right keys = keys_.view(heads_[0].key_rows(p_.key, key), seen);
      for_each_row([&](const Head& head, Index query, Index row) {
        weigh(head, query, row, key, span, keys, state);
      });
      const Right values = values_.view(heads_[0].key_rows(p_.value, key), seen);
      add_values(rows, span, values, {state.out, out_stride_, rescale_});
    }
  }

 private:
  template <class Body>
  void for_each_row(Body&& body) const {
    Index row = 0;
    for (const Head& head : heads_) {
      for (Index query = 0; query < head.sequence.queries; ++query) body(head, query, row++);
    }
  }

  static KeySet scan(const Head& head, Index query, Index key, float* bias) {
    const int keys = std::min<Index>(kTile, head.sequence.keys - key);
    KeySet seen = key_range(head.first_key(query) - key, head.end_key(query) - key);
    if (seen && head.mask) seen &= true_keys(head.mask.from(query, key), keys);
    if (seen && head.bias) seen &= read_bias(head.bias.from(query, key), keys, bias);
    return seen;
  }

  // Fills a row of weights_, from the span's beginning.
  void weigh(const Head& head, Index query, Index row, Index first_key, KeySpan span, Right keys,
             Partial state) {
    float* weights = weights_ + row * kTile;
    float relative[kTile];
    if (head.relative_bias) {
      const Index nearest = first_key + span.begin - head.position(query);
      for (int i = 0; i < span.size(); ++i) relative[i] = head.relative_bias.at(nearest + i);
    }
    Vec largest = splat(state.largest[row]);
    for_each_vector(span.size(), [&](Index i, int count) FF_LAMBDA {
      const Index key = span.begin + i;
      const Right some_keys = {keys.words + i * keys.stride, keys.stride};
      Vec scores =
          p_.scale * dot_products(queries_ + row * query_stride_, query_stride_, some_keys, count);
      if (p_.softcap) scores = p_.softcap * tanh(scores / p_.softcap);
      if (head.bias) scores += load_floats(biases_ + row * kTile + key, count);
      if (head.relative_bias) scores += load_floats(relative + i, count);
      const IntVec distances = lane_numbers() + int(first_key + key - head.position(query));
      scores -= head.alibi_slope * abs(to_float(distances));
      const BitVec seen = (BitVec{} + std::uint32_t(seen_[row] >> key)) >> BitVec(lane_numbers());
      scores = (seen & 1u) == 0u ? splat(-kInfinity) : scores;
      store(weights + i, scores);
      largest = max(scores, largest);
    });
    const float now = max_of_lanes(largest);
    const Vec shift = softmax_shift(splat(now));
    Vec sum = {};
    for (int i = 0; i < span.size(); i += kLanes) {
      const Vec weight = exp(load(weights + i) - shift);
      store(weights + i, weight);
      sum += weight;
    }
    rescale_[row] = exp(state.largest[row] - shift)[0];
    state.sums[row] = state.sums[row] * rescale_[row] + sum_of_lanes(sum);
    state.largest[row] = now;
  }

  void add_values(Index rows, KeySpan span, Right values, RescaleAndAccumulate finish) {
    const Left weights = {weights_, kTile, 1};
    const Index width = p_.value.size[3];
    constexpr int kWide = std::min(8, 64 / kLanes);
    if (rows > 1 || width % (kWide * kLanes)) {
      return multiply<FloatMath>(weights, values, rows, width, span.size(), finish, ahead_);
    }
    // A single row needs a wider block to keep enough sums in flight.
    for (Index column = 0; column < width; column += kWide * kLanes) {
      multiply_block<FloatMath, 1, kWide>(weights, values, span.size(), 0, column, finish);
    }
  }

  const AttentionProblem& p_;
  const Index group_, query_stride_, out_stride_;
  std::vector<Head> heads_;
  Prefetcher ahead_;
  FloatRows keys_, values_;
  const Buffer<> floats_;  // one allocation: over a few keys, each costs as much as a head
  float *const weights_, *const biases_, *const queries_, *const rescale_;
  std::vector<KeySet> seen_;
};

void merge(Partial into, Partial other, Index rows, Index width, Index out_stride) {
  for (Index row = 0; row < rows; ++row) {
    const float largest = std::max(into.largest[row], other.largest[row]);
    const Vec shift = softmax_shift(splat(largest));
    const Vec own = exp(into.largest[row] - shift), added = exp(other.largest[row] - shift);
    into.largest[row] = largest;
    into.sums[row] = into.sums[row] * own[0] + other.sums[row] * added[0];
    for (Index i = row * out_stride; i < row * out_stride + width; i += kLanes) {
      store(into.out + i, load(into.out + i) * own + load(other.out + i) * added);
    }
  }
}

}  // namespace

bool is_decoding_step(const AttentionProblem& p) {
  return !DropoutMask(p.dropout) && Sequences(p).most_queries() <= kMostQueries;
}

void attention_decode(const AttentionProblem& p, const AttentionOutputs& outputs, int threads) {
  const Sequences sequences(p);
  const Index key_heads = p.key.size[1], groups = sequences.count() * key_heads;
  if (!groups) return;
  const Index group = heads_per_key_head(p), out_stride = padded_stride(p.value.size[3]);
  const Index most_rows = group * sequences.most_queries();
  const Index floats = Partial::floats(most_rows, out_stride);
  const Index most_stretches = std::max<Index>(1, p.key.size[2] / (kFewestStretchTiles * kTile));
  const Index stretches =
      groups % threads ? std::min(ceil_div(4 * threads, groups), most_stretches) : 1;

  const auto finish = [&](Index g, Partial state) {
    const Sequence sequence = sequences[g / key_heads];
    for (Index h = 0; h < group; ++h) {
      const Index row = h * sequence.queries;
      finish_block({Head(p, sequence, g % key_heads * group + h), 0, sequence.queries}, outputs,
                   state.largest + row, state.sums + row,
                   {state.out + row * out_stride, out_stride});
    }
  };
  const Buffer<> to_merge(stretches > 1 ? groups * stretches * floats : 0);
  const auto partial = [&](Index task) {
    return Partial(to_merge + task * floats, most_rows, out_stride);
  };

  run_tasks(groups * stretches, threads, [&] {
    return [&, decoder = StretchDecoder(p, most_rows), own = Buffer<>(floats)](Index task) mutable {
      const Index g = task / stretches, stretch = task % stretches;
      const Sequence sequence = sequences[g / key_heads];
      const Index tiles = ceil_div(sequence.keys, kTile);
      const Partial state = stretches > 1 ? partial(task) : Partial(own, most_rows, out_stride);
      decoder.run(sequence, g % key_heads, tiles * stretch / stretches * kTile,
                  tiles * (stretch + 1) / stretches * kTile, state);
      if (stretches == 1) finish(g, state);
    };
  });
  for (Index g = 0; g < groups && stretches > 1; ++g) {
    for (Index stretch = 1; stretch < stretches; ++stretch) {
      merge(partial(g * stretches), partial(g * stretches + stretch),
            group * sequences[g / key_heads].queries, p.value.size[3], out_stride);
    }
    finish(g, partial(g * stretches));
  }
}

}  // namespace ff::FF_ISA

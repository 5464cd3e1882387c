// Finding one head of one sequence in dense or packed tensors, and the keys its queries can reach.
#pragma once

#include <algorithm>

#include "simd/elements.h"

namespace ff::FF_ISA {

constexpr int kTile = 64;  // keys in a tile, one to a bit of a KeySet; also queries in a tile

struct Sequence {
  Index number;
  Index first_query, queries, first_key, keys;  // the firsts are 0 unless packed
};

class Sequences {
 public:
  explicit Sequences(const AttentionProblem& problem) : p_(problem) {}

  bool packed() const { return static_cast<bool>(p_.cu_seqlens_q); }
  Index count() const { return packed() ? p_.cu_seqlens_q.size[0] - 1 : p_.query.size[0]; }

  Sequence operator[](Index i) const {
    if (!packed()) return {i, 0, p_.query.size[2], 0, p_.key.size[2]};
    const Index query = offset(p_.cu_seqlens_q, i), key = offset(p_.cu_seqlens_k, i);
    return {i, query, offset(p_.cu_seqlens_q, i + 1) - query, key,
            offset(p_.cu_seqlens_k, i + 1) - key};
  }

  Index most_queries() const {
    Index most = 0;
    for (Index i = 0; i < count(); ++i) most = std::max(most, (*this)[i].queries);
    return most;
  }

  // Multiply-adds of a forward pass for one head, with short rows counted as whole vectors.
  double cost(const Sequence& s) const {
    return double(round_up(s.queries, kLanes)) * s.keys * (p_.query.size[3] + p_.value.size[3]);
  }

  double total_cost() const {
    double total = 0;
    for (Index i = 0; i < count(); ++i) total += cost((*this)[i]);
    return total * p_.query.size[1];
  }

  // Zeros the rows of a packed result that belong to no sequence.
  void zero_unused_rows(const Tensor& result, const Tensor& offsets) const {
    if (!packed() || !result.data) return;
    const Index begin = offset(offsets, 0), end = offset(offsets, count());
    for (Index head = 0; head < result.size[1]; ++head) {
      zero_rows(slice(result, 0, head, 0), begin, result.size[3]);
      zero_rows(slice(result, 0, head, end), result.size[2] - end, result.size[3]);
    }
  }

  static Matrix slice(const Tensor& t, Index batch, Index head, Index first_row) {
    if (!t.data) return {};
    const Index start = batch * t.stride[0] + head * t.stride[1] + first_row * t.stride[2];
    return {t.data + start * size_of(t.dtype), t.dtype, t.stride[2], t.stride[3]};
  }

 private:
  static Index offset(const Tensor& offsets, Index i) {
    return offsets.dtype == DType::kInt32 ? offsets.as<std::int32_t>()[i] : offsets.as<Index>()[i];
  }

  const AttentionProblem& p_;
};

inline Index heads_per_key_head(const AttentionProblem& p) {
  return p.key.size[1] ? p.query.size[1] / p.key.size[1] : 0;
}

// One head's row of the table. A distance is a key's number less the query's position.
struct RelativeBias {
  const float* row;
  Index radius;

  RelativeBias(const Tensor& table, Index head)
      : row(table ? table.as<float>() + head * table.size[1] : nullptr),
        radius(table.size[1] / 2) {}

  explicit operator bool() const { return row; }
  Index column(Index distance) const { return radius + std::clamp(distance, -radius, radius); }
  float at(Index distance) const { return row[column(distance)]; }
};

struct Head {
  const AttentionProblem& problem;
  Sequence sequence;
  Index number, key_head;
  Matrix mask, bias;
  float alibi_slope;
  RelativeBias relative_bias;

  Head(const AttentionProblem& p, const Sequence& s, Index head)
      : problem(p),
        sequence(s),
        number(head),
        key_head(head / heads_per_key_head(p)),
        mask(query_rows(p.mask)),
        bias(query_rows(p.bias)),
        alibi_slope(p.alibi_slopes ? p.alibi_slopes.as<float>()[head] : 0),
        relative_bias(p.relative_bias, head) {}

  Matrix query_rows(const Tensor& t, Index first = 0) const {
    return Sequences::slice(t, sequence.number, number, sequence.first_query + first);
  }
  Matrix key_rows(const Tensor& t, Index first = 0) const {
    return Sequences::slice(t, sequence.number, key_head, sequence.first_key + first);
  }

  Index position(Index query) const {
    return problem.top_left ? query : query + sequence.keys - sequence.queries;
  }

  // A query's window is the keys [first_key, end_key). Both grow with the query.
  Index first_key(Index query) const {
    return problem.window_left < 0 ? 0 : std::max<Index>(0, position(query) - problem.window_left);
  }
  Index end_key(Index query) const {
    if (problem.window_right < 0) return sequence.keys;
    return std::clamp<Index>(position(query) + problem.window_right + 1, 0, sequence.keys);
  }
};

}  // namespace ff::FF_ISA

// The queries that a task works on, and their tiles.
#pragma once

#include "attention/head.h"
#include "matmul/product.h"

namespace ff::FF_ISA {

// Queries [first, end) of one head.
struct QueryBlock {
  Head head;
  Index first, end;

  Index rows() const { return end - first; }
  int tiles() const { return ceil_div(rows(), kTile); }

  // The blocks of sums in this many products with the keys, less some for what masks may skip.
  Index prefetch_steps(int products) const {
    const Index across = ceil_div(head.problem.query.size[3], kBlockColumns);
    return products * (rows() / kBlockRows) * across * ceil_div(head.sequence.keys, kTile) * 3 / 4;
  }
  void prefetch(const Tensor& t, Prefetcher& ahead) const {
    ahead.add(head.query_rows(t, first), rows(), t.size[3]);
  }
  // Only the first keys: past them, there is enough arithmetic to each row to hide its load.
  void prefetch_keys(const Tensor& t, Prefetcher& ahead) const {
    ahead.add(head.key_rows(t), std::min<Index>(head.sequence.keys, 4 * kTile), t.size[3]);
  }
};

struct QueryTile {
  Index first;
  int count;

  QueryTile(const QueryBlock& block, int t)
      : first(block.first + t * kTile), count(std::min<Index>(kTile, block.end - first)) {}
};

}  // namespace ff::FF_ISA

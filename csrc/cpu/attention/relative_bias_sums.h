// The gradient of the relative bias: the sums of dS along its diagonals.
#pragma once

#include <vector>

#include "attention/scores.h"

namespace ff::FF_ISA {

// One head's sums for the table's columns from `first` on.
struct ColumnSums {
  double* sums = nullptr;
  Index first = 0;

  explicit operator bool() const { return sums; }

  void add_tile(const Head& head, QueryTile tile, Index first_key, KeySpan span,
                const float* grad_scores) const {
    const Diagonals diagonals(head, tile, first_key, span);
    float totals[Diagonals::kMost] = {};
    // Keys a vector apart add to the same vectors, which a load can take straight from a store.
    for (int phase = 0; phase < kLanes; ++phase) {
      for (int key = span.begin + phase; key < span.end; key += kLanes) {
        for_each_vector(tile.count, [&](Index query, int count) FF_LAMBDA {
          float* total = totals + diagonals.number(key, query);
          const Vec grad = load(grad_scores + key * kTileStride + query);
          store(total, load(total) + first_lanes(grad, count));
        });
      }
    }
    for (int i = 0; i <= diagonals.number(span.begin, tile.count - 1); ++i) {
      sums[head.relative_bias.column(diagonals.distance(i)) - first] += totals[i];
    }
  }
};

// Each head of each sequence has its own sums, so that their order does not depend on which thread
// ran what. They cover only the columns that the sequence reaches, which keeps them linear in size.
class RelativeBiasSums {
 public:
  // `parts(sequence)` is the number of tasks that may share one of its heads.
  template <class Parts>
  RelativeBiasSums(const AttentionProblem& p, const Tensor& grad, Parts&& parts) : grad_(grad) {
    if (!grad) return;
    const Sequences sequences(p);
    Index size = 0;
    for (Index i = 0; i < sequences.count(); ++i) {
      const Sequence s = sequences[i];
      const Head head(p, s, 0);
      const Index first = head.relative_bias.column(-head.position(s.queries - 1));
      const Index last = head.relative_bias.column(s.keys - 1 - head.position(0));
      shares_.push_back({size, first, s.queries && s.keys ? last + 1 - first : 0, parts(s)});
      size += grad.size[0] * shares_.back().parts * shares_.back().columns;
    }
    sums_.resize(size);
  }

  ColumnSums of(const Head& head, Index part) {
    if (!grad_) return {};
    const Share& share = shares_[head.sequence.number];
    return {sums_.data() + share.at(head.number, part), share.first};
  }

  void add_up(int threads) const {
    if (!grad_) return;
    run_tasks(grad_.size[0], threads, [&] {
      return [&](Index head) {
        std::vector<double> totals(grad_.size[1]);
        for (const Share& share : shares_) {
          for (Index part = 0; part < share.parts; ++part) {
            const double* sums = sums_.data() + share.at(head, part);
            for (Index i = 0; i < share.columns; ++i) totals[share.first + i] += sums[i];
          }
        }
        std::copy(totals.begin(), totals.end(), grad_.as<float>() + head * grad_.size[1]);
      };
    });
  }

 private:
  struct Share {
    Index start, first, columns, parts;

    Index at(Index head, Index part) const { return start + (head * parts + part) * columns; }
  };

  const Tensor& grad_;
  std::vector<Share> shares_;
  std::vector<double> sums_;
};

}  // namespace ff::FF_ISA

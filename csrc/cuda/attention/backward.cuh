// The backward pass. A block owns a tile of keys and walks down the queries of every head that
// shares them. With P the weights after dropout and dS the gradient of the scores:
//
//   S = Q Kᵀ    dP = dO Vᵀ    dV += Pᵀ dO    dK += dSᵀ Q    dQ += dS K
//
// dK and dV stay in registers, and dQ is added to global memory. `Schedule` is as in forward.cuh.
#pragma once

#include "attention/dropout.cuh"
#include "attention/operands.cuh"
#include "attention/softmax.cuh"

namespace ff::attention {

template <typename Config, typename Schedule>
class BackwardHead {
 public:
  using Scores = typename Schedule::Scores;
  using KeyGradient = typename Schedule::KeyGradient;
  using QueryGradient = typename Schedule::QueryGradient;  // some of its columns
  using Tile = Visit<Config::kKeys>;

  FF_DEVICE BackwardHead(const BackwardParams& params, const Sequence& sequence)
      : params_(params),
        problem_(params.problem),
        sequence_(sequence),
        operands_(problem_, sequence),
        mask_(problem_, sequence) {}

  // Adds this query head's share to the gradients, which are still to be scaled.
  FF_DEVICE void run(int first_key, int split, KeyGradient& grad_key, KeyGradient& grad_value) {
    const TileRange range = mask_.band.query_tiles(first_key);
    Tile tile = {range.begin, first_key, mask_.present_keys(first_key), 0};
    if (tile.keys.empty()) return;
    tile = mask_.seek_queries(range.begin, tile, range.end);

    Schedule schedule;
    schedule.start(factors(tile));
    while (tile.first_query < range.end) {
      const Tile next = mask_.seek_queries(tile.first_query + Config::kQueries, tile, range.end);
      Scores scores, gradient;
      RowTerms rows[Scores::kRows];
      schedule.multiply_scores(scores, gradient, factors(tile),
                               [&] { load_row_terms(rows, tile); });
      differentiate(scores, gradient, rows, tile);
      schedule.multiply_gradients(grad_key, grad_value, scores, gradient, factors(tile),
                                  factors(next), [&](const QueryGradient& part, int first_column) {
                                    add_query_gradient(part, first_column, tile, split);
                                  });
      tile = next;
    }
  }

 private:
  FF_DEVICE BackwardFactors<Config> factors(const Tile& tile) const {
    const auto grad_out = operands_.query_tile(params_.grad_out, problem_.value_width, tile);
    return {{operands_.query(tile), operands_.key(tile)}, {grad_out, operands_.value(tile)}};
  }

  FF_DEVICE void load_row_terms(RowTerms (&rows)[Scores::kRows], const Tile& tile) const {
    const int query = tile.first_query + recomputed(Scores::row());
    const auto all = operands_.template by_query<const RowTerms>(params_.row_terms);
    const RowTerms* address = all.row(query);
#pragma unroll
    for (int i = 0; i < Scores::kRows; ++i) {
      rows[i] = {infinity(), 0, 0, 0};  // no weight for a query past the sequence's end
      if (Scores::row_step(i) < sequence_.queries.count - query) rows[i] = *address;
      address = all.below(address, Scores::row_step(i + 1) - Scores::row_step(i));
    }
  }

  // From S and dP to P and dS, in place.
  FF_DEVICE void differentiate(Scores& scores, Scores& gradient,
                               const RowTerms (&rows)[Scores::kRows], const Tile& tile) const {
    Scores cap_slope;
    add_score_terms<Config>(scores, problem_, sequence_, tile.first_query, tile.first_key,
                            [&](int i, int j, float slope) { cap_slope.x[i][j] = slope; });
    mask_.apply(scores, tile);
    Scores::for_each([&](int i, int j) {
      scores.x[i][j] = unnormalised_weight(scores.x[i][j], rows[i].maximum, problem_.log2_unit) *
                       rows[i].inverse_sum;
    });

    const auto through_softmax = [&](int i, int j, bool kept) {
      const float kept_gradient = kept ? gradient.x[i][j] : 0;
      gradient.x[i][j] = scores.x[i][j] * fmaf(kept_gradient, rows[i].keep_scale, -rows[i].delta);
      if (!kept) scores.x[i][j] = 0;
    };
    if (problem_.seed) {
      draw_dropout<Scores>(problem_, sequence_, tile.first_query, tile.first_key, through_softmax);
    } else {
      Scores::for_each([&](int i, int j) { through_softmax(i, j, true); });
    }

    if (Config::kPlain) return;
    if (params_.grad_bias.data) {
      for_each_pair<Scores, float>(
          params_.grad_bias, sequence_, tile.first_query, tile.first_key,
          [&](int i, int j, float* sum) { atomicAdd(sum, gradient.x[i][j]); },
          params_.bias_row_mask);
    }
    if (Config::kRelative && params_.grad_relative_bias.sums) {
      RelativeBias<Config, Scores>(problem_, sequence_, tile.first_query, tile.first_key)
          .add_gradient(gradient, params_.grad_relative_bias);
    }
    if (problem_.softcap != 0) {
      Scores::for_each([&](int i, int j) { gradient.x[i][j] *= cap_slope.x[i][j]; });
    }
  }

  // An element of a split's copy always falls to the same thread, whose additions keep their order.
  FF_DEVICE void add_query_gradient(const QueryGradient& part, int first_column, const Tile& tile,
                                    int split) const {
    Matrix<float> sums = operands_.template by_query<float>(params_.grad_query);
    sums.data = advance(sums.data, static_cast<u32>(split) * params_.split_stride) + first_column;
    const auto add_run = [&](int i, int j, float* run) {
#pragma unroll
      for (int step = 0; step < QueryGradient::Across::kRun; ++step) {
        atomicAdd(run + step, part.x[i][j + step] * problem_.scale);
      }
    };
    QueryGradient::for_each_run(sums, tile.first_query, sequence_.queries.count,
                                problem_.key_width - first_column, add_run);
  }

  const BackwardParams& params_;
  const Problem& problem_;
  const Sequence& sequence_;
  const Operands<Config> operands_;
  const Mask<Config, Scores> mask_;
};

template <typename Config, template <typename> class Schedule>
FF_DEVICE void backward(const BackwardParams& params) {
  using T = typename Config::Element;
  const Problem& problem = params.problem;
  const Work work = find_work<Owner::kKeys, Config::kKeys>(problem, params.grid);
  if (work.tile >= params.splits) return;

  for (int first_key = work.tile * Config::kKeys; first_key < work.sequence.keys.count;
       first_key += params.splits * Config::kKeys) {
    typename Schedule<Config>::KeyGradient grad_key, grad_value;
    Sequence sequence = work.sequence;
    for (sequence.head *= problem.group;; ++sequence.head) {
      BackwardHead<Config, Schedule<Config>>(params, sequence)
          .run(first_key, work.tile, grad_key, grad_value);
      if ((sequence.head + 1u) % problem.group == 0) break;
    }

    const Operands<Config> operands(problem, sequence);
    grad_key.scale(problem.scale);
    grad_key.store(operands.template by_key<T>(params.grad_key), first_key, sequence.keys.count,
                   problem.key_width);
    grad_value.scale(problem.keep_scale);
    grad_value.store(operands.template by_key<T>(params.grad_value), first_key, sequence.keys.count,
                     problem.value_width);
  }
}

}  // namespace ff::attention

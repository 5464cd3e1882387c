// The forward pass. A block owns a tile of queries and walks along their keys.
//
// `Schedule` owns shared memory and does the two products. Each of its steps is also told what
// comes next, and starts loading that before it multiplies.
#pragma once

#include "attention/dropout.cuh"
#include "attention/operands.cuh"
#include "attention/softmax.cuh"

namespace ff::attention {

template <typename Config, typename Out, typename Softmax>
FF_DEVICE void store_outputs(const ForwardParams& params, const Operands<Config>& operands,
                             int first_query, int queries, Out& out, const Softmax& softmax) {
  using T = typename Config::Element;
  const int width = params.problem.value_width;
  out.store(operands.template by_query<T>(params.out), first_query, queries, width);
  if (!kSame<T, float> && params.remainder.data) {
    Out::for_each([&](int i, int j) { out.x[i][j] -= rounded<T>(out.x[i][j]); });
    out.store(operands.template by_query<T>(params.remainder), first_query, queries, width);
  }
  Out::for_each_run(operands.template by_query<float2>(params.stats), first_query, queries, 1,
                    [&](int i, int j, float2* stats) {
                      if (j == 0) *stats = make_float2(softmax.maximum[i], softmax.sum[i]);
                    });
}

template <typename Config, template <typename> class Schedule>
FF_DEVICE void forward(const ForwardParams& params) {
  using Scores = typename Schedule<Config>::Scores;
  const Problem& problem = params.problem;
  const Work work = find_work<Owner::kQueries, Config::kQueries>(problem, params.grid);
  const Sequence& sequence = work.sequence;
  // Last tile first: under a causal mask it has the most keys, and short blocks should end the
  // grid.
  const int tiles = ceil_div(sequence.queries.count, Config::kQueries);
  if (work.tile >= tiles) return;
  const int first_query = (tiles - 1 - work.tile) * Config::kQueries;

  const Operands<Config> operands(problem, sequence);
  const Mask<Config, Scores> mask(problem, sequence);
  const TileRange range = mask.band.key_tiles(first_query);
  auto tile = mask.seek_keys(first_query, range.begin, range.end);
  const auto query = operands.query(tile);

  Schedule<Config> schedule;
  typename Schedule<Config>::Out out;
  OnlineSoftmax<Scores> softmax;
  schedule.start({query, operands.key(tile)});
  while (tile.first_key < range.end) {
    const auto next = mask.seek_keys(first_query, tile.first_key + Config::kKeys, range.end);
    Scores scores;
    schedule.multiply_keys(scores, {query, operands.key(tile)}, operands.value(tile));
    add_score_terms<Config>(scores, problem, sequence, first_query, tile.first_key,
                            [](int, int, float) {});
    mask.apply(scores, tile);
    softmax.update(scores, out, problem.log2_unit);
    if (problem.seed) {
      draw_dropout<Scores>(problem, sequence, first_query, tile.first_key,
                           [&](int i, int j, bool kept) {
                             if (!kept) scores.x[i][j] = 0;
                           });
    }
    schedule.multiply_values(out, scores, operands.value(tile), {query, operands.key(next)});
    tile = next;
  }
  softmax.finish(out, problem.keep_scale);
  store_outputs(params, operands, first_query, sequence.queries.count, out, softmax);
}

}  // namespace ff::attention

// How the tensor-core product moves its operands. Its arithmetic is too fast to hide a second load
// of anything, so what a block owns stays on the SM and only the other side streams.
#pragma once

#include "attention/mma_product.cuh"
#include "attention/operands.cuh"

namespace ff::attention::mma {

template <typename Config>
struct Tiles {
  static_assert(kSame<typename Config::Element, Half>);
  using ByQuery = SharedTile<Half, Config::kQueries, Config::kHead>;
  using ByKey = SharedTile<Half, Config::kKeys, Config::kHead>;
  using QueryStage = Stage<Half, ByQuery, Config::kWarps * kWarpSize>;
  using KeyStage = Stage<Half, ByKey, Config::kWarps * kWarpSize>;
};

// Q and the weights live in registers. K is written while V's readers finish and the other way
// round, so each product needs one barrier.
template <typename Config>
class Forward {
  using KeyTile = typename Operands<Config>::KeyTile;

 public:
  using Scores = Fragment<Layout<Config::kQueries, Config::kKeys, Config::kWarps, 1>>;
  using Out = Fragment<Layout<Config::kQueries, Config::kHead, Config::kWarps, 1>>;

  FF_DEVICE void start(const Factors<Config>& first) {
    typename Tiles<Config>::QueryStage query_stage;
    query_stage.fetch(first.by_query);
    stage_.fetch(first.by_key);
    query_stage.commit(shared().query);
    __syncthreads();
    const int origin = Left::template origin<Depth::kAlongRows, typename Tiles<Config>::ByQuery>(
        Scores::warp_row());
#pragma unroll
    for (int depth = 0; depth < Config::kHead; depth += kStepDepth) {
      query_[depth / kStepDepth] =
          Left::template load<Depth::kAlongRows>(shared().query, origin, depth);
    }
    __syncthreads();
  }

  FF_DEVICE void multiply_keys(Scores& scores, const Factors<Config>&, const KeyTile& value) {
    stage_.commit(shared().streamed.key);
    stage_.fetch(value);
    __syncthreads();
    multiply_held<Depth::kAlongRows>(
        scores, [&](int depth) { return query_[depth / kStepDepth]; }, shared().streamed.key);
  }

  FF_DEVICE void multiply_values(Out& out, const Scores& weights, const KeyTile&,
                                 const Factors<Config>& next) {
    stage_.commit(shared().streamed.value);
    stage_.fetch(next.by_key);
    __syncthreads();
    multiply_held<Depth::kDownColumns>(
        out, [&](int depth) { return Left::round(weights, depth); }, shared().streamed.value);
  }

 private:
  using Left = Operand<Scores::kWarpRows>;

  union Buffers {
    typename Tiles<Config>::ByQuery query;
    struct {
      typename Tiles<Config>::ByKey key, value;
    } streamed;
  };

  static FF_DEVICE Buffers& shared() { return shared_memory<Buffers>(); }

  Left query_[Config::kHead / kStepDepth];
  typename Tiles<Config>::KeyStage stage_;
};

// dQ needs dS along one axis and dK along the other, so P and dS pass through shared memory, and
// every product gets square warp tiles in return. They take V's place there, and V is written again
// from registers for each tile: that is what fits the tiles into Turing's 64 KB.
template <typename Config>
class Backward {
 public:
  using Scores = typename Squares<Config::kQueries, Config::kKeys, Config::kWarps>::Sums;
  using KeyGradient = typename Squares<Config::kKeys, Config::kHead, Config::kWarps>::Sums;
  using QueryGradient = typename Squares<Config::kQueries, Config::kHead, Config::kWarps>::Sums;

  FF_DEVICE void start(const BackwardFactors<Config>& first) {
    typename Tiles<Config>::KeyStage key_stage;
    key_stage.fetch(first.scores.by_key);
    value_stage_.fetch(first.gradient.by_key);
    fetch_queries(first);
    __syncthreads();
    key_stage.commit(shared().key);
  }

  template <typename LoadMore>
  FF_DEVICE void multiply_scores(Scores& scores, Scores& gradient, const BackwardFactors<Config>&,
                                 LoadMore load_more) {
    load_more();
    __syncthreads();
    query_stage_.commit(shared().query);
    grad_stage_.commit(shared().grad_out);
    value_stage_.commit(shared().value);
    __syncthreads();
    multiply<Depth::kAlongRows, Depth::kAlongRows>(scores, shared().query, shared().key);
    multiply<Depth::kAlongRows, Depth::kAlongRows>(gradient, shared().grad_out, shared().value);
  }

  template <typename Emit>
  FF_DEVICE void multiply_gradients(KeyGradient& key_sums, KeyGradient& value_sums,
                                    const Scores& weights, const Scores& gradient,
                                    const BackwardFactors<Config>&,
                                    const BackwardFactors<Config>& next, Emit emit) {
    auto& pairs = shared().pairs;
    __syncthreads();
    write(pairs.weights, weights);
    write(pairs.gradient, gradient);
    fetch_queries(next);
    __syncthreads();
    multiply<Depth::kDownColumns, Depth::kDownColumns>(value_sums, pairs.weights,
                                                       shared().grad_out);
    multiply<Depth::kDownColumns, Depth::kDownColumns>(key_sums, pairs.gradient, shared().query);
    QueryGradient query_sums;
    multiply<Depth::kAlongRows, Depth::kDownColumns>(query_sums, pairs.gradient, shared().key);
    emit(query_sums, 0);
  }

 private:
  struct Pairwise {
    SharedTile<Half, Config::kQueries, Config::kKeys> weights, gradient;
  };

  struct Buffers {
    typename Tiles<Config>::ByQuery query, grad_out;
    typename Tiles<Config>::ByKey key;
    union {
      typename Tiles<Config>::ByKey value;
      Pairwise pairs;
    };
  };

  static FF_DEVICE Buffers& shared() { return shared_memory<Buffers>(); }

  FF_DEVICE void fetch_queries(const BackwardFactors<Config>& tile) {
    query_stage_.fetch(tile.scores.by_query);
    grad_stage_.fetch(tile.gradient.by_query);
  }

  typename Tiles<Config>::QueryStage query_stage_, grad_stage_;
  typename Tiles<Config>::KeyStage value_stage_;
};

}  // namespace ff::attention::mma

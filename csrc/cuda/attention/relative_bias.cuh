// The relative bias, a term for each diagonal of the scores, and its gradient.
#pragma once

#include "attention/band.cuh"
#include "attention/fragment.cuh"
#include "common/block.cuh"

namespace ff::attention {

// One head's row of the table, as a tile meets it.
template <typename Config, typename Scores>
class RelativeBias {
 public:
  FF_DEVICE RelativeBias(const Problem& problem, const Sequence& sequence, int first_query,
                         int first_key)
      : problem_(problem),
        sequence_(sequence),
        corner_(Band<kQueries, kKeys>(problem, sequence).ahead(first_query, first_key)) {}

  FF_DEVICE void add(Scores& scores) const {
    const float* row = problem_.relative_bias + middle();
    if (is_beyond_radius()) {
      const float bias = __ldg(row + clamped(corner_));
      return Scores::for_each([&](int i, int j) { scores.x[i][j] += bias; });
    }
    const int ahead = corner_ + recomputed(Scores::column() - Scores::row());
    Scores::for_each([&](int i, int j) {
      scores.x[i][j] += __ldg(row + clamped(ahead + Scores::column_step(j) - Scores::row_step(i)));
    });
  }

  // Sums each diagonal in a fixed order, through the block's scratch memory. The whole block calls,
  // and meets at another barrier before it calls again.
  FF_DEVICE void add_gradient(const Scores& gradient, const RelativeGradient& target) const {
    float* tile = target.scratch + u64{recomputed(blockIdx.x)} * kScratchFloats;
    float* totals = tile + kQueries * kKeys;
    const bool is_beyond = is_beyond_radius();
    if (is_beyond) {  // any diagonal will do for a warp's total
      float total = 0;
      Scores::for_each([&](int i, int j) { total += gradient.x[i][j]; });
      total = warp_sum(total);
      if (lane_index() == 0) totals[recomputed(warp_index())] = total;
    } else {
      gradient.store(Matrix<float>{tile, 0, 0, kKeys * sizeof(float) / kStrideUnit}, 0, kQueries,
                     kKeys);
      __syncthreads();
      sum_diagonals(tile, totals);
    }
    __syncthreads();
    if (warp_index() != 0) return;
    const u32 batch = problem_.queries.offsets ? 0 : recomputed(sequence_.batch);
    const u64 copy = u64{batch} * target.slots + recomputed(blockIdx.x) % target.slots;
    add_totals(totals, is_beyond ? Config::kWarps : kDiagonals,
               target.sums + copy * target.copy_stride + middle());
  }

 private:
  static constexpr int kQueries = Config::kQueries, kKeys = Config::kKeys;
  // Diagonal 0 holds the last query's first key.
  static constexpr int kDiagonals = kQueries + kKeys - 1;
  static constexpr int kScratchFloats = kQueries * kKeys + kQueries + kKeys;

  FF_DEVICE u64 middle() const {
    const u32 radius = problem_.radius;
    return u64{recomputed<u32>(sequence_.head)} * (2 * radius + 1) + radius;
  }
  FF_DEVICE int clamped(int ahead) const {
    return max(-problem_.radius, min(ahead, problem_.radius));
  }
  FF_DEVICE bool is_beyond_radius() const {
    return clamped(corner_ - (kQueries - 1)) == clamped(corner_ + (kKeys - 1));
  }

  // Neighbouring threads read neighbouring floats of one row.
  static FF_DEVICE void sum_diagonals(const float* tile, float* totals) {
    for (int n = recomputed(threadIdx.x); n < kDiagonals; n += Config::kWarps * kWarpSize) {
      float total = 0;
#pragma unroll 4
      for (int query = 0; query < kQueries; ++query) {
        const u32 key = n + query - (kQueries - 1);
        if (key < kKeys) total += tile[query * kKeys + key];
      }
      totals[n] = total;
    }
  }

  // One warp calls. It adds once to each sum, so the two ends first gather their many diagonals.
  FF_DEVICE void add_totals(const float* totals, int count, float* sums) const {
    float behind = 0, beyond = 0;
#pragma unroll 1
    for (int n = recomputed(lane_index()); n < count; n += kWarpSize) {
      const int ahead = corner_ - (kQueries - 1) + n;
      if (ahead <= -problem_.radius) {
        behind += totals[n];
      } else if (ahead >= problem_.radius) {
        beyond += totals[n];
      } else {
        atomicAdd(sums + ahead, totals[n]);
      }
    }
    behind = warp_sum(behind), beyond = warp_sum(beyond);
    if (lane_index() != 0) return;
    if (behind != 0) atomicAdd(sums - problem_.radius, behind);
    if (beyond != 0) atomicAdd(sums + problem_.radius, beyond);
  }

  const Problem& problem_;
  const Sequence& sequence_;
  const int corner_;  // how far the tile's first key lies ahead of its first query
};

}  // namespace ff::attention

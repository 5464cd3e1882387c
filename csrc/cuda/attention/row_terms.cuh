// The backward pass's first kernel: what it needs of each query, gathered into one 16-byte load.
// On its way it zeroes the sums of dQ, which saves a launch.
#pragma once

#include "attention/params.cuh"
#include "attention/softmax.cuh"
#include "common/vector.cuh"

namespace ff::attention {

template <typename T, int kLanesPerRow>
FF_DEVICE void row_terms(const RowTermsParams& params) {
  constexpr int kElements = 16 / sizeof(T);
  const i64 index = (i64{blockIdx.x} * blockDim.x + threadIdx.x) / kLanesPerRow;
  const int lane = threadIdx.x % kLanesPerRow;
  const bool exists = index < params.total_rows;

  float delta = 0;
  if (exists) {
    const i64 plane = index / params.rows;
    const int batch = plane / params.heads, head = plane % params.heads, row = index % params.rows;
    const auto load = [&](float* values, const Rows& rows, int column) {
      load_floats<kElements>(values, rows.matrix<const T>(batch, head, 0).row(row) + column);
    };
    for (int column = lane * kElements; column < params.value_width;
         column += kLanesPerRow * kElements) {
      float value[kElements], lost[kElements] = {}, grad[kElements];
      load(value, params.out, column);
      load(grad, params.grad_out, column);
      if (params.remainder.data) load(lost, params.remainder, column);
#pragma unroll
      for (int i = 0; i < kElements; ++i) delta = fmaf(value[i] + lost[i], grad[i], delta);
    }
    float* sums = params.grad_query.matrix<float>(batch, head, 0).row(row);
    for (int column = lane * 4; column < params.key_width; column += kLanesPerRow * 4) {
      Vector<float>{}.store(sums + column);
    }
  }
  delta = warp_sum<kLanesPerRow>(delta);
  if (exists && lane == 0) {
    const float2 stats = params.stats[index];
    // Where one key has all the weight dS is 0, of which dP - delta would leave the rounding.
    const float varies = stats.y != 1;
    params.row_terms[index] = {stats.x, inverse_sum(stats.y), varies * params.keep_scale,
                               varies * delta};
  }
}

}  // namespace ff::attention

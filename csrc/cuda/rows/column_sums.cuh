// Adds up the partial column sums that a backward kernel left. The order is fixed, where atomics
// would make the gradients of weights and biases differ from run to run.
#pragma once

#include "common/block.cuh"
#include "common/numeric.cuh"

namespace ff {

struct ColumnSumsParams {
  const float* partial;  // [gridDim.y, rows, width]
  void* out[3];          // [width], for each blockIdx.y
  int rows, width;
};

// A block takes 32 columns, and its warps share out the rows.
template <typename First, typename Second, typename Third, int kWarps>
FF_DEVICE void column_sums(const ColumnSumsParams& p) {
  auto& s_sums = shared_memory<float[kWarps][kWarpSize]>();
  const int column = blockIdx.x * kWarpSize + lane_index();
  const float* partial = p.partial + i64{blockIdx.y} * p.rows * p.width + column;
  float sum = 0;
  if (column < p.width) {
#pragma unroll 8
    for (int row = warp_index(); row < p.rows; row += kWarps) sum += partial[i64{row} * p.width];
  }
  s_sums[warp_index()][lane_index()] = sum;
  __syncthreads();
  if (warp_index() > 0 || column >= p.width) return;
#pragma unroll
  for (int warp = 1; warp < kWarps; ++warp) sum += s_sums[warp][lane_index()];
  if (blockIdx.y == 0) {
    static_cast<First*>(p.out[0])[column] = from_float<First>(sum);
  } else if (blockIdx.y == 1) {
    static_cast<Second*>(p.out[1])[column] = from_float<Second>(sum);
  } else {
    static_cast<Third*>(p.out[2])[column] = from_float<Third>(sum);
  }
}

}  // namespace ff

// Adds up the partial column sums that a backward kernel left. The order is fixed, where atomics
// would make the gradients of weights and biases differ from run to run.
#pragma once

#include "common/block.cuh"
#include "common/numeric.cuh"

namespace ff {

constexpr int kMostSums = 12;

// An entry for each blockIdx.y.
struct ColumnSumsParams {
  const float* partial[kMostSums];  // [rows, width]
  void* out[kMostSums];
  int rows[kMostSums], width[kMostSums];
};

// A block takes 32 columns, and its warps share out the rows.
template <typename T, int kWarps>
FF_DEVICE void column_sums(const ColumnSumsParams& p) {
  const int rows = p.rows[blockIdx.y], width = p.width[blockIdx.y];
  if (blockIdx.x * kWarpSize >= width) return;
  auto& s_sums = shared_memory<float[kWarps][kWarpSize]>();
  const int column = blockIdx.x * kWarpSize + lane_index();
  const float* partial = p.partial[blockIdx.y] + column;
  float sum = 0;
  if (column < width) {
#pragma unroll 8
    for (int row = warp_index(); row < rows; row += kWarps) sum += partial[i64{row} * width];
  }
  s_sums[warp_index()][lane_index()] = sum;
  __syncthreads();
  if (warp_index() > 0 || column >= width) return;
#pragma unroll
  for (int warp = 1; warp < kWarps; ++warp) sum += s_sums[warp][lane_index()];
  static_cast<T*>(p.out[blockIdx.y])[column] = from_float<T>(sum);
}

}  // namespace ff

// The tile product on tensor cores: fp16 operands read by ldmatrix, and fp32 sums.
#pragma once

#include "attention/shared_tile.cuh"
#include "common/block.cuh"

namespace ff::attention::mma {

// Each warp has a rectangle of the tile, made of the 16 × 8 results of mma.m16n8k8.
template <int kTileRows, int kTileColumns, int kDown, int kAcross>
struct Layout {
  static constexpr int kWarpRows = kTileRows / kDown, kWarpColumns = kTileColumns / kAcross;
  static_assert(kWarpRows % 16 == 0 && kWarpColumns % 16 == 0, "ldmatrix reads 16 × 16 at once");
  static constexpr int kRowLanes = 0b00011;
  using Down = Axis<1, 8, kWarpRows / 8>;
  using Across = Axis<2, 8, kWarpColumns / 4>;

  static FF_DEVICE int warp_row() { return warp_index() / kAcross % kDown * kWarpRows; }
  static FF_DEVICE int warp_column() { return warp_index() % kAcross * kWarpColumns; }
  static FF_DEVICE int row() { return warp_row() + lane_index() / 4; }
  static FF_DEVICE int column() { return warp_column() + lane_index() % 4 * 2; }
};

// Rectangles 32 wide where the tile allows it: the squarer, the less shared memory is read.
template <int kTileRows, int kTileColumns, int kWarps>
struct Squares {
  static constexpr int kWanted = kWarps * 32 > kTileColumns ? kWarps * 32 / kTileColumns : 1;
  static constexpr int kDown = kWanted < kTileRows / 16 ? kWanted : kTileRows / 16;
  using Sums = Fragment<Layout<kTileRows, kTileColumns, kDown, kWarps / kDown>>;
};

constexpr int kStepDepth = 16;

// One side of a product: kExtent rows or columns at sixteen depths, as 8 × 8 matrices. The left and
// the right operand of the instruction have the same layout in those terms.
template <int kExtent>
struct Operand {
  u32 pairs[kExtent / 8][2];

  // The row of a 16 × 16 block that this lane names to ldmatrix.
  template <Depth kDepth, typename Tile>
  static FF_DEVICE int origin(int first) {
    const int lane = lane_index(), depth = lane / 16 * 8;
    return recomputed(kDepth == Depth::kAlongRows
                          ? Tile::offset(first + lane % 16, depth)
                          : Tile::offset(depth + lane % 8, first + (lane & 8)));
  }

  template <Depth kDepth, typename Tile>
  static FF_DEVICE Operand load(Tile& tile, int start, int depth) {
    constexpr bool kTransposed = kDepth == Depth::kDownColumns;
    Operand operand;
#pragma unroll
    for (int step = 0; step < kExtent; step += 16) {
      u32 matrices[4];
      ptx::ldmatrix<kTransposed>(
          matrices, kTransposed ? tile.at(start, depth, step) : tile.at(start, step, depth));
#pragma unroll
      for (int m = 0; m < 4; ++m) operand.pairs[step / 8 + m % 2][m / 2] = matrices[m];
    }
    return operand;
  }

  // A product's result has the layout of a left operand, so it need not leave its registers.
  template <typename Sums>
  static FF_DEVICE Operand round(const Sums& sums, int depth) {
    Operand operand;
#pragma unroll
    for (int i = 0; i < Sums::kRows; ++i) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int j = Sums::Across::index(depth + 8 * half);
        operand.pairs[i][half] = pack_pair<Half>(sums.x[i][j], sums.x[i][j + 1]);
      }
    }
    return operand;
  }
};

template <typename Sums>
FF_DEVICE void multiply_step(Sums& sums, const Operand<Sums::kWarpRows>& a,
                             const Operand<Sums::kWarpColumns>& b) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    Sums::template for_each<2, 2>([&](int i, int j) {
      float c[4] = {sums.x[i][j], sums.x[i][j + 1], sums.x[i + 1][j], sums.x[i + 1][j + 1]};
      ptx::mma_m16n8k8(c, a.pairs[i][half], a.pairs[i + 1][half], b.pairs[j / 2][half]);
#pragma unroll
      for (int n = 0; n < 4; ++n) sums.x[i + n / 2][j + n % 2] = c[n];
    });
  }
}

// Adds left · right to `sums`, where `left(depth)` gives the warp's left operand from registers.
template <Depth kRight, typename Sums, typename Left, typename Right>
FF_DEVICE void multiply_held(Sums& sums, Left left, Right& right) {
  using B = Operand<Sums::kWarpColumns>;
  const int origin = B::template origin<kRight, Right>(Sums::warp_column());
#pragma unroll
  for (int depth = 0; depth < depth_of<kRight, Right>(); depth += kStepDepth) {
    multiply_step(sums, left(depth), B::template load<kRight>(right, origin, depth));
  }
}

// The same with both operands in shared memory.
template <Depth kLeft, Depth kRight, typename Sums, typename Left, typename Right>
FF_DEVICE void multiply(Sums& sums, Left& left, Right& right) {
  static_assert(depth_of<kLeft, Left>() == depth_of<kRight, Right>());
  using A = Operand<Sums::kWarpRows>;
  const int origin = A::template origin<kLeft, Left>(Sums::warp_row());
  multiply_held<kRight>(
      sums, [&](int depth) { return A::template load<kLeft>(left, origin, depth); }, right);
}

}  // namespace ff::attention::mma

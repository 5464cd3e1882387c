// Runs attention's own loads and stores on a tile that notes every address that it is asked for.
#pragma once

#include "attention/kernels.cuh"

namespace ff {

using namespace attention;

struct SpyParams {
  const void* in;
  int* out;      // [threads, kMostAccesses, 2]: the byte offset, and what it would be unswizzled
  int argument;  // an Access
};

constexpr int kMostAccesses = 256, kWarps = 4;
enum Access { kCommit, kWriteWeights, kProductAlongRows, kProductDownColumns };

template <typename E, int kColumns>
struct Spy : SharedTile<E, 64, kColumns> {
  using Tile = SharedTile<E, 64, kColumns>;
  int* notes[kWarps * kWarpSize];

  FF_DEVICE E* at(int origin, int row_step, int column_step) {
    E* const address = Tile::at(origin, row_step, column_step);
    const int offset = reinterpret_cast<u8*>(address) - this->bytes;
    *notes[threadIdx.x]++ = offset;
    *notes[threadIdx.x]++ = offset ^ Tile::swizzle(offset / Tile::kPitch) * kVectorBytes;
    return address;
  }
};

template <typename T, typename E, int kColumns, typename Scores, typename Multiply>
FF_DEVICE void spy_on(const SpyParams& params, Multiply multiply) {
  auto& tile = shared_memory<Spy<E, kColumns>>();
  tile.notes[threadIdx.x] = params.out + threadIdx.x * kMostAccesses * 2;
  if (params.argument == kCommit) Stage<T, Spy<E, kColumns>, kWarps * kWarpSize>{}.commit(tile);
  if (params.argument == kWriteWeights) write(tile, Scores{});
  if (params.argument >= kProductAlongRows) multiply(tile, params.argument == kProductAlongRows);
}

template <typename T, int kColumns>
FF_DEVICE void spy_on_fma(const SpyParams& params) {
  namespace fma = attention::fma;
  using Weights = Fragment<fma::ScoreLayout<64, kColumns, kWarps>>;
  spy_on<T, float, kColumns, Weights>(params, [](auto& tile, bool along_rows) {
    Fragment<fma::ScoreLayout<64, 64, kWarps>> scores;
    Fragment<fma::HeadLayout<kColumns, kColumns, kColumns / 16, 4>> sums;
    if (along_rows) fma::multiply<Depth::kAlongRows, Depth::kAlongRows>(scores, tile, tile);
    if (!along_rows) fma::multiply<Depth::kDownColumns, Depth::kDownColumns>(sums, tile, tile);
  });
}

template <int kColumns>
FF_DEVICE void spy_on_mma(const SpyParams& params) {
  using Weights = typename mma::Squares<64, kColumns, kWarps>::Sums;
  spy_on<Half, Half, kColumns, Weights>(params, [](auto& tile, bool along_rows) {
    typename mma::Squares<64, 64, kWarps>::Sums scores;
    typename mma::Squares<kColumns, kColumns, kWarps>::Sums sums;
    if (along_rows) mma::multiply<Depth::kAlongRows, Depth::kAlongRows>(scores, tile, tile);
    if (!along_rows) mma::multiply<Depth::kDownColumns, Depth::kDownColumns>(sums, tile, tile);
  });
}

}  // namespace ff

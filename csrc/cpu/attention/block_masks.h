// The masks of a block of queries, one tile of keys after another.
//
// Models often write a mask as a bias of finfo.min, -1e9 or -1e4. Such a key's weight is exactly
// zero if its query also sees a key with an ordinary bias, and no score can bridge the gap. Where
// a block can show both, it removes those keys as it removes the ones at -inf.
#pragma once

#include <cmath>

#include "attention/mask.h"
#include "attention/query_block.h"
#include "simd/threads.h"

namespace ff::FF_ISA {

// NaN if any element is, since its bits are the largest.
__attribute__((noinline)) inline float largest_magnitude(Matrix m, Index rows, Index columns) {
  IntVec largest = {};
  with_elements(m.data, m.dtype, [&](auto* elements) FF_LAMBDA {
    for (Index row = 0; row < rows; ++row, elements += m.row_stride) {
      for_each_vector(columns, [&](Index i, int count) FF_LAMBDA {
        const auto bits =
            IntVec(abs(load_floats(elements + i * m.column_stride, count, m.column_stride)));
        largest = bits > largest ? bits : largest;
      });
    }
  });
  for (int lane = 1; lane < kLanes; ++lane) largest[0] = std::max<int>(largest[0], largest[lane]);
  return Vec(largest)[0];
}

class BlockMasks {
 public:
  explicit BlockMasks(int tiles) : masks_(tiles), tiles_(tiles) {}

  const TileMask& operator[](int t) const { return masks_[t]; }

  void begin(const Head& head) {
    for (int t = 0; t < tiles_; ++t) masks_[t].bias_floor = -kInfinity;
    may_raise_floors_ = head.bias && !head.relative_bias && !head.alibi_slope;
  }

  // Returns the keys of the tile that any query sees.
  KeySet scan(const QueryBlock& block, Index first_key) {
    if (may_raise_floors_ && meets_faint_key(block, first_key)) raise_floors(block);
    KeySet seen = 0;
    for (int t = 0; t < block.tiles(); ++t) {
      const QueryTile tile(block, t);
      seen |= masks_[t].scan(block.head, tile.first, tile.count, first_key);
    }
    return seen;
  }

 private:
  static constexpr float kOrdinary = -1024, kFaint = -8192;

  // The first query's bias tells whether the proof is worth its cost.
  static bool meets_faint_key(const QueryBlock& block, Index first_key) {
    const int keys = std::min<Index>(kTile, block.head.sequence.keys - first_key);
    const Matrix row = block.head.bias.from(block.first, first_key);
    float floats[kTile];
    return read_bias(row, keys, floats, kFaint) != read_bias(row, keys, floats, -kInfinity);
  }

  void raise_floors(const QueryBlock& block) {
    may_raise_floors_ = false;
    const Head& head = block.head;
    const AttentionProblem& p = head.problem;
    const Index first = head.first_key(block.first), keys = head.end_key(block.end - 1) - first;
    const Index size = p.query.size[3];
    const float largest_score =
        largest_magnitude(head.query_rows(p.query, block.first), block.rows(), size) *
        largest_magnitude(head.key_rows(p.key, first), keys, size) * size * std::abs(p.scale);
    const float floor = 2 * (kOrdinary - 2 * largest_score);  // doubled, to cover any rounding
    // A weight of zero passes on a value that is not finite.
    const float value = largest_magnitude(head.key_rows(p.value, first), keys, p.value.size[3]);
    if (!(floor > -kInfinity && value < kInfinity)) return;
    for (int t = 0; t < block.tiles(); ++t) {
      masks_[t].bias_floor = kOrdinary;
      masks_[t].bias_floor = each_sees_a_key(head, {block, t}, masks_[t]) ? floor : -kInfinity;
    }
  }

  static bool each_sees_a_key(const Head& head, QueryTile tile, TileMask& mask) {
    std::uint64_t blind = key_range(0, tile.count);  // a bit for each query
    const Index end = head.end_key(tile.first + tile.count - 1);
    for (Index key = head.first_key(tile.first); blind && key < end; key += kTile) {
      if (!mask.scan(head, tile.first, tile.count, key)) continue;
      if (mask.seen_by_all) return true;
      for (int i = 0; i < tile.count; ++i) {
        if (mask.halves[0][i] | mask.halves[1][i]) blind &= ~(1ull << i);
      }
    }
    return !blind;
  }

  Buffer<TileMask> masks_;
  const int tiles_;
  bool may_raise_floors_ = false;
};

}  // namespace ff::FF_ISA

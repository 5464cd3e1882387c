// Which pairs of a tile of queries and a tile of keys are allowed. The window, a boolean mask and
// a bias of -inf all become bits, so that one test skips empty tiles and trims partial ones.
#pragma once

#include "attention/head.h"

namespace ff::FF_ISA {

using KeySet = std::uint64_t;  // bit j stands for key j of a tile
static_assert(kTile == 64);

// Keys [begin, end); the bounds may lie outside the tile.
inline KeySet key_range(Index begin, Index end) {
  const auto below = [](Index n) { return n >= kTile ? ~KeySet{} : n > 0 ? (1ull << n) - 1 : 0; };
  return below(end) & ~below(begin);
}

inline bool contains(KeySet keys, int key) { return keys >> key & 1; }

// The keys of a tile that are worth computing. They start on a whole dropout draw.
struct KeySpan {
  static constexpr int kStep = 8;
  int begin, end;

  explicit KeySpan(KeySet keys)
      : begin(__builtin_ctzll(keys) / kStep * kStep), end(kTile - __builtin_clzll(keys)) {}
  int size() const { return end - begin; }
  int padded_end() const { return round_up(end, kStep); }
};

inline KeySet true_keys(Matrix mask, int keys) {
  KeySet set = 0;
  int key = 0;
#if FF_X86_BITS
  for (; mask.column_stride == 1 && key + 16 <= keys; key += 16) {
    const __m128i is_false = _mm_cmpeq_epi8(load<__m128i>(mask.data + key), _mm_setzero_si128());
    set |= KeySet(_mm_movemask_epi8(is_false) ^ 0xffff) << key;
  }
#endif
  for (; key < keys; ++key) set |= KeySet(mask.data[key * mask.column_stride] != 0) << key;
  return set;
}

// Reads one row of the bias into `floats`, and returns the keys that it keeps above `floor`.
inline KeySet read_bias(Matrix bias, int keys, float* floats, float floor = -kInfinity) {
  read_row(bias, keys, floats);
  KeySet set = 0;
  for (int key = 0; key < keys; key += kLanes) {
    set |= KeySet(lane_bits(~(load(floats + key) <= floor))) << key;
  }
  return set;
}

struct alignas(64) TileMask {
  // The bias as [query][key]; a bias that is the same for all queries takes only the first row.
  float bias[kTile * kTile];
  // The two halves of each query's KeySet, valid for keys that only some queries see.
  std::uint32_t halves[2][kTile];
  KeySet seen_by_any, seen_by_all;
  float bias_floor;  // a bias from here down removes its key

  KeySet scan(const Head& head, Index first_query, int queries, Index first_key) {
    const Index last_query = first_query + queries - 1;
    const auto window = [&](Index opens_for, Index closes_for) {
      return key_range(head.first_key(opens_for) - first_key, head.end_key(closes_for) - first_key);
    };
    seen_by_any = window(first_query, last_query);
    if (!seen_by_any) return 0;

    const int keys = std::min<Index>(kTile, head.sequence.keys - first_key);
    const Matrix mask_rows = head.mask.from(first_query, first_key);
    const Matrix bias_rows = head.bias.from(first_query, first_key);
    if (mask_rows && !mask_rows.row_stride) seen_by_any &= true_keys(mask_rows, keys);
    if (bias_rows && !bias_rows.row_stride) {
      seen_by_any &= read_bias(bias_rows, keys, bias, bias_floor);
    }
    const KeySet candidates = seen_by_all = seen_by_any;
    const bool window_cuts = candidates & ~window(last_query, first_query);
    if (!candidates || !(window_cuts || mask_rows.row_stride || bias_rows.row_stride)) {
      return candidates;
    }

    KeySet any = 0, all = candidates;
    for (int i = 0; i < queries; ++i) {
      KeySet seen = candidates;
      if (window_cuts) seen &= window(first_query + i, first_query + i);
      if (mask_rows.row_stride) seen &= true_keys(mask_rows.from(i), keys);
      if (bias_rows.row_stride) {
        seen &= read_bias(bias_rows.from(i), keys, bias + i * kTile, bias_floor);
      }
      halves[0][i] = seen, halves[1][i] = seen >> 32;
      any |= seen, all &= seen;
    }
    for (int i = queries; i % kLanes; ++i) halves[0][i] = halves[1][i] = 0;
    seen_by_all = all;
    return seen_by_any = any;
  }
};

}  // namespace ff::FF_ISA

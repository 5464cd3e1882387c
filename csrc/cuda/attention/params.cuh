// The kernels' arguments. fastformer/backends/cuda/attention_params.py has the same structs.
#pragma once

#include "common/base.cuh"

namespace ff::attention {

// The same number, but what is derived from it is worked out where it is used. The compiler would
// otherwise hoist dozens of addresses out of the main loop, and spill them.
template <typename Word>
FF_DEVICE Word recomputed(Word value) {
  static_assert(sizeof(Word) == 4);
  asm volatile("" : "+r"(value));
  return value;
}

template <typename T>
FF_DEVICE T* advance(T* pointer, u64 bytes) {
  return (T*)((u8*)pointer + bytes);
}

// A row stride counts 8-byte words. That fits 32 bits, and Pascal has no wider multiplication.
constexpr u32 kStrideUnit = 8;

// One head of a `Rows`, from the start of a sequence.
template <typename T>
struct Matrix {
  T* data;
  u64 head_offset;
  u32 first_row, row_stride;

  FF_DEVICE T* row(int index) const {
    return advance(data, (head_offset + u64{first_row + index} * row_stride) * kStrideUnit);
  }

  FF_DEVICE T* below(T* address, u32 rows) const {
    return advance(address, u64{rows * kStrideUnit} * recomputed(row_stride));
  }
};

// [batch, head, row, column] with neighbouring columns. A packed tensor has a batch stride of 0.
struct Rows {
  void* data;
  u32 batch_stride, head_stride, row_stride;

  template <typename T>
  FF_DEVICE Matrix<T> matrix(u32 batch, u32 head, u32 first_row) const {
    const u64 offset = u64{recomputed(batch)} * batch_stride + u64{recomputed(head)} * head_stride;
    return {static_cast<T*>(data), offset, first_row, row_stride};
  }
};

// Something for each (query, key) pair; absent if null. Strides count bytes, and are 0 along a
// broadcast axis.
struct Pairs {
  void* data;
  u64 batch_stride, head_stride, query_stride, key_stride;

  template <typename T>
  FF_DEVICE T* at(u32 batch, u32 head, u32 query, u32 key) const {
    return advance(static_cast<T*>(data), batch * batch_stride + head * head_stride +
                                              query * query_stride + key * key_stride);
  }
};

// The queries or the keys.
struct Side {
  const void* offsets;  // [sequences + 1] when packed, else null
  int rows;             // of each sequence, or of the whole packed buffer; below 2^29
};

struct Problem {
  Rows query, key, value;
  Pairs key_mask;   // a mask that is the same for every query, with a key stride of 1
  Pairs pair_mask;  // any other mask
  Pairs bias;
  Side queries, keys;
  const float* alibi_slopes;
  const float* relative_bias;  // [heads, 2 radius + 1]
  const u64* seed;             // null for no dropout
  int sequences;
  int radius;
  int group;                      // query heads for each key head
  int key_width, value_width;     // whole 16-byte vectors
  int window_left, window_right;  // 2^29 is unbounded
  u32 drop_threshold;
  float keep_scale;
  float scale;
  float softcap;  // 0 for none
  // A score times this is its base-2 exponent. Unless `has_terms`, scores stay unscaled and the
  // scale is part of this factor.
  float log2_unit;
  bool has_terms;  // see score_terms.cuh
  bool top_left;
  bool wide_offsets;  // int64 and not int32
  bool float_bias;    // fp32 and not the query's type
};

// Block b takes tile b % tiles of head b / tiles % heads of batch entry b / tiles / heads, so that
// blocks which read the same keys run together. Packed sequences share out `tiles` among them.
struct Grid {
  int tiles, heads;
  int first_head, first_batch;
};

struct ForwardParams {
  Problem problem;
  Grid grid;  // over query tiles and query heads
  Rows out;
  Rows remainder;  // or null
  Rows stats;      // fp32 [maximum, sum]
};

// What the backward pass needs to know about a query.
struct alignas(16) RowTerms {
  float maximum, inverse_sum;
  float keep_scale, delta;  // dS = P (keep_scale dP - delta), where delta is rowsum(dO·O)
};

// The three leading axes are taken in the order of `stats`, whatever they mean.
struct RowTermsParams {
  Rows out, remainder, grad_out;
  Rows grad_query;  // fp32 rows of `key_width` to be zeroed
  const float2* stats;
  RowTerms* row_terms;
  i64 total_rows;
  int heads, rows, key_width, value_width;
  float keep_scale;
};

struct RelativeGradient {
  float* sums;     // zeroed copies of the table, or null for no gradient
  float* scratch;  // for each block, a tile of scores and a float for each of its queries and keys
  // Each of a batch entry's `slots` blocks has a copy. With a stride of 0 the copies are one, and
  // sums have no fixed order.
  u64 copy_stride;  // in floats
  u32 slots;
};

struct BackwardParams {
  Problem problem;
  Grid grid;  // over key tiles and key heads
  Rows grad_out;
  Rows row_terms;
  Rows grad_query;  // fp32 and zeroed
  Rows grad_key, grad_value;
  Pairs grad_bias;  // fp32 and zeroed; a query's row is its index & `bias_row_mask`
  int bias_row_mask;
  // The block of key tile t < splits also takes tiles t + splits, t + 2 splits and so on, and adds
  // to copy t of `grad_query`. With a stride of 0 the copies are one, and sums have no fixed order.
  int splits;
  u64 split_stride;  // in bytes
  RelativeGradient grad_relative_bias;
};

}  // namespace ff::attention

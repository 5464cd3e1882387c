// Adam over a table of tensors, which fastformer/backends/reference/adam.py describes.
//
// A block takes one chunk of one tensor. `adam_squares` leaves a sum for each chunk, one block of
// `adam_judge` adds those in a fixed order and counts the step, and `adam_update` does the rest.
#pragma once

#include "common/vector.cuh"
#include "rows/reduction.cuh"

namespace ff {

constexpr int kAdamChunk = 16384;

struct AdamPlace {
  float* weight;
  const float* grad;
  float *mean, *square, *step;
  void* copy;  // or null
  i64 size, first_chunk;
};

struct AdamOptions {
  float rate, mean_share, square_decay, square_share, eps, l2, shrink, sign;
};

struct AdamParams {
  const AdamPlace* places;
  const AdamOptions* options;
  const float *scale, *overflowed;  // either may be null
  float* sums;                      // null if no norm is wanted
  float* outcome;                   // the norm, whether to skip, and the gradients' factor
  int tensors, sum_count;
  float max_norm;
};

struct AdamChunk {
  int tensor, size;
  i64 start;

  static FF_DEVICE AdamChunk of_block(const AdamParams& p) {
    int low = 0;
    for (int high = p.tensors; high - low > 1;) {
      const int middle = (low + high) / 2;
      (p.places[middle].first_chunk <= blockIdx.x ? low : high) = middle;
    }
    const i64 start = (blockIdx.x - p.places[low].first_chunk) * kAdamChunk;
    return {low, static_cast<int>(min(p.places[low].size - start, i64{kAdamChunk})), start};
  }

  // Calls visit(a vector that tells the count, the first element) over the thread's share.
  template <typename Visit>
  FF_DEVICE void for_each(bool aligned, Visit visit) const {
    const int whole = aligned ? size & ~3 : 0, thread = threadIdx.x, threads = blockDim.x;
#pragma unroll 2
    for (int i = 4 * thread; i < whole; i += 4 * threads) visit(Vector<float, 4>{}, start + i);
#pragma unroll 1
    for (int i = whole + thread; i < size; i += threads) visit(Vector<float, 1>{}, start + i);
  }
};

FF_DEVICE u64 address_bits(const void* address) { return reinterpret_cast<u64>(address); }

FF_DEVICE void adam_squares(const AdamParams& p) {
  const AdamChunk chunk = AdamChunk::of_block(p);
  const float* grad = p.places[chunk.tensor].grad;
  const float factor = p.scale ? 1 / *p.scale : 1.0f;
  float sum = 0;
  chunk.for_each(address_bits(grad) % 16 == 0, [&](auto vector, i64 first) {
    float g[sizeof vector / 4];
    decltype(vector)::load_readonly(grad + first).to_floats(g);
#pragma unroll
    for (int i = 0; i < sizeof vector / 4; ++i) sum = fmaf(g[i] * factor, g[i] * factor, sum);
  });
  sum = BlockReduction().sum(sum);
  if (threadIdx.x == 0) p.sums[blockIdx.x] = sum;
}

FF_DEVICE void adam_judge(const AdamParams& p) {
  float sum = 0;
  for (int i = threadIdx.x; i < p.sum_count; i += blockDim.x) sum += p.sums[i];
  const float norm = sqrtf(BlockReduction().sum(sum)), clip = p.max_norm / (norm + 1e-6f);
  const bool skipped = (p.overflowed && *p.overflowed != 0) || (p.scale && !(norm <= kFloatMax));
  if (threadIdx.x == 0) {
    p.outcome[0] = norm;
    p.outcome[1] = skipped ? 1.0f : 0.0f;
    p.outcome[2] = (p.scale ? 1 / *p.scale : 1.0f) * (clip > 1 ? 1.0f : clip);  // NaN stays NaN
  }
  if (skipped) return;
  for (int i = threadIdx.x; i < p.tensors; i += blockDim.x) *p.places[i].step += 1;
}

// 1 - (1 - share) ** step, by doubling. The power itself would cancel in fp32.
FF_DEVICE float bias_correction(float share, float step) {
  float total = 0;
  for (int bits = static_cast<int>(step); bits > 0; bits >>= 1) {
    if (bits & 1) total = fmaf(share, 1 - total, total);
    share = fmaf(share, 1 - share, share);
  }
  return total;
}

template <typename Copy>
FF_DEVICE void adam_update(const AdamParams& p) {
  const AdamChunk chunk = AdamChunk::of_block(p);
  const AdamPlace at = p.places[chunk.tensor];
  const AdamOptions o = p.options[chunk.tensor];
  const bool skipped = p.outcome[1] != 0;
  const float factor = p.outcome[2] * o.sign;
  const float step_size = o.rate / bias_correction(o.mean_share, *at.step);
  const float boost = 1 / sqrtf(bias_correction(o.square_share, *at.step));
  const u64 bits = address_bits(at.weight) | address_bits(at.grad) | address_bits(at.mean) |
                   address_bits(at.square) | address_bits(at.copy) * 2;

  chunk.for_each(bits % 16 == 0, [&](auto vector, i64 first) {
    constexpr int kCount = sizeof vector / 4;
    float w[kCount], g[kCount], m[kCount], v[kCount];
    load_floats<kCount>(w, at.weight + first);
    if (!skipped) {
      load_floats<kCount>(g, at.grad + first);
      load_floats<kCount>(m, at.mean + first);
      load_floats<kCount>(v, at.square + first);
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        const float grad = o.l2 != 0 ? fmaf(o.l2, w[i], g[i] * factor) : g[i] * factor;
        m[i] = fmaf(o.mean_share, grad - m[i], m[i]);
        v[i] = fmaf(o.square_share * grad, grad, o.square_decay * v[i]);
        w[i] = fmaf(w[i], o.shrink, -step_size * m[i] / fmaf(sqrtf(v[i]), boost, o.eps));
      }
      store_floats<kCount>(at.weight + first, w);
      store_floats<kCount>(at.mean + first, m);
      store_floats<kCount>(at.square + first, v);
    }
    if constexpr (sizeof(Copy) == 2) {
      if (at.copy) store_floats<kCount>(static_cast<Copy*>(at.copy) + first, w);
    }
  });
}

// Writes a chunk's copy anew if any of the elements that the threads look at is out of date.
template <typename Copy>
FF_DEVICE void adam_mend(const AdamParams& p) {
  const AdamChunk chunk = AdamChunk::of_block(p);
  const float* weight = p.places[chunk.tensor].weight + chunk.start;
  Copy* copy = static_cast<Copy*>(p.places[chunk.tensor].copy) + chunk.start;
  const int own = threadIdx.x;
  const bool differs = own < chunk.size && from_float<Copy>(weight[own]).bits != copy[own].bits;
  if (!__syncthreads_or(differs)) return;
  for (int i = own; i < chunk.size; i += blockDim.x) copy[i] = from_float<Copy>(weight[i]);
}

}  // namespace ff

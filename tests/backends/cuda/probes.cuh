// Small kernels that each exercise one feature of the emulator, or commit one fault.
#pragma once

#include "common/block.cuh"
#include "common/philox.cuh"
#include "common/vector.cuh"

namespace ff {

struct ProbeParams {
  const void* in;
  void* out;
  int argument;
};

FF_DEVICE int global_thread() { return blockIdx.x * blockDim.x + threadIdx.x; }

FF_DEVICE void positions(const ProbeParams& p) {
  const int block = (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
  static_cast<int4*>(p.out)[block * blockDim.x + threadIdx.x] =
      make_int4(blockIdx.z, blockIdx.y, blockIdx.x, threadIdx.x);
}

// Eleven results for each thread.
FF_DEVICE void collectives(const ProbeParams& p) {
  const int value = static_cast<const int*>(p.in)[threadIdx.x];
  int* out = static_cast<int*>(p.out) + 11 * threadIdx.x;
  out[0] = __shfl_sync(kAllLanes, value, 3, 8);
  out[1] = __shfl_up_sync(kAllLanes, value, 2, 16);
  out[2] = __shfl_down_sync(kAllLanes, value, 5);
  out[3] = __shfl_xor_sync(kAllLanes, value, 9);
  out[4] = __ballot_sync(kAllLanes, value % 2);
  out[5] = __any_sync(kAllLanes, value == 40);
  out[6] = __all_sync(kAllLanes, value != 40);
  out[7] = __syncthreads_count(value % 3 == 0);
  out[8] = __syncthreads_or(value == 40);
  out[9] = __syncthreads_and(value != 40);
  out[10] = static_cast<int>(warp_sum<4>(static_cast<float>(value)));
}

// Each thread reads what the thread `argument` places on wrote.
template <bool kBarrier>
FF_DEVICE void shift(const ProbeParams& p) {
  auto& s_values = shared_memory<float[64]>();
  s_values[threadIdx.x] = 0;
  __syncthreads();
  s_values[threadIdx.x] = static_cast<const float*>(p.in)[threadIdx.x];
  if (kBarrier) __syncthreads();
  static_cast<float*>(p.out)[threadIdx.x] =
      s_values[max(0, min(global_thread() % 64 + p.argument, 63))];
}

FF_DEVICE void write_shared(const ProbeParams& p) {
  reinterpret_cast<float*>(ptx::shared_base())[p.argument] = 1;
}

FF_DEVICE void read_shared(const ProbeParams& p) {
  *static_cast<float*>(p.out) = reinterpret_cast<float*>(ptx::shared_base())[p.argument];
}

FF_DEVICE void copy_vector(const ProbeParams& p) {
  Vector<float>::load(static_cast<const float*>(p.in) + p.argument)
      .store(static_cast<float*>(p.out));
}

FF_DEVICE void diverge(const ProbeParams& p) {
  const bool low = threadIdx.x < 16;
  if (p.argument == 0) {
    if (low) {
      __syncthreads();
    } else {
      __syncthreads();
    }
  } else if (p.argument == 1) {
    if (low) __syncwarp();
    __syncthreads();
  } else if (p.argument == 2) {
    if (low) __shfl_xor_sync(0xffffu, 1, 16);
  } else {
    __syncwarp(1);
  }
}

// Vectors of In become vectors of Out, or single elements do when `argument` is 1.
template <typename In, typename Out>
FF_DEVICE void convert(const ProbeParams& p) {
  const In* in = static_cast<const In*>(p.in) + 8 * global_thread();
  Out* out = static_cast<Out*>(p.out) + 8 * global_thread();
  if (p.argument) {
    for (int i = 0; i < 8; ++i) out[i] = from_float<Out>(to_float(in[i]));
  } else {
    float values[8];
    load_floats<8>(values, in);
    store_floats<8>(out, values);
  }
}

FF_DEVICE void approximations(const ProbeParams& p) {
  const float x = static_cast<const float*>(p.in)[global_thread()];
  static_cast<float2*>(p.out)[global_thread()] = make_float2(ptx::ex2(x), ptx::rcp(x));
}

// `in` holds the counter and then the key.
template <int kRounds>
FF_DEVICE void random_bits(const ProbeParams& p) {
  const u64 seed = static_cast<const u64*>(p.in)[2];
  *static_cast<uint4*>(p.out) = philox<kRounds>(seed, *static_cast<const uint4*>(p.in));
}

// A lane's registers as they are: a0 and a1, b, an unused word, and c.
FF_DEVICE void matrix_product(const ProbeParams& p) {
  const uint4 halves = static_cast<const uint4*>(p.in)[2 * threadIdx.x];
  float c[4];
  load_floats<4>(c, static_cast<const float*>(p.in) + 8 * threadIdx.x + 4);
  ptx::mma_m16n8k8(c, halves.x, halves.y, halves.z);
  store_floats<4>(static_cast<float*>(p.out) + 4 * threadIdx.x, c);
}

// `in` holds 32 rows of 16 bytes, and then the byte offset that each lane passes.
template <int N, bool kTransposed>
FF_DEVICE void matrix_load(const ProbeParams& p) {
  shared_memory<uint4[32]>()[threadIdx.x] = static_cast<const uint4*>(p.in)[threadIdx.x];
  __syncwarp();
  u32 fragments[N];
  const int offset = static_cast<const int*>(p.in)[128 + threadIdx.x];
  ptx::ldmatrix<kTransposed>(fragments, ptx::shared_base() + offset);
  for (int i = 0; i < N; ++i) static_cast<u32*>(p.out)[N * threadIdx.x + i] = fragments[i];
}

}  // namespace ff

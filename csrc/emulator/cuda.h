// CUDA's keywords, built-in variables and synchronising intrinsics, for a host compiler: those
// that the kernels use.
#pragma once

#include "arithmetic.h"
#include "warp.h"

// One build serves every card, so a kernel asks `ptx::architecture()`.
#pragma GCC poison __CUDA_ARCH__

#define __device__
#define __forceinline__ inline

#define threadIdx (static_cast<const uint3&>(ff::emulator::position.thread))
#define blockIdx (static_cast<const uint3&>(ff::emulator::position.block))
#define blockDim (static_cast<const uint3&>(ff::emulator::position.block_size))
#define gridDim (static_cast<const uint3&>(ff::emulator::position.grid_size))

extern "C" int printf(const char*, ...);  // for debugging

// A card faults on an access that is not aligned to its size. -fsanitize=alignment finds those and
// calls this, in place of the sanitizer's library, with a record that starts with the site.
extern "C" __attribute__((visibility("hidden"))) void __ubsan_handle_type_mismatch_v1(void* record,
                                                                                      void*) {
  ff::emulator::fail(*static_cast<ff::emulator::Site*>(record), "misaligned address");
}

inline void __syncthreads(FF_CALLER) { ff::emulator::barrier(site, false); }
inline int __syncthreads_count(int vote, FF_CALLER) { return ff::emulator::barrier(site, vote); }
inline int __syncthreads_or(int vote, FF_CALLER) { return ff::emulator::barrier(site, vote) > 0; }
inline int __syncthreads_and(int vote, FF_CALLER) { return !ff::emulator::barrier(site, !vote); }

inline void __syncwarp(unsigned mask = ~0u, FF_CALLER) {
  ff::emulator::converge(site, mask, ff::emulator::synchronize, &mask);
}

inline unsigned __ballot_sync(unsigned mask, int predicate, FF_CALLER) {
  ff::emulator::Vote operands{predicate != 0, 0};
  ff::emulator::converge(site, mask, ff::emulator::vote, &operands);
  return operands.ballot;
}
inline int __any_sync(unsigned mask, int vote, FF_CALLER) {
  return __ballot_sync(mask, vote, site) != 0;
}
inline int __all_sync(unsigned mask, int vote, FF_CALLER) {
  return __ballot_sync(mask, !vote, site) == 0;
}

template <typename T>
T __shfl_sync(unsigned mask, T value, int source, int width = 32, FF_CALLER) {
  static_assert(sizeof(T) <= 8);
  ff::emulator::Shuffle operands{(threadIdx.x % 32 & -width) | (source & (width - 1)), 0, 0};
  __builtin_memcpy(&operands.value, &value, sizeof value);
  ff::emulator::converge(site, mask, ff::emulator::shuffle, &operands);
  __builtin_memcpy(&value, &operands.result, sizeof value);
  return value;
}

// A lane whose source lies beyond its group of `width` keeps its own value.
template <typename T>
T __shfl_up_sync(unsigned mask, T value, unsigned delta, int width = 32, FF_CALLER) {
  const unsigned lane = threadIdx.x % width;
  return __shfl_sync(mask, value, lane >= delta ? lane - delta : lane, width, site);
}
template <typename T>
T __shfl_down_sync(unsigned mask, T value, unsigned delta, int width = 32, FF_CALLER) {
  const unsigned lane = threadIdx.x % width;
  return __shfl_sync(mask, value, lane + delta < width ? lane + delta : lane, width, site);
}
template <typename T>
T __shfl_xor_sync(unsigned mask, T value, int flip, int width = 32, FF_CALLER) {
  const int lane = threadIdx.x % 32, source = (lane ^ flip) % 32;
  return __shfl_sync(mask, value, source <= (lane | (width - 1)) ? source : lane, 32, site);
}

template <typename T>
T __ldg(const T* address) {
  return *address;
}

// One thread runs at a time.
inline void atomicAdd(float* address, float value) { *address += value; }

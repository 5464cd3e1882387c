// Stands in for csrc/cuda/common/ptx.cuh, which documents each function.
#pragma once

#include "common/base.cuh"
#include "warp.h"

namespace ff::ptx {

using emulator::float_to_half;
using emulator::half_to_float;

inline int architecture() { return emulator::position.architecture; }

inline float flush_subnormal(float x) { return fabsf(x) < 0x1p-126f ? copysignf(0, x) : x; }
inline float ex2(float x) { return x < -126 ? 0 : exp2f(x); }
inline float rcp(float x) { return flush_subnormal(1 / flush_subnormal(x)); }

inline float2 half2_to_floats(u32 word) { return {half_to_float(word), half_to_float(word >> 16)}; }

inline u32 floats_to_half2(float low, float high) {
  return float_to_half(low) | u32{float_to_half(high)} << 16;
}

inline u8* shared_base() { return emulator::position.shared; }

inline void mma_m16n8k8(float (&c)[4], u32 a0, u32 a1, u32 b, FF_CALLER) {
  emulator::MatrixProduct operands{{a0, a1}, b, c};
  emulator::converge(site, kAllLanes, emulator::mma_m16n8k8, &operands);
}

template <bool kTransposed = false, int N>
void ldmatrix(u32 (&out)[N], const void* row, FF_CALLER) {
  static_assert(N == 1 || N == 2 || N == 4);
  emulator::MatrixLoad operands{row, out, N, kTransposed};
  emulator::converge(site, kAllLanes, emulator::ldmatrix, &operands);
}

}  // namespace ff::ptx

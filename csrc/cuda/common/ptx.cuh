// All inline PTX. The emulator puts csrc/emulator/ptx.h in this file's place, so it checks none of
// it: keep each function to one instruction, and compare the two in the tests that need a card.
#pragma once

#include "common/base.cuh"

namespace ff::ptx {

// 60 for sm_60.
FF_DEVICE int architecture() { return __CUDA_ARCH__ / 10; }

// 2^x within 2 ulp. -inf gives 0, and so does a result below 2^-126.
FF_DEVICE float ex2(float x) {
  float y;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

// 1/x within 1 ulp, with subnormal inputs and results flushed to zero.
FF_DEVICE float rcp(float x) {
  float y;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

FF_DEVICE float half_to_float(u16 bits) {
  float y;
  asm("cvt.f32.f16 %0, %1;" : "=f"(y) : "h"(bits));
  return y;
}

FF_DEVICE u16 float_to_half(float x) {
  u16 bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x));
  return bits;
}

// x is the low half of the word.
FF_DEVICE float2 half2_to_floats(u32 word) {
  float2 y;
  asm("{ .reg .b16 low, high; mov.b32 {low, high}, %2;"
      " cvt.f32.f16 %0, low; cvt.f32.f16 %1, high; }"
      : "=f"(y.x), "=f"(y.y)
      : "r"(word));
  return y;
}

FF_DEVICE u32 floats_to_half2(float low, float high) {
  u32 word;
#if __CUDA_ARCH__ >= 800
  asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(word) : "f"(low), "f"(high));
#else
  asm("{ .reg .b16 low, high; cvt.rn.f16.f32 low, %1; cvt.rn.f16.f32 high, %2;"
      " mov.b32 %0, {low, high}; }"
      : "=r"(word)
      : "f"(low), "f"(high));
#endif
  return word;
}

FF_DEVICE u8* shared_base() {
  extern __shared__ __align__(128) u8 dynamic_shared[];
  return dynamic_shared;
}

// The last two need sm_75.

// The warp computes C[16][8] += A[16][8] B[8][8] from fp16 pairs. With g = lane / 4, t = lane % 4:
//   a0 = A[g][2t, 2t + 1]       c[0, 1] = C[g][2t, 2t + 1]       b = B[2t, 2t + 1][g]
//   a1 = A[g + 8][2t, 2t + 1]   c[2, 3] = C[g + 8][2t, 2t + 1]
FF_DEVICE void mma_m16n8k8(float (&c)[4], u32 a0, u32 a1, u32 b) {
  asm volatile(
      "mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32"
      " {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(a0), "r"(a1), "r"(b));
}

// The warp loads N 8x8 matrices of 16-bit elements from shared memory. Lane 8m + r gives the
// 16-byte aligned address of row r of matrix m; on sm_75 the other lanes' addresses must be valid
// too. out[m] becomes M[g][2t, 2t + 1], or M[2t, 2t + 1][g] when transposed.
template <bool kTransposed = false, int N>
FF_DEVICE void ldmatrix(u32 (&out)[N], const void* row) {
  static_assert(N == 1 || N == 2 || N == 4);
  const u32 address = static_cast<u32>(__cvta_generic_to_shared(row));
#define FF_LDMATRIX(shape, operands, ...)                                          \
  if constexpr (kTransposed) {                                                     \
    asm volatile("ldmatrix.sync.aligned.m8n8." shape ".trans.shared.b16 " operands \
                 : __VA_ARGS__                                                     \
                 : "r"(address)                                                    \
                 : "memory");                                                      \
  } else {                                                                         \
    asm volatile("ldmatrix.sync.aligned.m8n8." shape ".shared.b16 " operands       \
                 : __VA_ARGS__                                                     \
                 : "r"(address)                                                    \
                 : "memory");                                                      \
  }
  if constexpr (N == 1) {
    FF_LDMATRIX("x1", "{%0}, [%1];", "=r"(out[0]))
  } else if constexpr (N == 2) {
    FF_LDMATRIX("x2", "{%0, %1}, [%2];", "=r"(out[0]), "=r"(out[1]))
  } else {
    FF_LDMATRIX("x4", "{%0, %1, %2, %3}, [%4];", "=r"(out[0]), "=r"(out[1]), "=r"(out[2]),
                "=r"(out[3]))
  }
#undef FF_LDMATRIX
}

}  // namespace ff::ptx

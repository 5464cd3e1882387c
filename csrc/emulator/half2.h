// Stands in for csrc/cuda/common/half2.cuh, bit for bit.
#pragma once

#include "common/base.cuh"
#include "warp.h"

namespace ff::emulator {

using Floats = float __attribute__((vector_size(32)));
using FloatBits = int __attribute__((vector_size(32)));
using Halves = short __attribute__((vector_size(16)));

#ifdef __F16C__
inline Floats widen(Halves halves) { return __builtin_ia32_vcvtph2ps256(halves); }
inline Halves narrow(Floats floats) { return __builtin_ia32_vcvtps2ph256(floats, 0); }
inline bool any(FloatBits flags) { return __builtin_ia32_movmskps256((Floats)flags); }
#else
inline Floats widen(Halves halves) {
  Floats floats;
  for (int i = 0; i < 8; ++i) floats[i] = half_to_float(halves[i]);
  return floats;
}
inline Halves narrow(Floats floats) {
  Halves halves;
  for (int i = 0; i < 8; ++i) halves[i] = float_to_half(floats[i]);
  return halves;
}
inline bool any(FloatBits) { return true; }
#endif

// a + b rounded to the odd neighbour, so that rounding it again to fp16 meets no false tie.
inline Floats add_to_odd(Floats a, Floats b) {
  const Floats sum = a + b;
  if (__builtin_expect(!any(((FloatBits)sum & 0xfff) == 0), true)) return sum;  // no tie in sight
  const Floats from_b = sum - a, lost = (a - (sum - from_b)) + (b - from_b);
  const FloatBits bits = (FloatBits)sum, inexact = (lost < 0) | (lost > 0);
  const FloatBits truncated = bits + (inexact & (bits ^ (FloatBits)lost) >> 31);
  return (Floats)(truncated | (inexact & 1));
}

}  // namespace ff::emulator

namespace ff::ptx {

// A product of two fp16 values is exact in fp32.
inline void fma_half2(u32 (&sums)[4], u32 factors, bool is_high, const u32 (&values)[4]) {
  using namespace emulator;
  Halves left = Halves{} + static_cast<short>(factors >> 16 * is_high), right, addend;
  __builtin_memcpy(&right, values, sizeof right);
  __builtin_memcpy(&addend, sums, sizeof addend);
  const Halves result = narrow(add_to_odd(widen(left) * widen(right), widen(addend)));
  __builtin_memcpy(sums, &result, sizeof result);
}

template <typename T>
T* opaque(T* address) {
  return address;
}

}  // namespace ff::ptx

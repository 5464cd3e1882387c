// The fp16 product's inline PTX. The emulator puts csrc/emulator/half2.h in this file's place.
#pragma once

#include "common/base.cuh"

namespace ff::ptx {

// sums += factor * values on eight fp16 lanes, each rounded once, with subnormals kept. The factor
// is one half of its word. A constant choice costs nothing, since HFMA2 swizzles its operands.
FF_DEVICE void fma_half2(u32 (&sums)[4], u32 factors, bool is_high, const u32 (&values)[4]) {
  u32 twice;
  if (is_high) {
    asm("{ .reg .b16 low, high; mov.b32 {low, high}, %1; mov.b32 %0, {high, high}; }"
        : "=r"(twice)
        : "r"(factors));
  } else {
    asm("{ .reg .b16 low, high; mov.b32 {low, high}, %1; mov.b32 %0, {low, low}; }"
        : "=r"(twice)
        : "r"(factors));
  }
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    asm("fma.rn.f16x2 %0, %1, %2, %0;" : "+r"(sums[i]) : "r"(twice), "r"(values[i]));
  }
}

// The same address, with its origin hidden from the optimiser.
template <typename T>
FF_DEVICE T* opaque(T* address) {
  asm("" : "+l"(address));
  return address;
}

}  // namespace ff::ptx

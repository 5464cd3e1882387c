// The float types that C++ lacks. Nothing here branches, so that loops over lanes are vectorised.
#pragma once

#include <bit>
#include <cmath>

#include "program.h"

namespace ptx {

inline u32 bits_of(float x) { return std::bit_cast<u32>(x); }
inline float float_of(u32 bits) { return std::bit_cast<float>(bits); }

constexpr u32 kRebias = (127 - 15) << 23;  // between the exponents of fp16 and fp32
constexpr u32 kNarrowNan = 0x7fff;

inline float from_half(u32 bits) {
  const i32 magnitude = bits & 0x7fff;
  const u32 normal = (magnitude << 13) + (magnitude >= 0x7c00 ? 2 * kRebias : kRebias);
  const u32 subnormal = bits_of(magnitude * 0x1p-24f);
  return float_of((bits & 0x8000) << 16 | (magnitude < 0x400 ? subnormal : normal));
}

inline u32 to_half(float x) {
  const u32 magnitude = bits_of(std::fabs(x));
  const u32 normal = (magnitude - kRebias + 0xfff + (magnitude >> 13 & 1)) >> 13;
  const u32 subnormal = bits_of(std::fabs(x) + 0.5f) - bits_of(0.5f);  // which counts in 2^-24
  const u32 rounded = std::fabs(x) < 0x1p-14f ? subnormal : normal < 0x7c00 ? normal : 0x7c00;
  return x != x ? kNarrowNan : (bits_of(x) >> 16 & 0x8000) | rounded;
}

inline float from_bfloat(u32 bits) { return float_of(bits << 16); }

inline u32 to_bfloat(float x) {
  return x != x ? kNarrowNan : (bits_of(x) + 0x7fff + (bits_of(x) >> 16 & 1)) >> 16;
}

inline float from_tensor_float(u32 bits) { return float_of(bits >> 13 << 13); }

inline float flushed(float x) { return std::fabs(x) < 0x1p-126f ? std::copysign(0.f, x) : x; }

// a·b + c for 16-bit operands. An inexact sum is made odd, so that rounding it to 16 bits gives
// what rounding the exact one would.
inline float fma_to_odd(float a, float b, float c) {
  const float product = a * b, sum = std::fma(a, b, c), share = sum - product;
  const float error = (product - (sum - share)) + (c - share);
  const u32 truncated = bits_of(sum) - ((bits_of(sum) ^ bits_of(error)) >> 31);
  return std::fabs(error) > 0 ? float_of(truncated | 1) : sum;
}

// Tensor cores round their sums toward zero.
inline float truncated(double x) {
  const float nearest = x;
  const bool is_beyond = std::fabs(double{nearest}) > std::fabs(x) && std::fabs(nearest) < INFINITY;
  return float_of(bits_of(nearest) - is_beyond);
}

}  // namespace ptx

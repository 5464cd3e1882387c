// The vector layer: GCC's vector extensions at the width of the instruction set being compiled.
//
// Each build defines FF_ISA, the namespace of its code. FF_EMULATE_AVX512 gives the widths, tile
// shapes and bf16 pairing of AVX-512 on any CPU, so that tests can run them anywhere.
#pragma once

#include <cstdint>
#include <cstring>
#include <limits>
#include <type_traits>
#include <utility>

#include "api.h"

#if defined(__SSE2__) && !defined(FF_EMULATE_AVX512)
#include <immintrin.h>
#if defined(__AVX512F__)
#define FF_X86_BITS 512
#elif defined(__AVX2__)
#define FF_X86_BITS 256
#else
#define FF_X86_BITS 128
#endif
#else
#define FF_X86_BITS 0
#endif

#if defined(__SANITIZE_ADDRESS__)  // checks copied into every unrolled step take minutes to compile
#define FF_LAMBDA
#else
#define FF_LAMBDA __attribute__((always_inline))
#endif
#define FF_INLINE inline FF_LAMBDA

namespace ff::FF_ISA {

#if defined(FF_EMULATE_AVX512)
constexpr int kLanes = 16;
#else
constexpr int kLanes = FF_X86_BITS ? FF_X86_BITS / 32 : 4;
#endif

#if defined(__aarch64__)
constexpr int kRegisters = 32;
#else
constexpr int kRegisters = kLanes == 16 ? 32 : 16;
#endif

using Vec = float __attribute__((vector_size(4 * kLanes)));
using IntVec = std::int32_t __attribute__((vector_size(4 * kLanes)));
using BitVec = std::uint32_t __attribute__((vector_size(4 * kLanes)));
using WideVec = std::uint64_t __attribute__((vector_size(4 * kLanes)));
using HalfVec = std::uint16_t __attribute__((vector_size(2 * kLanes)));
using Lanes = std::make_integer_sequence<int, kLanes>;

constexpr int kCacheLine = 64, kLineFloats = kCacheLine / sizeof(float);
constexpr float kInfinity = std::numeric_limits<float>::infinity();

constexpr Index ceil_div(Index n, Index step) { return (n + step - 1) / step; }
constexpr Index round_up(Index n, Index step) { return ceil_div(n, step) * step; }

// Calls body(0), ..., body(N - 1) with constants, so that arrays of vectors stay in registers.
template <class Body, int... I>
FF_INLINE void unroll(Body&& body, std::integer_sequence<int, I...>) {
  (body(std::integral_constant<int, I>{}), ...);
}
template <int N, class Body>
FF_INLINE void unroll(Body&& body) {
  unroll(body, std::make_integer_sequence<int, N>{});
}

// Calls body with `flag` as a constant.
template <class Body>
FF_INLINE void with_constant(bool flag, Body&& body) {
  flag ? body(std::true_type{}) : body(std::false_type{});
}

template <class V = Vec>
FF_INLINE V load(const void* source) {
  V v;
  std::memcpy(&v, source, sizeof v);
  return v;
}

template <class V>
FF_INLINE void store(void* target, V v) {
  std::memcpy(target, &v, sizeof v);
}

// Writes an aligned vector past the caches, which spares reading its line first.
FF_INLINE void stream(float* target, Vec v) {
#if FF_X86_BITS == 512
  _mm512_stream_ps(target, v);
#elif FF_X86_BITS == 256
  _mm256_stream_ps(target, v);
#else
  store(target, v);
#endif
}

FF_INLINE void finish_streaming() {
#if FF_X86_BITS
  _mm_sfence();
#endif
}

template <int... L>
FF_INLINE Vec splat(float x, std::integer_sequence<int, L...>) {
  return Vec{(static_cast<void>(L), x)...};
}
FF_INLINE Vec splat(float x) { return splat(x, Lanes{}); }

template <int... L>
FF_INLINE IntVec lane_numbers(std::integer_sequence<int, L...>) {
  return IntVec{L...};
}
FF_INLINE IntVec lane_numbers() { return lane_numbers(Lanes{}); }

FF_INLINE Vec to_float(IntVec v) { return __builtin_convertvector(v, Vec); }
FF_INLINE Vec abs(Vec v) { return Vec(BitVec(v) & 0x7fffffffu); }

// Gives b if either is NaN.
FF_INLINE Vec max(Vec a, Vec b) {
#if FF_X86_BITS == 512
  return _mm512_maskz_max_ps(0xffff, a, b);
#elif FF_X86_BITS == 256
  return _mm256_max_ps(a, b);
#else
  return a > b ? a : b;
#endif
}

// Bit l is set where lane l of a comparison is true.
FF_INLINE std::uint32_t lane_bits(IntVec comparison) {
#if FF_X86_BITS == 512
  return _mm512_movepi32_mask(__m512i(comparison));
#elif FF_X86_BITS == 256
  return _mm256_movemask_ps(__m256(comparison));
#else
  std::uint32_t bits = 0;
  for (int lane = 0; lane < kLanes; ++lane) bits |= (comparison[lane] & 1u) << lane;
  return bits;
#endif
}

// The 64-bit products of the low halves of each element.
FF_INLINE WideVec multiply_low_halves(WideVec a, std::uint32_t b) {
#if FF_X86_BITS == 512
  return WideVec(_mm512_maskz_mul_epu32(0xff, __m512i(a), _mm512_set1_epi64(b)));
#elif FF_X86_BITS == 256
  return WideVec(_mm256_mul_epu32(__m256i(a), _mm256_set1_epi64x(b)));
#elif FF_X86_BITS == 128
  return WideVec(_mm_mul_epu32(__m128i(a), _mm_set1_epi64x(b)));
#else
  return (a & 0xffffffffu) * b;
#endif
}

// Lane l of the result is element Pattern::at(l) of a followed by b.
template <class Pattern, int... L>
FF_INLINE Vec shuffle(Vec a, Vec b, std::integer_sequence<int, L...>) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, Pattern::at(L)...);
#else
  return __builtin_shuffle(a, b, IntVec{Pattern::at(L)...});
#endif
}
template <class Pattern>
FF_INLINE Vec shuffle(Vec a, Vec b) {
  return shuffle<Pattern>(a, b, Lanes{});
}

// Interleaves one half of each group of four lanes of a with the same half of b.
template <int Half>
struct Zip {
  static constexpr int at(int l) { return (l & ~3) + 2 * Half + (l & 3) / 2 + (l & 1) * kLanes; }
};

// Of each pair of Size-lane blocks, takes one from a and the same one from b.
template <int Size, int Half>
struct Blocks {
  static constexpr int at(int l) { return (l & ~Size) + Half * Size + (l & Size ? kLanes : 0); }
};

template <int Size>
FF_INLINE void swap_blocks(Vec (&v)[kLanes]) {
  if constexpr (Size < kLanes) {
    unroll<kLanes>([&](auto i) FF_LAMBDA {
      if constexpr (!(i & Size)) {
        const Vec a = v[i], b = v[i + Size];
        v[i] = shuffle<Blocks<Size, 0>>(a, b);
        v[i + Size] = shuffle<Blocks<Size, 1>>(a, b);
      }
    });
    swap_blocks<2 * Size>(v);
  }
}

FF_INLINE void transpose(Vec (&v)[kLanes]) {
  unroll<kLanes / 4>([&](auto group) FF_LAMBDA {
    Vec* r = v + 4 * group;
    const Vec a = shuffle<Zip<0>>(r[0], r[2]), b = shuffle<Zip<0>>(r[1], r[3]);
    const Vec c = shuffle<Zip<1>>(r[0], r[2]), d = shuffle<Zip<1>>(r[1], r[3]);
    r[0] = shuffle<Zip<0>>(a, b), r[1] = shuffle<Zip<1>>(a, b);
    r[2] = shuffle<Zip<0>>(c, d), r[3] = shuffle<Zip<1>>(c, d);
  });
  swap_blocks<4>(v);
}

template <int Distance>
struct Partner {
  static constexpr int at(int l) { return l ^ Distance; }
};

template <int Distance = kLanes / 2, class Combine>
FF_INLINE float reduce(Vec v, Combine combine) {
  v = combine(v, shuffle<Partner<Distance>>(v, v));
  if constexpr (Distance > 1) return reduce<Distance / 2>(v, combine);
  return v[0];
}
FF_INLINE float sum_of_lanes(Vec v) {
  return reduce(v, [](Vec a, Vec b) FF_LAMBDA { return a + b; });
}
FF_INLINE float max_of_lanes(Vec v) {
  return reduce(v, [](Vec a, Vec b) FF_LAMBDA { return max(a, b); });
}

FF_INLINE Vec first_lanes(Vec v, int count, float rest = 0) {
  return count >= kLanes ? v : lane_numbers() < count ? v : splat(rest);
}

// Calls body(i, count) for each vector of n elements; `count` is a constant except in the tail.
template <class Body>
FF_INLINE void for_each_vector(Index n, Body&& body) {
  Index i = 0;
  for (; i + kLanes <= n; i += kLanes) body(i, kLanes);
  if (i < n) body(i, static_cast<int>(n - i) % kLanes);
}

}  // namespace ff::FF_ISA

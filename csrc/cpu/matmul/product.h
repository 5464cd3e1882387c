// The register-blocked matrix product behind attention and matmul.
//
// Operands are matrices of 32-bit words, held in float arrays. What a word means is up to a Math:
// one float, or two bf16 values that are neighbours along the axis being summed over.
#pragma once

#include "simd/prefetch.h"

namespace ff::FF_ISA {

struct FloatMath {
  static constexpr int kDepth = 1;  // elements in a word
  static FF_INLINE Vec multiply_add(Vec sum, Vec a, Vec b) { return sum + a * b; }
  static FF_INLINE Vec round(Vec v) { return v; }
};

#if defined(__AVX512BF16__) || defined(FF_EMULATE_AVX512)
#define FF_PAIRS
struct PairMath {
  static constexpr int kDepth = 2;

  static FF_INLINE Vec multiply_add(Vec sum, Vec a, Vec b) {
#if FF_X86_BITS == 512
    return _mm512_dpbf16_ps(sum, __m512bh(a), __m512bh(b));
#else
    sum += Vec(BitVec(a) & 0xffff0000u) * Vec(BitVec(b) & 0xffff0000u);
    return sum + Vec(BitVec(a) << 16) * Vec(BitVec(b) << 16);
#endif
  }

  // To the nearest bf16 value.
  static FF_INLINE Vec round(Vec v) {
    return Vec((v == v ? BitVec(v) + 0x8000u : BitVec(v)) & 0xffff0000u);
  }

  // Rounds to words that hold the elements of `first` and then those of `second`.
  static FF_INLINE Vec join(Vec first, Vec second) {
#if FF_X86_BITS == 512
    return Vec(_mm512_cvtne2ps_pbh(second, first));
#else
    BFloat16 elements[2 * kLanes];
    store_floats(elements, first), store_floats(elements + kLanes, second);
    return load(elements);
#endif
  }

  // From words that hold one vector after another to words that hold a lane of each.
  static FF_INLINE Vec interleave(Vec joined) { return interleave(joined, Elements{}); }

 private:
  using Elements = std::make_integer_sequence<int, 2 * kLanes>;
  using ElementVec = std::uint16_t __attribute__((vector_size(4 * kLanes)));

  template <int... E>
  static FF_INLINE Vec interleave(Vec joined, std::integer_sequence<int, E...>) {
    const ElementVec v = ElementVec(joined);
#if defined(__clang__)
    return Vec(__builtin_shufflevector(v, v, (E / 2 + E % 2 * kLanes)...));
#else
    return Vec(__builtin_shuffle(v, ElementVec{(E / 2 + E % 2 * kLanes)...}));
#endif
  }
};
using BFloat16Math = PairMath;
#else
using BFloat16Math = FloatMath;
#endif

// Calls body with the fastest Math that is exact on inputs of this dtype.
template <class Body>
auto with_math(DType dtype, Body&& body) {
  return dtype == DType::kBFloat16 ? body(BFloat16Math{}) : body(FloatMath{});
}

// The block of sums held in registers, beside one row of B and one element of A.
constexpr int kBlockRows = 6;
constexpr int kBlockVectors = kRegisters == 32 ? 4 : 2;
constexpr int kBlockColumns = kBlockVectors * kLanes;

// Words of A are broadcast one at a time, so A may be read in either orientation.
struct Left {
  const float* words;
  Index row_stride, depth_stride;
};

// B is [depth, columns], with rows padded to whole vectors.
struct Right {
  const float* words;
  Index stride;
};

// C = factor · A·B
struct Assign {
  float* c;
  Index stride;
  float factor = 1;

  FF_INLINE void operator()(Index row, Index column, Vec sum) const {
    store(c + row * stride + column, sum * factor);
  }
};

// C += A·B
struct Accumulate {
  float* c;
  Index stride;

  FF_INLINE void operator()(Index row, Index column, Vec sum) const {
    float* target = c + row * stride + column;
    store(target, load(target) + sum);
  }
};

// C = row_factors · C + A·B
struct RescaleAndAccumulate {
  float* c;
  Index stride;
  const float* row_factors;

  FF_INLINE void operator()(Index row, Index column, Vec sum) const {
    float* target = c + row * stride + column;
    store(target, load(target) * row_factors[row] + sum);
  }
};

// `upcoming` are rows of `depth` words, which are fetched into the cache along the way.
template <class Math, int Rows, int Vectors, class Finish, class... Row>
FF_INLINE void multiply_block(Left a, Right b, Index depth, Index row, Index column,
                              const Finish& finish, Row... upcoming) {
  Vec sums[Rows][Vectors];
  unroll<Rows * Vectors>([&](auto i) FF_LAMBDA { sums[i / Vectors][i % Vectors] = Vec{}; });
  const float* left = a.words + row * a.row_stride;
  const float* right = b.words + column;
  const auto step = [&]() FF_LAMBDA {
    Vec columns[Vectors];
    unroll<Vectors>([&](auto v) FF_LAMBDA { columns[v] = load(right + v * kLanes); });
    unroll<Rows>([&](auto r) FF_LAMBDA {
      const Vec element = splat(left[r * a.row_stride]);
      unroll<Vectors>([&](auto v) FF_LAMBDA {
        sums[r][v] = Math::multiply_add(sums[r][v], element, columns[v]);
      });
    });
    left += a.depth_stride, right += b.stride;
  };
  Index k = 0;
  if constexpr (sizeof...(upcoming) > 0) {
    for (; k + kLineFloats <= depth; k += kLineFloats) {
      (__builtin_prefetch(upcoming + k * sizeof(float), 0, 2), ...);
#pragma GCC unroll 2
      for (int i = 0; i < kLineFloats; ++i) step();
    }
  }
#pragma GCC unroll 2
  for (; k < depth; ++k) step();
  unroll<Rows * Vectors>([&](auto i) FF_LAMBDA {
    finish(row + i / Vectors, column + i % Vectors * kLanes, sums[i / Vectors][i % Vectors]);
  });
}

// One panel of B, which stays in the first-level cache, against all rows of A.
template <class Math, int Vectors, class Finish>
__attribute__((noinline)) void multiply_panel(Left a, Right b, Index rows, Index depth,
                                              Index column, Finish finish, Prefetcher& ahead) {
  Index row = 0;
  // Two rows alone cannot hide the multiply-add's latency, so the last eight run as two fours.
  for (; rows - row >= kBlockRows && rows - row != 8; row += kBlockRows) {
    ahead.step();
    multiply_block<Math, kBlockRows, Vectors>(a, b, depth, row, column, finish);
  }
  for (; rows - row >= 4; row += 4) {
    ahead.step();
    multiply_block<Math, 4, Vectors>(a, b, depth, row, column, finish);
  }
  if (rows - row == 3) multiply_block<Math, 3, Vectors>(a, b, depth, row, column, finish);
  if (rows - row == 2) multiply_block<Math, 2, Vectors>(a, b, depth, row, column, finish);
  if (rows - row == 1) multiply_block<Math, 1, Vectors>(a, b, depth, row, column, finish);
}

// Hands each vector of A·B to `finish`. Sizes count elements; columns round up to whole vectors.
template <class Math, class Finish>
void multiply(Left a, Right b, Index rows, Index columns, Index depth, const Finish& finish,
              Prefetcher& ahead) {
  const Index words = ceil_div(depth, Math::kDepth);
  Index column = 0;
  const auto panels = [&](auto vectors) {
    for (; columns - column > (vectors - 1) * kLanes; column += vectors * kLanes) {
      multiply_panel<Math, vectors>(a, b, rows, words, column, finish, ahead);
    }
  };
  if constexpr (kBlockVectors == 4) panels(std::integral_constant<int, 4>{});
  panels(std::integral_constant<int, 2>{});
  panels(std::integral_constant<int, 1>{});
}

// A stride for rows of this many words: an odd number of cache lines, so that a column of any
// length spreads over all of the cache's sets.
constexpr Index padded_stride(Index words) { return (ceil_div(words, 16) | 1) * 16; }

}  // namespace ff::FF_ISA

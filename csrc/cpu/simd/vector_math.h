// Elementary functions on vectors. Polynomials are minimax fits, and NaN always passes through.
#pragma once

#include "simd/vector.h"

namespace ff::FF_ISA {

// c0 + c1·x + c2·x² + ...
template <class... Rest>
FF_INLINE Vec polynomial(Vec x, float c0, Rest... rest) {
  if constexpr (sizeof...(rest) == 0) {
    return splat(c0);
  } else {
    return polynomial(x, rest...) * x + c0;
  }
}

// For x up to 88. Exactly 1 at 0 and exactly 0 from -88 down; the fit is within 1e-7.
FF_INLINE Vec exp(Vec x) {
  const Vec power = max(splat(-127), x * 1.44269504f);
  // Adding this rounds to a whole number, and leaves its biased exponent in the low bits.
  constexpr float kRounder = 0x1.8p23f + 127;
  const Vec shifted = power + kRounder;
  const Vec fraction = power - (shifted - kRounder);
  return Vec(BitVec(shifted) << 23) * polynomial(fraction, 1.0f, 0.693146978f, 0.24022242f,
                                                 0.0555073376f, 0.009671518f, 0.00132647425f);
}

FF_INLINE Vec sigmoid(Vec x) {
  const Vec small = exp(-abs(x));
  return (x < 0.0f ? small : splat(1)) / (1.0f + small);
}

// Keeps its relative accuracy near zero, since a soft cap multiplies the result by the cap.
FF_INLINE Vec tanh(Vec x) {
  const Vec square = x * x, small = exp(-2.0f * abs(x));
  const Vec near = x + x * square *
                           polynomial(square, -0.33333298f, 0.13331924f, -0.0537838194f,
                                      0.020795931f, -0.00589510646f);
  const Vec far = Vec(BitVec((1.0f - small) / (1.0f + small)) | (BitVec(x) & 0x80000000u));
  return square < 0.36f ? near : far;
}

struct Normal {
  Vec cdf, pdf;
};

// The tail is exp(-x²/2) times a smooth function of 1 / (1 + 0.35|x|), fitted within 1e-7.
FF_INLINE Normal standard_normal(Vec x) {
  const Vec bell = exp(-0.5f * x * x), t = 1.0f / (1.0f + 0.35f * abs(x));
  const Vec tail = bell * t *
                   polynomial(t, 0.139777726f, 0.136832829f, 0.143444104f, 0.0080418423f,
                              0.212401237f, -0.18537853f, 0.0448808409f);
  return {x < 0.0f ? tail : 1.0f - tail, bell * 0.39894228f};
}

}  // namespace ff::FF_ISA

// The vector types, mathematics and bit intrinsics that the kernels use, for a host compiler. The
// approximate functions are as exact here as the host's, which is more so than on a card.
#pragma once

#define FF_VECTORS(name, Element)                                        \
  struct alignas(8) name##2 { Element x, y; };                           \
  struct alignas(16) name##4 { Element x, y, z, w; };                    \
  inline name##2 make_##name##2(Element x, Element y) { return {x, y}; } \
  inline name##4 make_##name##4(Element x, Element y, Element z, Element w) { return {x, y, z, w}; }
FF_VECTORS(float, float)
FF_VECTORS(int, int)
FF_VECTORS(uint, unsigned)
#undef FF_VECTORS

extern "C" {
float copysignf(float, float), exp2f(float), fabsf(float), fmaf(float, float, float), logf(float),
    sqrtf(float), tanhf(float);
}

// Inline, as the host's library would make a call of it. A NaN loses to a number.
#define fmaxf ff_fmaxf
inline float fmaxf(float a, float b) { return a > b || b != b ? a : b; }

template <typename A, typename B>
auto max(A a, B b) -> decltype(a % b) {
  return a > b ? a : b;
}
template <typename A, typename B>
auto min(A a, B b) -> decltype(a % b) {
  return a < b ? a : b;
}

inline float rsqrtf(float x) { return 1 / sqrtf(x); }

// Never fused into a multiply-add.
inline float __fmul_rn(float a, float b) {
  const volatile float product = a * b;
  return product;
}

#define FF_BIT_CAST(name, To, From)          \
  inline To name(From from) {                \
    To to;                                   \
    __builtin_memcpy(&to, &from, sizeof to); \
    return to;                               \
  }
FF_BIT_CAST(__float_as_uint, unsigned, float)
FF_BIT_CAST(__uint_as_float, float, unsigned)
#undef FF_BIT_CAST

inline unsigned __umulhi(unsigned a, unsigned b) { return 1ull * a * b >> 32; }

inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
  const auto byte = [&](int i) -> unsigned {
    return ((1ull * high << 32 | low) >> 8 * (selector >> 4 * i & 7) & 0xff) << 8 * i;
  };
  return byte(0) | byte(1) | byte(2) | byte(3);
}

// Reading and writing fp32, bf16 and fp16 memory as vectors of floats.
#pragma once

#include <algorithm>

#include "simd/vector.h"

namespace ff::FF_ISA {

struct BFloat16 {
  std::uint16_t bits;
};
struct Float16 {
  std::uint16_t bits;
};

FF_INLINE BitVec widen(HalfVec v) {
#if FF_X86_BITS == 512
  return BitVec(_mm512_maskz_cvtepu16_epi32(0xffff, __m256i(v)));
#elif FF_X86_BITS == 256
  return BitVec(_mm256_cvtepu16_epi32(__m128i(v)));
#else
  return __builtin_convertvector(v, BitVec);
#endif
}

FF_INLINE HalfVec narrow(BitVec v) { return __builtin_convertvector(v, HalfVec); }

FF_INLINE Vec load_floats(const float* source) { return load(source); }
FF_INLINE void store_floats(float* target, Vec v) { store(target, v); }

FF_INLINE Vec load_floats(const BFloat16* source) {
  return Vec(widen(load<HalfVec>(source)) << 16);
}

FF_INLINE void store_floats(BFloat16* target, Vec v) {
#if defined(__AVX512BF16__) && FF_X86_BITS == 512
  store(target, _mm512_cvtneps_pbh(v));
#else
  const BitVec bits = BitVec(v), to_nearest_even = bits + 0x7fffu + ((bits >> 16) & 1u);
  store(target, narrow((v == v ? to_nearest_even : bits | 0x400000u) >> 16));
#endif
}

FF_INLINE Vec load_floats(const Float16* source) {
  const HalfVec halves = load<HalfVec>(source);
#if FF_X86_BITS == 512
  return _mm512_maskz_cvtph_ps(0xffff, __m256i(halves));
#elif FF_X86_BITS == 256
  return _mm256_cvtph_ps(__m128i(halves));
#else
  const BitVec bits = widen(halves), magnitude = bits & 0x7fffu;
  const BitVec normal = (magnitude << 13) + (112u << 23), special = normal + (112u << 23);
  const BitVec subnormal = BitVec(to_float(IntVec(magnitude)) * 0x1p-24f);
  const BitVec result = magnitude < 0x400u ? subnormal : magnitude < 0x7c00u ? normal : special;
  return Vec(result | (bits & 0x8000u) << 16);
#endif
}

FF_INLINE void store_floats(Float16* target, Vec v) {
#if FF_X86_BITS == 512
  store(target, _mm512_maskz_cvtps_ph(0xffff, v, _MM_FROUND_TO_NEAREST_INT));
#elif FF_X86_BITS == 256
  store(target, _mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT));
#else
  const Vec size = abs(v);
  const BitVec bits = BitVec(size), infinity = BitVec{} + 0x7c00u;
  const BitVec normal = (bits - (112u << 23) + 0xfffu + ((bits >> 13) & 1u)) >> 13;
  // Floats just above 0.5 are spaced as fp16's subnormals are, so the addition does the rounding.
  const BitVec subnormal = BitVec(size + 0.5f) & 0x7ffu;
  const BitVec special = v == v ? infinity : infinity | 0x200u;
  const BitVec result = size < 0x1p-14f ? subnormal : size < 0x1p16f ? normal : special;
  store(target, narrow(result | ((BitVec(v) >> 16) & 0x8000u)));
#endif
}

template <class T>
__attribute__((noinline)) Vec gather_floats(const T* source, int count, Index stride) {
  T lanes[kLanes] = {};
  for (int lane = 0; lane < count; ++lane) lanes[lane] = source[lane * stride];
  return load_floats(lanes);
}

template <class T>
__attribute__((noinline)) void store_some_floats(T* target, Vec v, int count) {
  T lanes[kLanes];
  store_floats(lanes, v);
  std::memcpy(target, lanes, count * sizeof(T));
}

// Lanes from `count` on are read as zero and are not written.
template <class T>
FF_INLINE Vec load_floats(const T* source, int count, Index stride = 1) {
  return count == kLanes && stride == 1 ? load_floats(source)
                                        : gather_floats(source, count, stride);
}

template <class T>
FF_INLINE void store_floats(T* target, Vec v, int count) {
  count == kLanes ? store_floats(target, v) : store_some_floats(target, v, count);
}

// Calls body with `data` as a pointer to its element type.
template <class Body>
FF_INLINE auto with_elements(char* data, DType dtype, Body&& body) {
  if (dtype == DType::kFloat32) return body(reinterpret_cast<float*>(data));
  if (dtype == DType::kBFloat16) return body(reinterpret_cast<BFloat16*>(data));
  return body(reinterpret_cast<Float16*>(data));
}

// A row whose dtype is known only at run time. Its branches always go the same way, and cost less
// than the memory access beside them.
struct Row {
  char* data = nullptr;
  DType dtype = DType::kFloat32;

  explicit operator bool() const { return data; }

  FF_INLINE Vec load(Index i, int count, Index stride = 1) const {
    return with_elements(data, dtype, [&](auto* elements) FF_LAMBDA {
      return load_floats(elements + i * stride, count, stride);
    });
  }
  FF_INLINE void store(Index i, int count, Vec v) const {
    with_elements(data, dtype,
                  [&](auto* elements) FF_LAMBDA { store_floats(elements + i, v, count); });
  }
  float at(Index i) const { return load(i, 1)[0]; }
};

struct Matrix {
  char* data = nullptr;
  DType dtype = DType::kFloat32;
  Index row_stride = 0, column_stride = 1;

  Matrix() = default;
  Matrix(char* data, DType dtype, Index row_stride, Index column_stride)
      : data(data), dtype(dtype), row_stride(row_stride), column_stride(column_stride) {}
  Matrix(float* data, Index row_stride)
      : data(reinterpret_cast<char*>(data)), row_stride(row_stride) {}
  explicit Matrix(const Tensor& t) : Matrix(t.data, t.dtype, t.stride[0], t.stride[1]) {}

  explicit operator bool() const { return data; }

  Matrix from(Index row, Index column = 0) const {
    Matrix rest = *this;
    if (data) rest.data += (row * row_stride + column * column_stride) * size_of(dtype);
    return rest;
  }
  Row row(Index row) const { return {from(row).data, dtype}; }
  Matrix transposed() const { return {data, dtype, column_stride, row_stride}; }
};

inline Row row_of(const Tensor& vector) { return {vector.data, vector.dtype}; }

// The n elements of the first row of `source` as floats, with zeros up to a whole vector.
inline void read_row(Matrix source, Index n, float* target) {
  with_elements(source.data, source.dtype, [&](auto* elements) FF_LAMBDA {
    const Index stride = source.column_stride;
    for_each_vector(n, [&](Index i, int count) FF_LAMBDA {
      store(target + i, load_floats(elements + i * stride, count, stride));
    });
  });
}

// target = factor · source. The rows of `source` are padded to whole vectors.
inline void write_rows(const float* source, Index source_stride, Index rows, Index columns,
                       float factor, Matrix target) {
  with_elements(target.data, target.dtype, [&](auto* elements) FF_LAMBDA {
    for (Index row = 0; row < rows; ++row) {
      const float* from = source + row * source_stride;
      auto* to = elements + row * target.row_stride;
      for_each_vector(columns, [&](Index i, int count) FF_LAMBDA {
        store_floats(to + i, load(from + i) * factor, count);
      });
    }
  });
}

inline void zero_rows(Matrix target, Index rows, Index columns) {
  if (!target) return;
  for (Index row = 0; row < rows; ++row) {
    std::memset(target.row(row).data, 0, columns * size_of(target.dtype));
  }
}

}  // namespace ff::FF_ISA

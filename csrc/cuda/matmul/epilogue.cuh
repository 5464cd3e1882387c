// What happens to finished sums: a bias or the old result is added, and an activation applied.
#pragma once

#include "matmul/operand.cuh"
#include "rows/activation.cuh"

namespace ff::matmul {

struct Output {
  void* data;        // fp32 if `is_wide`, and else fp16
  const Half* bias;  // or null
  Half* hidden;      // null, or takes the activation of the rounded result; may be `data`
  i64 stride;        // between the rows of `data` and of `hidden`
  u32 rows, columns;
  int is_wide, accumulates;
  int is_aligned;  // the three addresses and the stride are multiples of 16 bytes
  int activation;  // its place among the kernel's
};

// A run of columns in one row. It moves in one piece if it can, and else by single elements.
struct Columns {
  u32 count;
  bool is_whole;

  template <typename T>
  FF_DEVICE void add(float (&values)[kRun], const T* source) const {
    float terms[kRun];
    if (is_whole) {
      load_floats<kRun>(terms, source);
    } else {
#pragma unroll
      for (u32 i = 0; i < kRun; ++i) terms[i] = i < count ? to_float(source[i]) : 0;
    }
#pragma unroll
    for (int i = 0; i < kRun; ++i) values[i] += terms[i];
  }

  template <typename T>
  FF_DEVICE void store(T* target, const float (&values)[kRun]) const {
    if (is_whole) return store_floats<kRun>(target, values);
#pragma unroll
    for (u32 i = 0; i < kRun; ++i) {
      if (i < count) target[i] = from_float<T>(values[i]);
    }
  }
};

// Of the rounded values, from which the backward pass computes it again.
template <typename Function>
FF_DEVICE void activate(float (&values)[kRun]) {
#pragma unroll
  for (int i = 0; i < kRun; ++i) values[i] = Function::at(rounded<Half>(values[i])).value;
}

// `row` and `column` lie inside the result.
template <typename... Activations>
FF_DEVICE void finish(const Output& out, i64 row, u32 column, float (&values)[kRun]) {
  const Columns run{out.columns - column, out.is_aligned && column + kRun <= out.columns};
  const i64 offset = row * out.stride + column;
  if (out.is_wide) {
    float* const target = static_cast<float*>(out.data) + offset;
    if (out.accumulates) run.add(values, target);
    return run.store(target, values);
  }
  Half* const target = static_cast<Half*>(out.data) + offset;
  if (out.bias || out.accumulates) run.add(values, out.bias ? out.bias + column : target);
  if (out.hidden != out.data) run.store(target, values);
  if (!out.hidden) return;
  int place = 0;
  ((place++ == out.activation ? activate<Activations>(values) : void()), ...);
  run.store(out.hidden + offset, values);
}

}  // namespace ff::matmul

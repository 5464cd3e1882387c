// dropout(activation(projected)), its gated form, and their gradients, over contiguous matrices.
//
// A warp keeps to one span of columns and takes every `row_step`th row, loading a row ahead. Its
// share of the gradient's column sums thus stays in registers, and warps never meet.
#pragma once

#include "rows/span.cuh"

namespace ff {

struct ValueAndSlope {
  float value, slope;
};

struct Relu {
  static FF_DEVICE ValueAndSlope at(float x) { return {x < 0 ? 0.0f : x, x <= 0 ? 0.0f : 1.0f}; }
};

struct ReluSquared {
  static FF_DEVICE ValueAndSlope at(float x) {
    const float positive = x < 0 ? 0.0f : x;
    return {positive * positive, 2 * positive};
  }
};

// The normal distribution's tail by formula 26.2.17 of Abramowitz and Stegun, within 7.5e-8. It
// takes half the instructions of erff, and yields the density that the slope needs.
struct Gelu {
  static FF_DEVICE ValueAndSlope at(float x) {
    const float density = 0.3989422804f * ptx::ex2(-0.5f * kLog2E * x * x);
    const float t = ptx::rcp(fmaf(0.2316419f, fabsf(x), 1.0f));
    float series = fmaf(1.330274429f, t, -1.821255978f);
    series = fmaf(series, t, 1.781477937f);
    series = fmaf(series, t, -0.356563782f);
    series = fmaf(series, t, 0.319381530f);
    const float tail = density * t * series, below = x < 0 ? tail : 1 - tail;
    return {x * below, fmaf(x, density, below)};
  }
};

// x * sigmoid(u), given u and du/dx.
FF_DEVICE ValueAndSlope gated(float x, float u, float u_slope) {
  const float gate = ptx::rcp(1 + ptx::ex2(-kLog2E * u));
  return {x * gate, fmaf(x * gate * (1 - gate), u_slope, gate)};
}

struct GeluTanh {
  static FF_DEVICE ValueAndSlope at(float x) {
    constexpr float kLinear = 1.5957691216057308f;  // 2 * sqrt(2 / pi)
    constexpr float kCubic = 0.044715f * kLinear;
    return gated(x, x * fmaf(kCubic, x * x, kLinear), fmaf(3 * kCubic, x * x, kLinear));
  }
};

struct Silu {
  static FF_DEVICE ValueAndSlope at(float x) { return gated(x, x, 1); }
};

struct ActivationParams {
  const void* projected;
  void* hidden;      // may be `projected`; in the backward pass may be null
  void* grad;        // backward only: of `hidden` on entry, and of `projected` on return
  float* bias_sums;  // backward only: [row_step, width] for column_sums, or null
  i64 rows;
  RowDropout dropout;
  int width;
  int row_step;  // at most `rows`
};

// Gives the warp's columns, and sets its first row.
template <int kRun>
FF_DEVICE Span<kRun> place_warp(int width, u32& first_row) {
  const u32 warp = blockIdx.x * (blockDim.x / kWarpSize) + warp_index();
  const u32 spans = ceil_div(width, kSpanWidth);
  first_row = warp / spans;
  return {static_cast<int>(warp % spans * kSpanWidth), width};
}

template <typename T, typename Function, int kRun, bool kBackward>
FF_DEVICE void activation(const ActivationParams& p) {
  u32 first_row;
  const Span<kRun> span = place_warp<kRun>(p.width, first_row);
  if (first_row >= p.row_step) return;

  Slice<T, kRun> next_projected, next_grad;
  const auto load = [&](i64 row) {
    next_projected = span.template load<T>(p.projected, row);
    if constexpr (kBackward) next_grad = span.template load<T>(p.grad, row);
  };
  load(first_row);
  LaneFloats bias_sums = {};

  for (i64 row = first_row; row < p.rows; row += p.row_step) {
    const u32 kept = span.kept(p.dropout, row);
    LaneFloats hidden, grad;
    next_projected.unpack(hidden);
    if constexpr (kBackward) next_grad.unpack(grad);
    if (row + p.row_step < p.rows) load(row + p.row_step);

    FF_EACH_ELEMENT(i) {
      const ValueAndSlope f = Function::at(hidden[i]);
      hidden[i] = f.value;
      // A unit that ReLU or dropout turned off passes nothing on, not even an overflow.
      if constexpr (kBackward) {
        grad[i] = kSame<Function, Relu> && f.slope == 0 ? 0.0f : grad[i] * f.slope;
      }
    }
    apply_dropout(hidden, kept, p.dropout);
    span.template store<T>(p.hidden, row, hidden);
    if constexpr (kBackward) {
      apply_dropout(grad, kept, p.dropout);
      span.template store<T>(p.grad, row, grad);
      FF_EACH_ELEMENT(i) bias_sums[i] += grad[i];
    }
  }
  if constexpr (kBackward) span.template store<float>(p.bias_sums, first_row, bias_sums);
}

struct GateParams {
  const void* projected;    // [2 * rows, width]: the gate's row, then up's
  void* hidden;             // in the backward pass may be null, or `grad_hidden`
  const void* grad_hidden;  // backward only, as is the next
  void* grad_projected;
  i64 rows;
  RowDropout dropout;
  int width;
  int row_step;
};

template <typename T, typename Function, int kRun, bool kBackward>
FF_DEVICE void gated_activation(const GateParams& p) {
  u32 first_row;
  const Span<kRun> span = place_warp<kRun>(p.width, first_row);
  if (first_row >= p.row_step) return;

  Slice<T, kRun> next_gate, next_up, next_grad;
  const auto load = [&](i64 row) {
    next_gate = span.template load<T>(p.projected, 2 * row);
    next_up = span.template load<T>(p.projected, 2 * row + 1);
    if constexpr (kBackward) next_grad = span.template load<T>(p.grad_hidden, row);
  };
  load(first_row);

  for (i64 row = first_row; row < p.rows; row += p.row_step) {
    const u32 kept = span.kept(p.dropout, row);
    LaneFloats gate, up, grad, hidden;
    next_gate.unpack(gate);
    next_up.unpack(up);
    if constexpr (kBackward) {
      next_grad.unpack(grad);
      apply_dropout(grad, kept, p.dropout);
    }
    if (row + p.row_step < p.rows) load(row + p.row_step);

    FF_EACH_ELEMENT(i) {
      const ValueAndSlope f = Function::at(gate[i]);
      hidden[i] = f.value * up[i];
      // Each of the two becomes its gradient.
      if constexpr (kBackward) gate[i] = grad[i] * up[i] * f.slope, up[i] = grad[i] * f.value;
    }
    apply_dropout(hidden, kept, p.dropout);
    span.template store<T>(p.hidden, row, hidden);
    if constexpr (kBackward) {
      span.template store<T>(p.grad_projected, 2 * row, gate);
      span.template store<T>(p.grad_projected, 2 * row + 1, up);
    }
  }
}

}  // namespace ff

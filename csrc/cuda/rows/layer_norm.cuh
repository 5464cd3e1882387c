// LayerNorm(residual + dropout(x)), reading and writing each matrix once.
//
// A block takes one row at a time, and each warp keeps one span of it in registers. Only in a row
// that is wider than that (Config::kWide) are the remaining spans read again for each pass.
// One wave of blocks takes all the rows, loading a row ahead, so weights and column sums stay in
// registers too. Config also names each tensor's element type, and kRun. Tensors are contiguous.
// Without Config::kCentred this is RMSNorm: the mean is taken as zero, and there is no bias.
// Config::kExtra adds the forward pass's copy, or the backward pass's sums of grad_x.
#pragma once

#include "rows/reduction.cuh"
#include "rows/span.cuh"

namespace ff {

struct LayerNormInputs {
  const void* x;
  const void* residual;  // or null
  const void* weight;    // or null
  i64 rows;
  RowDropout dropout;
  float2* stats;  // [rows]: the mean and the reciprocal deviation; null for the sum alone
  int width;
  float inverse_width;
  float weight_offset;  // RMSNorm only
};

struct LayerNormForwardParams {
  LayerNormInputs inputs;
  const void* bias;  // or null
  void* out;
  void* total;  // or null
  void* copy;
  float eps;
};

struct LayerNormBackwardParams {
  LayerNormInputs inputs;
  const void* grad_out;
  const void* grad_total;  // or null, as is each of the results

  void* grad_x;
  void* grad_residual;
  float* weight_sums;  // [blocks, width], for column_sums
  float* bias_sums;
  float* x_sums;
  int summed;  // x is the sum already
};

template <typename Config>
struct LayerNormRow {
  using Columns = Span<Config::kRun>;

  struct Addends {
    Slice<typename Config::X, Config::kRun> x;
    Slice<typename Config::Residual, Config::kRun> residual;
  };

  static FF_DEVICE Columns own_span(const LayerNormInputs& in) {
    return {warp_index() * kSpanWidth, in.width};
  }

  template <typename Visit>
  static FF_DEVICE void for_remaining_spans(Columns span, Visit visit) {
    if constexpr (Config::kWide) {
      while ((span.start += blockDim.x * kPerLane) < span.width) visit(span);
    }
  }

  static FF_DEVICE Addends load(const LayerNormInputs& in, Columns span, i64 row) {
    return {span.template load<typename Config::X>(in.x, row),
            span.template load<typename Config::Residual>(in.residual, row)};
  }

  static FF_DEVICE void add(LaneFloats& total, const Addends& addends, u32 kept, float keep_scale) {
    LaneFloats x;
    addends.x.unpack(x);
    addends.residual.unpack(total);
    FF_EACH_ELEMENT(i) total[i] = kept >> i & 1 ? fmaf(x[i], keep_scale, total[i]) : total[i];
  }

  static FF_DEVICE void load_weight(LaneFloats& weight, const LayerNormInputs& in, Columns span) {
    span.template load<typename Config::Weight>(in.weight).unpack(weight);
    if constexpr (!Config::kCentred) {
      FF_EACH_ELEMENT(i) weight[i] += in.weight_offset;
    }
    FF_EACH_ELEMENT(i) weight[i] = in.weight ? weight[i] : 1.0f;
  }
};

template <typename Config>
FF_DEVICE void layer_norm_forward(const LayerNormForwardParams& p) {
  using Row = LayerNormRow<Config>;
  using Columns = typename Row::Columns;
  using Total = typename Config::Total;
  const LayerNormInputs& in = p.inputs;
  const Columns own = Row::own_span(in);
  const auto load_affine = [&](Columns span, LaneFloats& weight, LaneFloats& bias) {
    Row::load_weight(weight, in, span);
    span.template load<typename Config::Bias>(Config::kCentred ? p.bias : nullptr).unpack(bias);
  };
  auto next = Row::load(in, own, blockIdx.x);
  LaneFloats own_weight, own_bias;
  load_affine(own, own_weight, own_bias);
  BlockReduction block;

  for (i64 row = blockIdx.x; row < in.rows; row += gridDim.x) {
    const auto add = [&](Columns span, const typename Row::Addends& addends, LaneFloats& total) {
      Row::add(total, addends, span.kept(in.dropout, row), in.dropout.keep_scale);
      if (p.total) {
        FF_EACH_ELEMENT(i) total[i] = rounded<Total>(total[i]);
      }
    };
    LaneFloats own_total;
    add(own, next, own_total);
    if (row + gridDim.x < in.rows) next = Row::load(in, own, row + gridDim.x);
    const auto for_the_rest = [&](auto visit) {
      Row::for_remaining_spans(own, [&](Columns span) {
        LaneFloats total;
        add(span, Row::load(in, span, row), total);
        visit(span, total);
      });
    };
    const auto pass = [&](auto visit) {
      visit(own, own_total);
      for_the_rest(visit);
    };

    float sum = 0;
    pass([&](Columns span, const LaneFloats& total) {
      span.template store<Total>(p.total, row, total);
      FF_EACH_ELEMENT(i) sum = Config::kCentred ? sum + total[i] : fmaf(total[i], total[i], sum);
    });
    if (!in.stats) continue;
    // Rounded here: fused into some of its uses, it would differ from one to the next.
    const float average = __fmul_rn(block.sum(sum), in.inverse_width);

    float mean = 0, variance = average;
    if constexpr (Config::kCentred) {
      // The deviations' own mean is what rounding took from the first sum.
      float deviations = 0, squares = 0;
      pass([&](Columns span, const LaneFloats& total) {
        FF_EACH_ELEMENT(i) {
          const float deviation = span.holds(i) ? total[i] - average : 0.0f;
          deviations += deviation;
          squares = fmaf(deviation, deviation, squares);
        }
      });
      const float2 moments = block.sum(deviations, squares);
      const float correction = moments.x * in.inverse_width;
      mean = average + correction;
      variance = moments.y * in.inverse_width - correction * correction;
    }
    const float scale = rsqrtf((variance < 0 ? 0.0f : variance) + p.eps);
    if (threadIdx.x == 0) in.stats[row] = make_float2(mean, scale);

    const auto write = [&](Columns span, const LaneFloats& total, const LaneFloats& weight,
                           const LaneFloats& bias) {
      LaneFloats out;
      FF_EACH_ELEMENT(i) out[i] = fmaf((total[i] - mean) * scale, weight[i], bias[i]);
      span.template store<typename Config::Out>(p.out, row, out);
      if constexpr (Config::kExtra) span.template store<typename Config::Copy>(p.copy, row, out);
    };
    write(own, own_total, own_weight, own_bias);
    for_the_rest([&](Columns span, const LaneFloats& total) {
      LaneFloats weight, bias;
      load_affine(span, weight, bias);
      write(span, total, weight, bias);
    });
  }
}

// With n the normalised row and g = weight * grad_out, the sum's gradient is
// scale * (g - mean(g) - n * mean(g * n)). RMSNorm's lacks mean(g).
template <typename Config>
FF_DEVICE void layer_norm_backward(const LayerNormBackwardParams& p) {
  using Row = LayerNormRow<Config>;
  using Columns = typename Row::Columns;
  const LayerNormInputs& in = p.inputs;

  struct Loaded {
    typename Row::Addends addends;
    Slice<typename Config::GradOut, Config::kRun> grad_out;
  };
  struct Terms {
    LaneFloats normalised, grad_out;
    u32 kept;
  };
  const auto load = [&](Columns span, i64 row) -> Loaded {
    return {Row::load(in, span, row),
            span.template load<typename Config::GradOut>(p.grad_out, row)};
  };
  const auto load_grad_total = [&](Columns span, i64 row) {
    return span.template load<typename Config::GradTotal>(p.grad_total, row);
  };

  const Columns own = Row::own_span(in);
  LaneFloats own_weight, weight_sums = {}, bias_sums = {}, x_sums = {};
  Row::load_weight(own_weight, in, own);
  Loaded next = load(own, blockIdx.x);
  const auto load_stats = [&](i64 row) { return in.stats ? in.stats[row] : make_float2(0, 0); };
  float2 next_stats = load_stats(blockIdx.x);
  BlockReduction block;

  for (i64 row = blockIdx.x; row < in.rows; row += gridDim.x) {
    const float mean = Config::kCentred ? next_stats.x : 0.0f, scale = next_stats.y;
    const auto expand = [&](Columns span, const Loaded& loaded) {
      Terms t;
      t.kept = span.kept(in.dropout, row);
      Row::add(t.normalised, loaded.addends, p.summed ? 0xff : t.kept,
               p.summed ? 1.0f : in.dropout.keep_scale);
      FF_EACH_ELEMENT(i) t.normalised[i] = span.holds(i) ? (t.normalised[i] - mean) * scale : 0.0f;
      loaded.grad_out.unpack(t.grad_out);
      return t;
    };
    const bool started = row != blockIdx.x;
    const auto own_grad_total = load_grad_total(own, row);
    const Terms own_terms = expand(own, next);
    if (row + gridDim.x < in.rows) {
      next = load(own, row + gridDim.x);
      next_stats = load_stats(row + gridDim.x);
    }

    float plain = 0, weighted = 0;
    const auto gather = [&](const Terms& t, const LaneFloats& weight, LaneFloats& for_weight,
                            LaneFloats& for_bias) {
      FF_EACH_ELEMENT(i) {
        const float g = t.grad_out[i] * weight[i];
        plain += g;
        weighted = fmaf(g, t.normalised[i], weighted);
        for_weight[i] = fmaf(t.grad_out[i], t.normalised[i], for_weight[i]);
        if constexpr (Config::kCentred) for_bias[i] += t.grad_out[i];
      }
    };
    gather(own_terms, own_weight, weight_sums, bias_sums);
    Row::for_remaining_spans(own, [&](Columns span) {
      LaneFloats weight, for_weight, for_bias;
      Row::load_weight(weight, in, span);
      span.template load<float>(started ? p.weight_sums : nullptr, blockIdx.x).unpack(for_weight);
      span.template load<float>(started ? p.bias_sums : nullptr, blockIdx.x).unpack(for_bias);
      gather(expand(span, load(span, row)), weight, for_weight, for_bias);
      span.template store<float>(p.weight_sums, blockIdx.x, for_weight);
      if constexpr (Config::kCentred) span.template store<float>(p.bias_sums, blockIdx.x, for_bias);
    });
    const float2 sums =
        Config::kCentred ? block.sum(plain, weighted) : make_float2(0, block.sum(weighted));
    const float mean_plain = sums.x * in.inverse_width, mean_weighted = sums.y * in.inverse_width;

    const auto write = [&](Columns span, const Terms& t, const LaneFloats& weight,
                           const auto& grad_total, LaneFloats& for_x) {
      LaneFloats grad;
      grad_total.unpack(grad);
      FF_EACH_ELEMENT(i) {
        // Rounded as it was for the mean: in a row of one element the two must cancel.
        const float centred = __fmul_rn(t.grad_out[i], weight[i]) - mean_plain;
        grad[i] = fmaf(fmaf(-t.normalised[i], mean_weighted, centred), scale, grad[i]);
      }
      span.template store<typename Config::GradResidual>(p.grad_residual, row, grad);
      apply_dropout(grad, t.kept, in.dropout);
      span.template store<typename Config::GradX>(p.grad_x, row, grad);
      if constexpr (Config::kExtra) {
        FF_EACH_ELEMENT(i) for_x[i] += grad[i];
      }
    };
    write(own, own_terms, own_weight, own_grad_total, x_sums);
    Row::for_remaining_spans(own, [&](Columns span) {
      LaneFloats weight, for_x;
      Row::load_weight(weight, in, span);
      span.template load<float>(started ? p.x_sums : nullptr, blockIdx.x).unpack(for_x);
      write(span, expand(span, load(span, row)), weight, load_grad_total(span, row), for_x);
      if constexpr (Config::kExtra) span.template store<float>(p.x_sums, blockIdx.x, for_x);
    });
  }
  own.template store<float>(p.weight_sums, blockIdx.x, weight_sums);
  if constexpr (Config::kCentred) own.template store<float>(p.bias_sums, blockIdx.x, bias_sums);
  if constexpr (Config::kExtra) own.template store<float>(p.x_sums, blockIdx.x, x_sums);
}

}  // namespace ff

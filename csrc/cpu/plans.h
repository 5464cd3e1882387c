// Each op's plan: a problem whose constants are filled in. A call adds tensors and runs the kernel.
// Methods take the arguments of their namesakes in fastformer/backends/reference.
#pragma once

#include <algorithm>
#include <string>
#include <utility>

#include "launch.h"

namespace ff {

using In = const Tensor&;
using Rate = std::pair<int, float>;  // the dropout threshold and the keep scale

inline Dropout to_dropout(In seed, Rate rate) {
  if (!seed) return {0, 0, rate.second};
  return {*seed.as<std::uint64_t>(), rate.first, rate.second};
}

inline Tensor to_seed(Object seed) { return to_vector(seed, 1); }

struct AttentionPlan {
  const Kernels& kernels;
  Index window_left, window_right;
  bool top_left;
  float scale, softcap;
  Rate rate;

  void forward(const py::tuple& inputs, Object out, Object remainder, Object stats) const {
    const auto kernel = [*this](int threads, In out, In remainder, In stats, const auto&... in) {
      kernels.attention_forward(problem(in...), {result(out), result(remainder), stats}, threads);
    };
    submit_with(inputs, kernel, heads(out), heads(remainder), heads(stats));
  }

  void backward(const py::tuple& inputs, Object out, Object remainder, Object stats,
                Object grad_out, Object grad_query, Object grad_key, Object grad_value,
                Object grad_bias, Object grad_relative_bias) const {
    const auto kernel = [*this](int threads, In out, In remainder, In stats, In grad_out, In dq,
                                In dk, In dv, In grad_bias, In grad_table, const auto&... in) {
      kernels.attention_backward(
          problem(in...), {out, remainder, stats},
          {grad_out, result(dq), result(dk), result(dv), grad_bias, grad_table}, threads);
    };
    submit_with(inputs, kernel, heads(out), heads(remainder), heads(stats), heads(grad_out),
                heads(grad_query), heads(grad_key), heads(grad_value), to_tensor(grad_bias),
                to_tensor(grad_relative_bias));
  }

 private:
  // Packed [tokens, H, D] becomes [1, H, tokens, D].
  static Tensor heads(Object object) {
    const Tensor t = to_tensor(object);
    if (t.rank != 3) return t;
    return {t.data,
            t.dtype,
            4,
            {1, t.size[1], t.size[0], t.size[2]},
            {0, t.stride[1], t.stride[0], t.stride[2]}};
  }

  // The kernel gets `others`, and then the arguments of `problem`.
  template <class Kernel, class... Tensors>
  static void submit_with(const py::tuple& inputs, const Kernel& kernel, const Tensors&... others) {
    const auto in = inputs.begin();
    submit(kernel, others..., heads(in[0]), heads(in[1]), heads(in[2]), to_tensor(in[3]),
           to_tensor(in[4]), to_tensor(in[5]), to_tensor(in[6]), to_tensor(in[7]), to_seed(in[8]),
           to_tensor(in[11]));
  }

  AttentionProblem problem(In query, In key, In value, In mask, In bias, In slopes,
                           In query_offsets, In key_offsets, In seed, In relative_bias) const {
    return {
        query,        key,         value,        mask,     bias,  slopes,  query_offsets,
        key_offsets,  window_left, window_right, top_left, scale, softcap, to_dropout(seed, rate),
        relative_bias};
  }
};

// The matrices of one call to a row-wise kernel, which are contiguous and all of one size.
struct Rows {
  Index width, count;

  Rows(Object any, Index width) : width(width), count(count_elements(any) / width) {}
  Tensor operator()(Object matrix) const { return to_matrix(matrix, count, width); }
  Tensor per_column(Object vector) const { return to_vector(vector, width); }
  Tensor per_row(Object values, Index each = 1) const { return to_matrix(values, count, each); }
};

struct LayerNormPlan {
  const Kernels& kernels;
  Index width;
  Rate rate;
  bool centred;
  float eps, weight_offset;

  Norm norm() const { return {centred, eps, weight_offset}; }

  void forward(Object x, Object residual, Object weight, Object bias, Object seed, Object out,
               Object total, Object stats, Object copy) const {
    const auto kernel = [*this](int threads, In x, In residual, In weight, In bias, In seed, In out,
                                In total, In stats, In copy) {
      kernels.layer_norm_forward({x, residual, weight, bias, to_dropout(seed, rate), norm()},
                                 {result(out), result(total), stats, result(copy)}, threads);
    };
    const Rows rows(x, width);
    submit(kernel, rows(x), rows(residual), rows.per_column(weight), rows.per_column(bias),
           to_seed(seed), rows(out), rows(total), rows.per_row(stats, 2), rows(copy));
  }

  void backward(Object x, Object residual, Object weight, Object seed, Object stats, bool summed,
                Object grad_out, Object grad_total, Object grad_x, Object grad_residual,
                Object grad_weight, Object grad_bias, Object grad_x_sums) const {
    const auto kernel = [*this, summed](int threads, In x, In residual, In weight, In seed,
                                        In stats, In grad_out, In grad_total, In grad_x,
                                        In grad_residual, const auto&... vectors) {
      kernels.layer_norm_backward(
          {x, residual, weight, {}, to_dropout(seed, rate), norm(), summed}, stats,
          {grad_out, grad_total, result(grad_x), result(grad_residual), vectors...}, threads);
    };
    const Rows rows(stats.is_none() ? grad_total : x, width);
    submit(kernel, rows(x), rows(residual), rows.per_column(weight), to_seed(seed),
           rows.per_row(stats, 2), rows(grad_out), rows(grad_total), rows(grad_x),
           rows(grad_residual), rows.per_column(grad_weight), rows.per_column(grad_bias),
           rows.per_column(grad_x_sums));
  }
};

class ActivationPlan {
 public:
  ActivationPlan(const Kernels& kernels, Index width, const std::string& name, Rate rate)
      : kernels_(kernels), width_(width), activation_(named(name)), rate_(rate) {}

  void forward(Object projected, Object seed, Object hidden) const {
    const auto kernel = [*this](int threads, In projected, In seed, In hidden) {
      kernels_.activation_forward({projected, activation_, to_dropout(seed, rate_)}, result(hidden),
                                  threads);
    };
    const Rows rows(projected, width_);
    submit(kernel, rows(projected), to_seed(seed), rows(hidden));
  }

  void backward(Object projected, Object seed, Object grad, Object hidden, Object grad_bias) const {
    const auto kernel = [*this](int threads, In projected, In seed, In grad, In hidden, In sums) {
      kernels_.activation_backward({projected, activation_, to_dropout(seed, rate_)}, grad,
                                   result(hidden), sums, threads);
    };
    const Rows rows(projected, width_);
    submit(kernel, rows(projected), to_seed(seed), rows(grad), rows(hidden),
           rows.per_column(grad_bias));
  }

 protected:
  static Activation named(const std::string& name) {
    const auto found = std::find(std::begin(kActivationNames), std::end(kActivationNames), name);
    if (found == std::end(kActivationNames)) {
      throw py::value_error("no CPU kernel has the activation " + name);
    }
    return static_cast<Activation>(found - kActivationNames);
  }

  const Kernels& kernels_;
  Index width_;
  Activation activation_;
  Rate rate_;
};

class GatePlan : ActivationPlan {
 public:
  using ActivationPlan::ActivationPlan;

  void forward(Object projected, Object seed, Object hidden) const {
    const auto kernel = [*this](int threads, In projected, In seed, In hidden) {
      kernels_.gate_forward({projected, activation_, to_dropout(seed, rate_)}, result(hidden),
                            threads);
    };
    const Rows rows(hidden, width_);
    submit(kernel, rows.per_row(projected, 2 * width_), to_seed(seed), rows(hidden));
  }

  void backward(Object projected, Object seed, Object grad_hidden, Object grad_projected,
                Object hidden) const {
    const auto kernel = [*this](int threads, In projected, In seed, In grad_hidden,
                                In grad_projected, In hidden) {
      kernels_.gate_backward({projected, activation_, to_dropout(seed, rate_)}, grad_hidden,
                             result(grad_projected), result(hidden), threads);
    };
    const Rows rows(grad_hidden, width_);
    submit(kernel, rows.per_row(projected, 2 * width_), to_seed(seed), rows(grad_hidden),
           rows.per_row(grad_projected, 2 * width_), rows(hidden));
  }
};

struct RotaryPlan {
  const Kernels& kernels;
  bool interleaved;

  void forward(Object x, Object cos, Object sin, Object out, bool inverse) const {
    const auto kernel = [*this, inverse](int threads, In x, In cos, In sin, In out) {
      kernels.rotary({x, cos, sin, interleaved, inverse}, out.data == x.data ? out : result(out),
                     threads);
    };
    submit(kernel, to_tensor(x), to_tensor(cos), to_tensor(sin), to_tensor(out));
  }
};

struct CrossEntropyPlan {
  const Kernels& kernels;
  Index classes, ignore_index;
  float label_smoothing;

  void forward(Object logits, Object target, Object class_weight, Object row_scale,
               Object losses) const {
    const auto kernel = [*this](int threads, In logits, In target, In weight, In scale, In losses) {
      kernels.cross_entropy({logits, target, weight, ignore_index, label_smoothing}, losses, scale,
                            threads);
    };
    const Rows rows(logits, classes);
    submit(kernel, rows(logits), rows.per_row(target), rows.per_column(class_weight),
           rows.per_row(row_scale), rows.per_row(losses));
  }
};

}  // namespace ff

// Each op's plan: a problem whose constants are filled in. A call adds tensors and runs the kernel.
// Methods take the arguments of their namesakes in fastformer/backends/reference.
#pragma once

#include <algorithm>
#include <string>
#include <utility>

#include "python_tensors.h"

namespace ff {

using Object = py::handle;
using Rate = std::pair<int, float>;  // the dropout threshold and the keep scale

template <class Kernel, class... Arguments>
auto call(Kernel kernel, const Arguments&... arguments) {
  const int threads = py::cast<int>(torch->thread_count());
  const py::gil_scoped_release release;
  return kernel(arguments..., threads);
}

inline Dropout to_dropout(Object seed, Rate rate) {
  if (seed.is_none()) return {0, 0, rate.second};
  return {*reinterpret_cast<std::uint64_t*>(to_address(seed)), rate.first, rate.second};
}

struct AttentionPlan {
  const Kernels& kernels;
  Index window_left, window_right;
  bool top_left;
  float scale, softcap;
  Rate rate;

  void forward(const py::tuple& inputs, Object out, Object remainder, Object stats) const {
    call(kernels.attention_forward, problem(inputs),
         AttentionOutputs{result(heads(out)), result(heads(remainder)), heads(stats)});
  }

  void backward(const py::tuple& inputs, Object out, Object remainder, Object stats,
                Object grad_out, Object grad_query, Object grad_key, Object grad_value,
                Object grad_bias, Object grad_relative_bias) const {
    call(kernels.attention_backward, problem(inputs),
         AttentionOutputs{heads(out), heads(remainder), heads(stats)},
         AttentionGradients{heads(grad_out), result(heads(grad_query)), result(heads(grad_key)),
                            result(heads(grad_value)), to_tensor(grad_bias),
                            to_tensor(grad_relative_bias)});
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

  AttentionProblem problem(const py::tuple& inputs) const {
    const auto in = inputs.begin();
    return {heads(in[0]),
            heads(in[1]),
            heads(in[2]),
            to_tensor(in[3]),
            to_tensor(in[4]),
            to_tensor(in[5]),
            to_tensor(in[6]),
            to_tensor(in[7]),
            window_left,
            window_right,
            top_left,
            scale,
            softcap,
            to_dropout(in[8], rate),
            inputs.size() > 11 ? to_tensor(in[11]) : Tensor{}};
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
  float eps;
  Rate rate;

  void forward(Object x, Object residual, Object weight, Object bias, Object seed, Object out,
               Object total, Object stats, Object copy) const {
    const Rows rows(x, width);
    call(kernels.layer_norm_forward,
         LayerNormProblem{rows(x), rows(residual), rows.per_column(weight), rows.per_column(bias),
                          to_dropout(seed, rate), eps},
         LayerNormOutputs{result(rows(out)), result(rows(total)), rows.per_row(stats, 2),
                          result(rows(copy))});
  }

  void backward(Object x, Object residual, Object weight, Object seed, Object stats, bool summed,
                Object grad_out, Object grad_total, Object grad_x, Object grad_residual,
                Object grad_weight, Object grad_bias, Object grad_x_sums) const {
    const Rows rows(stats.is_none() ? grad_total : x, width);
    call(kernels.layer_norm_backward,
         LayerNormProblem{rows(x),
                          rows(residual),
                          rows.per_column(weight),
                          {},
                          to_dropout(seed, rate),
                          eps,
                          summed},
         rows.per_row(stats, 2),
         LayerNormGradients{rows(grad_out), rows(grad_total), result(rows(grad_x)),
                            result(rows(grad_residual)), rows.per_column(grad_weight),
                            rows.per_column(grad_bias), rows.per_column(grad_x_sums)});
  }
};

class ActivationPlan {
 public:
  ActivationPlan(const Kernels& kernels, Index width, const std::string& name, Rate rate)
      : kernels_(kernels), width_(width), activation_(named(name)), rate_(rate) {}

  void forward(Object projected, Object seed, Object hidden) const {
    const Rows rows(projected, width_);
    call(kernels_.activation_forward,
         ActivationProblem{rows(projected), activation_, to_dropout(seed, rate_)},
         result(rows(hidden)));
  }

  void backward(Object projected, Object seed, Object grad, Object hidden, Object grad_bias) const {
    const Rows rows(projected, width_);
    call(kernels_.activation_backward,
         ActivationProblem{rows(projected), activation_, to_dropout(seed, rate_)}, rows(grad),
         result(rows(hidden)), rows.per_column(grad_bias));
  }

 private:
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

struct CrossEntropyPlan {
  const Kernels& kernels;
  Index classes, ignore_index;
  float label_smoothing;

  void forward(Object logits, Object target, Object class_weight, Object row_scale,
               Object losses) const {
    const Rows rows(logits, classes);
    call(kernels.cross_entropy,
         CrossEntropyProblem{rows(logits), rows.per_row(target), rows.per_column(class_weight),
                             ignore_index, label_smoothing},
         rows.per_row(losses), rows.per_row(row_scale));
  }
};

}  // namespace ff

// The middle of a feed-forward layer: activation, gate and dropout, in one pass each way.
#include "kernels.h"
#include "rows/tasks.h"
#include "simd/vector_math.h"

namespace ff::FF_ISA {
namespace {

// The forward pass ignores `grad`, and the compiler drops its arithmetic.
struct Activated {
  Vec value, grad;
};

template <Activation Kind>
FF_INLINE Activated activate(Vec x, Vec grad) {
  if constexpr (Kind == Activation::kRelu) {
    return {max(Vec{}, x), x <= 0.0f ? Vec{} : grad};
  } else if constexpr (Kind == Activation::kReluSquared) {
    const Vec positive = max(Vec{}, x);
    return {positive * positive, x <= 0.0f ? Vec{} : 2.0f * x * grad};
  } else if constexpr (Kind == Activation::kGelu) {
    const Normal normal = standard_normal(x);
    return {x * normal.cdf, grad * (normal.cdf + x * normal.pdf)};
  } else {
    // Both are x·sigmoid(u): u = x for SiLU, and (1 + tanh(u / 2)) / 2 is sigmoid(u).
    constexpr float kLinear = 1.59576912f, kCubic = kLinear * 0.044715f;
    constexpr bool kSilu = Kind == Activation::kSilu;
    const Vec gate = sigmoid(kSilu ? x : x * (kLinear + kCubic * x * x));
    const Vec slope = kSilu ? splat(1) : kLinear + 3 * kCubic * x * x;
    return {x * gate, grad * (gate + x * gate * (1.0f - gate) * slope)};
  }
}

template <class Body>
void with_activation(Activation activation, Body&& body) {
  unroll<std::size(kActivationNames)>([&](auto i) {
    constexpr auto kKind = static_cast<Activation>(decltype(i)::value);
    if (activation == kKind) body(std::integral_constant<Activation, kKind>{});
  });
}

// One row's dropout factors. With nothing to draw, they are the keep scale throughout.
class Factors {
 public:
  Factors(const Dropout& dropout, Index width)
      : mask_(dropout),
        draws_(dropout.threshold),
        width_(width),
        row_({}, width, dropout.keep_scale) {}

  const float* of_row(Index row) const {
    if (draws_) mask_.draw_row(row, width_, row_);
    return row_;
  }

 private:
  DropoutMask mask_;
  bool draws_;
  Index width_;
  RowBuffer row_;
};

}  // namespace

void activation_forward(const ActivationProblem& p, const Tensor& hidden, int threads) {
  const Index width = p.projected.size[1];
  with_activation(p.activation, [&](auto kind) {
    RowTasks(p.projected.size[0], width, threads).for_each_row([&] {
      return [&, dropout = Factors(p.dropout, width)](Index row) {
        const float* const factors = dropout.of_row(row);
        const Row in = Matrix(p.projected).row(row), out = Matrix(hidden).row(row);
        for_each_vector(width, [&](Index i, int count) FF_LAMBDA {
          const Vec x = in.load(i, count);
          out.store(i, count, activate<decltype(kind)::value>(x, Vec{}).value * load(factors + i));
        });
      };
    });
  });
}

void activation_backward(const ActivationProblem& p, const Tensor& grad, const Tensor& hidden,
                         const Tensor& grad_bias, int threads) {
  const Index width = p.projected.size[1];
  const RowTasks tasks(p.projected.size[0], width, threads);
  ColumnSums column_sums(tasks, width, 1);
  with_activation(p.activation, [&](auto kind) {
    column_sums.for_each_row([&] {
      return [&, dropout = Factors(p.dropout, width)](Index row, float* sums) {
        const float* const factors = dropout.of_row(row);
        const Row in = Matrix(p.projected).row(row), out = Matrix(hidden).row(row);
        const Row grads = Matrix(grad).row(row);
        for_each_vector(width, [&](Index i, int count) FF_LAMBDA {
          const Vec x = in.load(i, count), factor = load(factors + i);
          const Activated result =
              activate<decltype(kind)::value>(x, grads.load(i, count) * factor);
          grads.store(i, count, result.grad);
          store(sums + i, load(sums + i) + result.grad);
          if (out) out.store(i, count, result.value * factor);
        });
      };
    });
  });
  column_sums.write(0, grad_bias);
}

void gate_forward(const ActivationProblem& p, const Tensor& hidden, int threads) {
  const Index width = hidden.size[1];
  with_activation(p.activation, [&](auto kind) {
    RowTasks(hidden.size[0], width, threads).for_each_row([&] {
      return [&, dropout = Factors(p.dropout, width)](Index row) {
        const float* const factors = dropout.of_row(row);
        const Row in = Matrix(p.projected).row(row), out = Matrix(hidden).row(row);
        for_each_vector(width, [&](Index i, int count) FF_LAMBDA {
          const Vec gate = activate<decltype(kind)::value>(in.load(i, count), Vec{}).value;
          out.store(i, count, gate * in.load(width + i, count) * load(factors + i));
        });
      };
    });
  });
}

void gate_backward(const ActivationProblem& p, const Tensor& grad_hidden,
                   const Tensor& grad_projected, const Tensor& hidden, int threads) {
  const Index width = grad_hidden.size[1];
  with_activation(p.activation, [&](auto kind) {
    RowTasks(grad_hidden.size[0], width, threads).for_each_row([&] {
      return [&, dropout = Factors(p.dropout, width)](Index row) {
        const float* const factors = dropout.of_row(row);
        const Row in = Matrix(p.projected).row(row), out = Matrix(hidden).row(row);
        const Row incoming = Matrix(grad_hidden).row(row), grads = Matrix(grad_projected).row(row);
        for_each_vector(width, [&](Index i, int count) FF_LAMBDA {
          const Vec up = in.load(width + i, count), factor = load(factors + i);
          const Vec grad = incoming.load(i, count) * factor;
          const Activated gate = activate<decltype(kind)::value>(in.load(i, count), grad * up);
          grads.store(i, count, gate.grad);
          grads.store(width + i, count, grad * gate.value);
          if (out) out.store(i, count, gate.value * up * factor);
        });
      };
    });
  });
}

}  // namespace ff::FF_ISA

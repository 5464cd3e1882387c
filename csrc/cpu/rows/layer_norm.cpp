// Dropout, residual and LayerNorm or RMSNorm. Memory is crossed once; further passes over a row hit
// the cache.
//
// Deviations are taken from a first estimate of the mean and then corrected by their own mean,
// which recovers what rounding a large mean loses.
#include <cmath>

#include "kernels.h"
#include "rows/tasks.h"

namespace ff::FF_ISA {
namespace {

template <class... Tensors>
bool are_floats(const Tensors&... tensors) {
  return ((tensors.dtype == DType::kFloat32) && ...);  // as an absent tensor's dtype is
}

// With `Floats`, the dtype is a constant, and the row's branches on it fold away.
template <bool Floats>
FF_INLINE Row row_of(const Tensor& t, Index row) {
  return {Matrix(t).row(row).data, Floats ? DType::kFloat32 : t.dtype};
}

// residual + dropout(x) for one row.
struct Addends {
  Row x, residual;
  const float* factors;  // null if x is to be taken as it is

  FF_INLINE Vec sum(Index i, int count) const {
    Vec sum = x.load(i, count);
    if (factors) sum *= load(factors + i);
    return residual ? sum + residual.load(i, count) : sum;
  }
};

// A row of a result. One too large to stay in the cache is streamed to memory.
template <bool Floats>
class ResultRow {
 public:
  FF_INLINE ResultRow(const Tensor& t, Index row)
      : row_(row_of<Floats>(t, row)),
        streams_(t.dtype == DType::kFloat32 && t.elements() >= kFewestStreamed &&
                 t.size[1] % 16 == 0 &&
                 reinterpret_cast<std::uintptr_t>(t.data) % kCacheLine == 0) {}

  explicit operator bool() const { return row_.data; }
  FF_INLINE void store(Index i, int count, Vec v) const {
    streams_ ? stream(reinterpret_cast<float*>(row_.data) + i, v) : row_.store(i, count, v);
  }

 private:
  static constexpr Index kFewestStreamed = 1 << 21;
  Row row_;
  bool streams_;
};

// The next row of an input, fetched during the passes that read only the cache. Where there is
// none, `otherwise` is some row of floats that the cache holds.
template <bool Floats>
class NextRow {
 public:
  FF_INLINE NextRow(const Tensor& t, Index row, const void* otherwise)
      : data_(t && row + 1 < t.size[0] ? Matrix(t).row(row + 1).data
                                       : static_cast<const char*>(otherwise)),
        size_(Floats ? sizeof(float) : size_of(t.dtype)) {}

  FF_INLINE void prefetch(Index i) const { __builtin_prefetch(data_ + i * size_, 0, 2); }

 private:
  const char* data_;
  Index size_;
};

class Weights : public RowBuffer {
 public:
  Weights(const LayerNormProblem& p, Index width) : RowBuffer(p.weight, width, 1) {
    if (!p.weight || !p.norm.weight_offset) return;
    for (Index i = 0; i < width; ++i) (*this)[i] += p.norm.weight_offset;
  }
};

template <bool Floats, bool Centred>
void forward(const LayerNormProblem& p, const LayerNormOutputs& outputs, int threads) {
  const Index width = p.x.size[1];
  const Weights weights(p, width);
  const RowBuffer biases(p.bias, width, 0);
  const DropoutMask dropout(p.dropout);

  RowTasks(p.x.size[0], width, threads).for_each_row([&] {
    return [&, scratch = RowBuffer(width), factors = RowBuffer(width)](Index row) {
      if (dropout) dropout.draw_row(row, width, factors);
      const Addends addends = {row_of<Floats>(p.x, row), row_of<Floats>(p.residual, row),
                               dropout ? +factors : nullptr};
      const Row total = row_of<Floats>(outputs.total, row);
      const ResultRow<Floats> out(outputs.out, row);
      const Row copy = row_of<false>(outputs.copy, row);
      const NextRow<Floats> next_x(p.x, row, scratch), next_residual(p.residual, row, scratch);
      float* const values = scratch;
      const float *const weight = weights, *const bias = biases;

      Vec sum = {};
      for_each_vector(width, [&](Index i, int count) FF_LAMBDA {
        Vec value = addends.sum(i, count);
        if (total) total.store(i, count, value), value = total.load(i, count);
        store(values + i, value);
        sum += Centred ? value : value * value;
      });
      if (!out) return;
      const float mean = Centred ? sum_of_lanes(sum) / width : 0;

      Vec deviations = {}, squares = Centred ? Vec{} : sum;
      if constexpr (Centred) {
        for_each_vector(width, [&](Index i, int count) FF_LAMBDA {
          next_x.prefetch(i);
          const Vec deviation = first_lanes(load(values + i) - mean, count);
          deviations += deviation, squares += deviation * deviation;
        });
      }
      const float correction = sum_of_lanes(deviations) / width;
      const float variance = sum_of_lanes(squares) / width - correction * correction;
      const float inverse_std = 1 / std::sqrt(std::max(variance, 0.0f) + p.norm.eps);

      for_each_vector(width, [&](Index i, int count) FF_LAMBDA {
        if (!Centred) next_x.prefetch(i);
        next_residual.prefetch(i);
        const Vec normalised = (load(values + i) - mean - correction) * inverse_std;
        const Vec result = normalised * load(weight + i) + (Centred ? load(bias + i) : Vec{});
        out.store(i, count, result);
        if (copy) copy.store(i, count, result);
      });
      float* stats = outputs.stats.as<float>() + 2 * row;
      stats[0] = mean, stats[1] = inverse_std;
    };
  });
}

template <bool Floats, bool Centred>
void backward(const LayerNormProblem& p, const Tensor& stats, const LayerNormGradients& grads,
              int threads) {
  const Tensor& incoming = stats ? grads.out : grads.total;
  const Index width = incoming.size[1];
  const Weights weights(p, width);
  const DropoutMask dropout(p.dropout);
  const RowTasks tasks(incoming.size[0], width, threads);
  ColumnSums column_sums(tasks, width, grads.x_sums ? 3 : 2);

  column_sums.for_each_row([&] {
    return [&, scratch = RowBuffer(width), drawn = RowBuffer(width)](Index row, float* sums) {
      if (dropout) dropout.draw_row(row, width, drawn);
      const float* const factors = dropout ? +drawn : nullptr;
      const Addends addends = {row_of<Floats>(p.x, row), row_of<Floats>(p.residual, row),
                               p.summed ? nullptr : factors};
      const Row grad_out = row_of<Floats>(grads.out, row),
                grad_total = row_of<Floats>(grads.total, row);
      const ResultRow<Floats> grad_x(grads.x, row), grad_residual(grads.residual, row);
      float* const x_sums = grads.x_sums ? sums + 2 * column_sums.stride() : nullptr;
      const auto write = [&](Index i, int count, Vec grad) FF_LAMBDA {
        if (grad_total) grad += grad_total.load(i, count);
        if (grad_residual) grad_residual.store(i, count, grad);
        if (factors) grad *= load(factors + i);
        if (grad_x) grad_x.store(i, count, grad);
        if (x_sums) store(x_sums + i, load(x_sums + i) + grad);
      };
      if (!stats) {
        return for_each_vector(width,
                               [&](Index i, int count) FF_LAMBDA { write(i, count, Vec{}); });
      }
      const NextRow<Floats> next_x(p.x, row, scratch), next_residual(p.residual, row, scratch),
          next_grad(grads.out, row, scratch);
      const float mean = Centred ? stats.as<float>()[2 * row] : 0;
      const float inverse_std = stats.as<float>()[2 * row + 1];
      float *const deviations = scratch, *const weight_sums = sums;
      float* const bias_sums = sums + column_sums.stride();
      const float* const weight = weights;

      Vec deviation_sum = {}, grad_sum = {}, product_sum = {};
      for_each_vector(width, [&](Index i, int count) FF_LAMBDA {
        const Vec deviation = first_lanes(addends.sum(i, count) - mean, count);
        const Vec grad = grad_out.load(i, count) * load(weight + i);
        store(deviations + i, deviation);
        product_sum += grad * deviation;
        if (Centred) deviation_sum += deviation, grad_sum += grad;
      });
      const float correction = sum_of_lanes(deviation_sum) / width;
      const float grad_mean = sum_of_lanes(grad_sum) / width;
      const float projection =
          (sum_of_lanes(product_sum) / width - correction * grad_mean) * inverse_std;

      for_each_vector(width, [&](Index i, int count) FF_LAMBDA {
        const Vec normalised = (load(deviations + i) - correction) * inverse_std;
        next_x.prefetch(i), next_residual.prefetch(i), next_grad.prefetch(i);
        const Vec incoming = grad_out.load(i, count);
        store(weight_sums + i, load(weight_sums + i) + incoming * normalised);
        if (Centred) store(bias_sums + i, load(bias_sums + i) + incoming);
        const Vec centred = incoming * load(weight + i) - grad_mean;
        write(i, count, (centred - normalised * projection) * inverse_std);
      });
    };
  });
  column_sums.write(0, grads.weight);
  column_sums.write(1, grads.bias);
  column_sums.write(2, grads.x_sums);
}

}  // namespace

void layer_norm_forward(const LayerNormProblem& p, const LayerNormOutputs& outputs, int threads) {
  const bool floats = are_floats(p.x, p.residual, outputs.out, outputs.total);
  with_constant(p.norm.centred, [&](auto centred) {
    (floats ? forward<true, centred> : forward<false, centred>)(p, outputs, threads);
  });
}

void layer_norm_backward(const LayerNormProblem& p, const Tensor& stats,
                         const LayerNormGradients& grads, int threads) {
  const bool floats = are_floats(p.x, p.residual, grads.out, grads.total, grads.x, grads.residual);
  with_constant(p.norm.centred, [&](auto centred) {
    (floats ? backward<true, centred> : backward<false, centred>)(p, stats, grads, threads);
  });
}

}  // namespace ff::FF_ISA

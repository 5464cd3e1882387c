// Cross-entropy of each row of logits, and its gradient written over them.
#include <cmath>

#include "kernels.h"
#include "rows/tasks.h"
#include "simd/vector_math.h"

namespace ff::FF_ISA {
namespace {

// The sum of term(i, count) over a row. A vocabulary is too long to sum in fp32 alone.
template <class Term>
FF_INLINE double long_sum(Index n, Term&& term) {
  constexpr Index kStretch = 64 * kLanes;
  double total = 0;
  for (Index first = 0; first < n; first += kStretch) {
    Vec sum = {};
    for_each_vector(std::min(kStretch, n - first), [&](Index i, int count) FF_LAMBDA {
      sum += first_lanes(term(first + i, count), count);
    });
    total += sum_of_lanes(sum);
  }
  return total;
}

}  // namespace

void cross_entropy(const CrossEntropyProblem& p, const Tensor& losses, const Tensor& row_scale,
                   int threads) {
  const Index classes = p.logits.size[1];
  const RowBuffer class_weights(p.class_weight, classes, 1);
  const float* const weights = class_weights;
  const double smoothing = double(p.label_smoothing) / classes;  // each class's share
  const double weight_sum = long_sum(classes, [&](Index i, int) { return load(weights + i); });

  RowTasks(p.logits.size[0], classes, threads).for_each_row([&] {
    return [&, scratch = RowBuffer(classes)](Index row) {
      const Index target = p.target.as<Index>()[row];
      float& loss = losses.as<float>()[row];
      if (target == p.ignore_index || target < 0 || target >= classes) {
        loss = target == p.ignore_index ? 0 : NAN;
        if (row_scale) zero_rows(Matrix(p.logits).from(row), 1, classes);
        return;
      }
      const Row logits = Matrix(p.logits).row(row);
      float* const exponentials = scratch;

      Vec maxima = splat(-kInfinity);
      for_each_vector(classes, [&](Index i, int count) FF_LAMBDA {
        maxima = max(first_lanes(logits.load(i, count), count, -kInfinity), maxima);
      });
      const float largest = max_of_lanes(maxima);
      const double sum = long_sum(classes, [&](Index i, int count) FF_LAMBDA {
        const Vec exponential = exp(first_lanes(logits.load(i, count) - largest, count));
        store(exponentials + i, exponential);
        return exponential;
      });

      const double on_target = (1.0 - p.label_smoothing) * weights[target];
      const double on_all = on_target + smoothing * weight_sum;
      double total = on_all * std::log(sum) + on_target * (largest - logits.at(target));
      if (smoothing) {
        total += smoothing * long_sum(classes, [&](Index i, int count) FF_LAMBDA {
                   return load(weights + i) * (largest - logits.load(i, count));
                 });
      }
      loss = total;
      if (!row_scale) return;

      const double scale = row_scale.as<float>()[row];
      const float per_exponential = scale * on_all / sum, per_weight = scale * smoothing;
      for_each_vector(classes, [&](Index i, int count) FF_LAMBDA {
        logits.store(i, count,
                     load(exponentials + i) * per_exponential - load(weights + i) * per_weight);
      });
      const double at_target = on_all * exponentials[target] / sum - smoothing * weights[target];
      logits.store(target, 1, splat(scale * (at_target - on_target)));
    };
  });
}

}  // namespace ff::FF_ISA

// Adam over a table of tensors: one pass for the gradients' norm, and one for the update.
#include <cmath>

#include "kernels.h"
#include "simd/elements.h"
#include "simd/threads.h"

namespace ff::FF_ISA {
namespace {

constexpr Index kChunk = 16384;
constexpr Index kAhead = 256;  // floats; the hardware's own prefetch stops at each page

struct Place {
  float* weight;
  const float* grad;
  float *mean, *square, *step;
  char* copy;
  Index size, first_chunk;
};

struct Options {
  float rate, mean_share, square_decay, square_share, eps, l2, shrink, sign;
};

struct Chunk {
  Index tensor, start, size;
};

Chunk find_chunk(const Tensor& table, Index chunk) {
  const Place* places = table.as<Place>();
  const auto is_before = [](Index c, const Place& place) { return c < place.first_chunk; };
  const Place* place = std::upper_bound(places, places + table.size[0], chunk, is_before) - 1;
  const Index start = (chunk - place->first_chunk) * kChunk;
  return {place - places, start, std::min(kChunk, place->size - start)};
}

FF_INLINE Vec square_root(Vec v) {
#if FF_X86_BITS == 512
  return _mm512_maskz_sqrt_ps(0xffff, v);
#elif FF_X86_BITS == 256
  return _mm256_sqrt_ps(v);
#else
  for (int lane = 0; lane < kLanes; ++lane) v[lane] = std::sqrt(v[lane]);
  return v;
#endif
}

// A core keeps more lines in flight over several streams than over one.
float sum_of_squares(const float* values, Index size, float factor) {
  constexpr int kStreams = 4;
  const Index run = size / (kStreams * kLanes) * kLanes;
  Vec sums[kStreams] = {};
  for (Index i = 0; i < run; i += kLanes) {
    unroll<kStreams>([&](auto stream) FF_LAMBDA {
      __builtin_prefetch(values + stream * run + i + kAhead);
      const Vec v = load(values + stream * run + i) * factor;
      sums[stream] += v * v;
    });
  }
  for_each_vector(size - kStreams * run, [&](Index i, int count) FF_LAMBDA {
    const Vec v = load_floats(values + kStreams * run + i, count) * factor;
    sums[0] += v * v;
  });
  return sum_of_lanes((sums[0] + sums[1]) + (sums[2] + sums[3]));
}

// 1 - (1 - share) ** step
double bias_correction(float share, float step) {
  return -std::expm1(step * std::log1p(-1.0 * share));
}

void update(const Place& p, const Options o, Chunk chunk, float factor, Row copy) {
  const float step_size = o.rate / bias_correction(o.mean_share, *p.step);
  const float boost = 1 / std::sqrt(bias_correction(o.square_share, *p.step));
  float *weight = p.weight + chunk.start, *mean = p.mean + chunk.start;
  float* square = p.square + chunk.start;
  const float* grad = p.grad + chunk.start;
  factor *= o.sign;
  for_each_vector(chunk.size, [&](Index i, int count) FF_LAMBDA {
    __builtin_prefetch(weight + i + kAhead), __builtin_prefetch(grad + i + kAhead);
    __builtin_prefetch(mean + i + kAhead), __builtin_prefetch(square + i + kAhead);
    Vec w = load_floats(weight + i, count), g = load_floats(grad + i, count) * factor;
    Vec m = load_floats(mean + i, count), v = load_floats(square + i, count);
    if (o.l2 != 0) g += o.l2 * w;
    m += o.mean_share * (g - m);
    v = o.square_decay * v + o.square_share * g * g;
    w = w * o.shrink - step_size * m / (square_root(v) * boost + o.eps);
    store_floats(weight + i, w, count);
    store_floats(mean + i, m, count);
    store_floats(square + i, v, count);
    if (copy) copy.store(chunk.start + i, count, w);
  });
}

void copy_alone(const Place& p, Chunk chunk, Row copy) {
  for_each_vector(copy ? chunk.size : 0, [&](Index i, int count) FF_LAMBDA {
    copy.store(chunk.start + i, count, load_floats(p.weight + chunk.start + i, count));
  });
}

}  // namespace

void adam(const AdamProblem& p, const Tensor& sums, const Tensor& outcome, int threads) {
  const Place* places = p.places.as<Place>();
  Index elements = 0;
  for (Index i = 0; i < p.places.size[0]; ++i) elements += places[i].size;
  threads = threads_for(16.0 * elements, threads);

  float factor = p.scale ? 1 / *p.scale.as<float>() : 1, norm = 0;
  if (sums) {
    run_tasks(p.chunks, threads, [&] {
      return [&](Index task) {
        const Chunk c = find_chunk(p.places, task);
        sums.as<float>()[task] = sum_of_squares(places[c.tensor].grad + c.start, c.size, factor);
      };
    });
    double total = 0;
    for (Index i = 0; i < sums.size[0]; ++i) total += sums.as<float>()[i];
    norm = std::sqrt(total);
    const float clip = p.max_norm / (norm + 1e-6f);
    factor *= clip > 1 ? 1 : clip;  // NaN stays NaN
  }
  const bool skipped =
      (p.overflowed && *p.overflowed.as<float>() != 0) || (p.scale && !std::isfinite(norm));
  float* const told = outcome.as<float>();
  told[0] = norm, told[1] = skipped, told[2] = factor;
  for (Index i = 0; i < p.places.size[0]; ++i) *places[i].step += !skipped;

  run_tasks(p.chunks, threads, [&] {
    return [&](Index task) {
      const Chunk c = find_chunk(p.places, task);
      const Place& place = places[c.tensor];
      const Row copy{place.copy, p.copy_dtype};
      if (skipped) return copy_alone(place, c, copy);
      update(place, p.options.as<Options>()[c.tensor], c, factor, copy);
    };
  });
}

}  // namespace ff::FF_ISA

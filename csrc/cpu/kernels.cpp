// One instruction set's table of kernels, and the loop that measures its peak.
#include "kernels.h"

#include "matmul/product.h"
#include "simd/threads.h"

namespace ff::FF_ISA {
namespace {

template <class Math>
double spin(Index rounds, int threads) {
  constexpr int kChains = kBlockRows * kBlockVectors;
  run_tasks(threads, threads, [&] {
    return [&](Index) {
      // Volatile on the way in and out, so that the compiler can neither fold nor drop the loop.
      volatile float opaque = 0;
      Vec sums[kChains];
      unroll<kChains>([&](auto i) FF_LAMBDA { sums[i] = splat(opaque); });
      const Vec factor = splat(opaque);
      for (Index round = 0; round < rounds; ++round) {
        unroll<kChains>([&](auto i)
                            FF_LAMBDA { sums[i] = Math::multiply_add(sums[i], sums[i], factor); });
      }
      unroll<kChains>([&](auto i) FF_LAMBDA { opaque = sum_of_lanes(sums[i]); });
    };
  });
  return 2.0 * Math::kDepth * kLanes * kChains * rounds * threads;
}

double spin_multiply_adds(DType dtype, Index rounds, int threads) {
  return with_math(dtype, [&](auto math) { return spin<decltype(math)>(rounds, threads); });
}

}  // namespace

extern const Kernels kKernels = {attention_forward,
                                 attention_backward,
                                 layer_norm_forward,
                                 layer_norm_backward,
                                 activation_forward,
                                 activation_backward,
                                 gate_forward,
                                 gate_backward,
                                 rotary,
                                 cross_entropy,
                                 column_sums,
                                 matmul,
                                 adam,
                                 spin_multiply_adds};

}  // namespace ff::FF_ISA

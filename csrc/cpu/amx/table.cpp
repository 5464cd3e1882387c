// The `amx` instruction set: the kernels of avx512_bf16, told to multiply bf16 on tiles.
#if defined(FF_AMX)
#include "amx/lease.h"
#include "kernels.h"
#include "simd/threads.h"

namespace ff::FF_ISA {

extern const Kernels kKernels;

namespace {

template <auto Kernel, class Problem, class... Rest>
void on_tiles(const Problem& problem, Rest... rest) {
  Problem marked = problem;
  marked.amx = true;
  Kernel(marked, rest...);
}

constexpr int kChains = 6;  // with A and B, every tile

double spin_tiles(DType dtype, Index rounds, int threads) {
  if (dtype != DType::kBFloat16) return kKernels.spin_multiply_adds(dtype, rounds, threads);
  run_tasks(threads, threads, [&] {
    return [&, lease = amx::Lease()](Index) {
      for (Index round = 0; round < rounds; ++round) {
        unroll<kChains>([](auto c) FF_LAMBDA { amx::multiply_add<c, kChains, kChains + 1>(); });
      }
    };
  });
  return 4.0 * amx::kSide * amx::kSide * amx::kSide * kChains * rounds * threads;
}

}  // namespace

// Null if this machine has no tiles.
const Kernels* amx_kernels() {
  static Kernels kernels = kKernels;
  kernels.attention_forward = on_tiles<attention_forward>;
  kernels.attention_backward = on_tiles<attention_backward>;
  kernels.matmul = on_tiles<matmul>;
  kernels.spin_multiply_adds = spin_tiles;
  return amx::is_present() ? &kernels : nullptr;
}

}  // namespace ff::FF_ISA
#endif

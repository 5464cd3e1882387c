// Runs the product's own loads and stores on a slab that notes every address that it is asked for.
#pragma once

#include "matmul/kernels.cuh"

namespace ff {

using namespace matmul;

struct SpyParams {
  const void* in;
  int* out;      // [threads, kMostAccesses, 2]: the byte offset, and what it would be unpadded
  int argument;  // an Access
};

constexpr int kMostAccesses = 32;
enum Access { kCopy, kTransposeWords, kTransposeHalves, kMultiply };

static int* notes[kThreads];

struct Spy : Slab {
  FF_DEVICE Half* at(u32 group, u32 depth, u32 line) {
    Half* const address = Slab::at(group, depth, line);
    const int offset = 2 * (address - Slab::at(0, 0, 0));
    *notes[threadIdx.x]++ = offset;
    *notes[threadIdx.x]++ = offset - group * 2 * kPadding;
    return address;
  }
};

FF_DEVICE void spy(const SpyParams& params) {
  auto& slabs = shared_memory<Slabs<Spy>>();
  notes[threadIdx.x] = params.out + threadIdx.x * kMostAccesses * 2;
  if (params.argument == kCopy) Copier::commit({}, slabs.a);
  if (params.argument == kTransposeWords) Transposer<2>::commit({}, slabs.a);
  if (params.argument == kTransposeHalves) Transposer<1>::commit({}, slabs.b);
  if (params.argument == kMultiply) {
    Chain{}.extend<Copier, 0, kSlabDepth / 2>(slabs);
    Chain{}.extend<Transposer<2>, kSlabDepth / 2, kSlabDepth>(slabs);
  }
}

}  // namespace ff

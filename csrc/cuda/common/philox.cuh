// Philox4x32 (Salmon, Moraes, Dror and Shaw, 2011): 128 random bits from a seed and a counter.
#pragma once

#include "common/ptx.cuh"

namespace ff {

// x is the low word of the product, and y the high one.
template <u32 kFactor>
FF_DEVICE uint2 wide_product(u32 a) {
  // Pascal multiplies 16 bits at a time: this takes seven instructions, and the other form ten.
  if (ptx::architecture() < 70) return make_uint2(a * kFactor, __umulhi(a, kFactor));
  const u64 product = u64{kFactor} * a;
  return make_uint2(static_cast<u32>(product), static_cast<u32>(product >> 32));
}

// Seven rounds are the fewest that pass BigCrush in that paper. The usual ten add a margin that is
// dear on Pascal.
template <int kRounds = 7>
FF_DEVICE uint4 philox(u64 seed, uint4 counter) {
  u32 key_low = static_cast<u32>(seed), key_high = static_cast<u32>(seed >> 32);
#pragma unroll
  for (int round = 0; round < kRounds; ++round) {
    const uint2 first = wide_product<0xd2511f53u>(counter.x);
    const uint2 second = wide_product<0xcd9e8d57u>(counter.z);
    counter = make_uint4(second.y ^ counter.y ^ key_low, second.x, first.y ^ counter.w ^ key_high,
                         first.x);
    key_low += 0x9e3779b9u;
    key_high += 0xbb67ae85u;
  }
  return counter;
}

}  // namespace ff

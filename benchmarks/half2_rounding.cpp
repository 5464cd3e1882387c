// The sums of csrc/cuda/matmul, bit for bit, several times as fast as the emulator gives them.

#include "../emulator/cuda.h"
#include "../emulator/half2.h"

namespace {

using namespace ff::emulator;
using Unaligned = float __attribute__((vector_size(32), aligned(4)));

constexpr int kTile = 128, kVectors = kTile / 8;

// Adds terms [begin, end) to half a row of a tile, in chains of this length, or for 0 in fp32.
void add(Floats* sums, const float* a, const Unaligned* b, int begin, int end, int chain) {
  for (int start = begin; start < end; start += chain ? chain : 1) {
    Floats partial[8] = {};
    for (int k = start; k < min(start + chain, end); ++k) {
#pragma GCC unroll 8
      for (int v = 0; v < 8; ++v) {
        partial[v] = widen(narrow(add_to_odd(a[k] * b[k * kVectors + v], partial[v])));
      }
    }
#pragma GCC unroll 8
    for (int v = 0; v < 8; ++v) sums[v] += chain ? partial[v] : a[start] * b[start * kVectors + v];
  }
}

bool is_doubtful(const float* sums) {
  bool is_finite = true, some_below = false, some_above = false;
  for (int i = 0; i < kTile * kTile; ++i) {
    is_finite &= fabsf(sums[i]) <= ff::kFloatMax;
    some_below |= sums[i] < 0, some_above |= sums[i] > 0;
  }
  return !is_finite || some_below != some_above;
}

}  // namespace

// One block: `a` is [kTile, depth] and `b` is [depth, kTile]. Gives whether it was done again.
extern "C" bool add_block(const float* a, const Unaligned* b, Unaligned* out, int depth, int begin,
                          int end, int chain) {
  Floats sums[kTile * kVectors] = {};
  const auto add_to_all = [&](int from, int to, int length) {
    for (int i = 0; i < 2 * kTile; ++i) {
      add(sums + 8 * i, a + i / 2 * depth, b + i % 2 * 8, from, to, length);
    }
  };
  int chained = chain > 16 ? end - (end - begin) % chain : chain ? end : begin;
  add_to_all(begin, chained, chain);
  const bool is_redone = is_doubtful(reinterpret_cast<float*>(sums));
  if (is_redone) __builtin_memset(sums, 0, sizeof sums), chained = begin;
  add_to_all(chained, end, 0);
  for (int i = 0; i < kTile * kVectors; ++i) out[i] += sums[i];
  return is_redone;
}

// Rotary positions over strided [A, B, C, size] tensors.
//
// A thread turns kRun pairs of one head, or copies kRun of the features past the pairs. It reads
// all that it writes, and nothing that another writes, so the result may replace the input.
#pragma once

#include "common/block.cuh"
#include "common/vector.cuh"

namespace ff {

struct Heads {
  void* data;
  i64 strides[3];  // 0 along an axis that broadcasts
};

struct RotaryParams {
  Heads x, cos, sin, out;
  u64 sizes[3];
  int pairs;
  int runs;    // the threads of a head; in place, there are none for the copy
  float sign;  // of sin
};

template <typename T, typename Cos, typename Sin, int kRun, bool kInterleaved>
FF_DEVICE void rotary(const RotaryParams& p) {
  const u64 thread = static_cast<u64>(blockIdx.x) * blockDim.x + threadIdx.x;
  const u64 head = thread / p.runs, line = head / p.sizes[2], a = line / p.sizes[1];
  if (a >= p.sizes[0]) return;
  const u64 b = line - a * p.sizes[1], c = head - line * p.sizes[2];
  const auto offset = [&](const Heads& t) {
    return a * t.strides[0] + b * t.strides[1] + c * t.strides[2];
  };
  const T* x = static_cast<const T*>(p.x.data) + offset(p.x);
  T* out = static_cast<T*>(p.out.data) + offset(p.out);
  const int i = static_cast<int>(thread - head * p.runs) * kRun;
  if (i >= p.pairs) return Vector<T, kRun>::load(x + p.pairs + i).store(out + p.pairs + i);

  const int first = kInterleaved ? 2 * i : i, second = first + (kInterleaved ? kRun : p.pairs);
  float values[2 * kRun], cos[kRun], sin[kRun];
  load_floats<kRun>(values, x + first);
  load_floats<kRun>(values + kRun, x + second);
  load_floats<kRun>(cos, static_cast<const Cos*>(p.cos.data) + offset(p.cos) + i);
  load_floats<kRun>(sin, static_cast<const Sin*>(p.sin.data) + offset(p.sin) + i);
#pragma unroll
  for (int j = 0; j < kRun; ++j) {
    float &u = values[kInterleaved ? 2 * j : j], &v = values[kInterleaved ? 2 * j + 1 : j + kRun];
    const float signed_sin = sin[j] * p.sign, turned = fmaf(u, cos[j], -v * signed_sin);
    v = fmaf(v, cos[j], u * signed_sin);
    u = turned;
  }
  store_floats<kRun>(out + first, values);
  store_floats<kRun>(out + second, values + kRun);
}

}  // namespace ff

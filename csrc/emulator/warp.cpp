// Warp-wide instructions, with the fragment layouts of NVIDIA's PTX ISA.

#include "warp.h"

#include <cstdint>
#include <cstring>

namespace ff::emulator {
namespace {

template <typename Operands>
Operands& of(void* lane) {
  return *static_cast<Operands*>(lane);
}

template <typename To, typename From>
To bit_cast(From from) {
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

bool whole_warp(void* const (&lanes)[32]) {
  for (void* lane : lanes) {
    if (!lane) return false;
  }
  return true;
}

}  // namespace

float half_to_float(unsigned short bits) {
  const uint32_t sign = uint32_t{bits & 0x8000u} << 16, rest = uint32_t{bits & 0x7fffu} << 13;
  if (rest >= 0x0f800000u) return bit_cast<float>(sign | 0x7f800000u | rest);
  // No fp32 subnormal is formed on the way, since the process may flush those to zero.
  const float magnitude = rest < 0x00800000u ? static_cast<float>(bits & 0x3ff) * 0x1p-24f
                                             : bit_cast<float>(rest + (112u << 23));
  return bit_cast<float>(sign | bit_cast<uint32_t>(magnitude));
}

unsigned short float_to_half(float x) {
  const uint32_t sign = bit_cast<uint32_t>(x) >> 16 & 0x8000u;
  const float magnitude = __builtin_fabsf(x);
  if (x != x) return 0x7fff;
  if (magnitude >= 65520.0f) return sign | 0x7c00u;
  if (magnitude < 0x1p-14f) {
    return sign | static_cast<uint32_t>(__builtin_rintf(magnitude * 0x1p24f));
  }
  const uint32_t bits = bit_cast<uint32_t>(magnitude) - (112u << 23);
  return sign | (bits + 0xfffu + (bits >> 13 & 1)) >> 13;
}

const char* synchronize(void* const (&)[32]) { return nullptr; }

const char* shuffle(void* const (&lanes)[32]) {
  for (void* lane : lanes) {
    if (!lane) continue;
    void* source = lanes[of<Shuffle>(lane).source];
    if (!source) return "a shuffle reads from a lane that takes no part in it";
    of<Shuffle>(lane).result = of<Shuffle>(source).value;
  }
  return nullptr;
}

const char* vote(void* const (&lanes)[32]) {
  unsigned ballot = 0;
  for (int i = 0; i < 32; ++i) {
    if (lanes[i] && of<Vote>(lanes[i]).predicate) ballot |= 1u << i;
  }
  for (void* lane : lanes) {
    if (lane) of<Vote>(lane).ballot = ballot;
  }
  return nullptr;
}

// The card's order of summation is not documented. Products of fp16 values are exact in fp32.
const char* mma_m16n8k8(void* const (&lanes)[32]) {
  if (position.architecture < 75) return "mma needs sm_75";
  if (!whole_warp(lanes)) return "mma needs all 32 lanes";
  static float widened[1 << 16];
  if (!widened[1]) {
    for (int bits = 0; bits < 1 << 16; ++bits) widened[bits] = half_to_float(bits);
  }
  float a[16][8], b[8][8], product[16][8] = {};
  for (int lane = 0; lane < 32; ++lane) {
    const MatrixProduct& operands = of<MatrixProduct>(lanes[lane]);
    const int group = lane / 4, pair = lane % 4 * 2;
    for (int i = 0; i < 2; ++i) {
      a[group][pair + i] = widened[operands.a[0] >> 16 * i & 0xffff];
      a[group + 8][pair + i] = widened[operands.a[1] >> 16 * i & 0xffff];
      b[pair + i][group] = widened[operands.b >> 16 * i & 0xffff];
    }
  }
  for (int row = 0; row < 16; ++row) {
    for (int k = 0; k < 8; ++k) {
      for (int column = 0; column < 8; ++column) product[row][column] += a[row][k] * b[k][column];
    }
  }
  for (int lane = 0; lane < 32; ++lane) {
    float* c = of<MatrixProduct>(lanes[lane]).c;
    for (int i = 0; i < 4; ++i) c[i] += product[lane / 4 + i / 2 * 8][lane % 4 * 2 + i % 2];
  }
  return nullptr;
}

const char* ldmatrix(void* const (&lanes)[32]) {
  if (position.architecture < 75) return "ldmatrix needs sm_75";
  if (!whole_warp(lanes)) return "ldmatrix needs all 32 lanes";
  // sm_75 wants a valid address even from the lanes whose address it does not use.
  for (void* lane : lanes) {
    const uintptr_t offset = reinterpret_cast<uintptr_t>(of<MatrixLoad>(lane).row) -
                             reinterpret_cast<uintptr_t>(position.shared);
    if (offset >= position.shared_bytes / 16 * 16) return "ldmatrix reads outside shared memory";
    if (offset % 16) return "ldmatrix reads a misaligned row";
  }
  const MatrixLoad& shape = of<MatrixLoad>(lanes[0]);
  for (int m = 0; m < shape.matrices; ++m) {
    uint16_t matrix[8][8];
    for (int row = 0; row < 8; ++row) {
      std::memcpy(matrix[row], of<MatrixLoad>(lanes[8 * m + row]).row, sizeof matrix[row]);
    }
    for (int lane = 0; lane < 32; ++lane) {
      const int group = lane / 4, pair = lane % 4 * 2;
      const auto element = [&](int i) -> unsigned {
        return shape.transposed ? matrix[pair + i][group] : matrix[group][pair + i];
      };
      of<MatrixLoad>(lanes[lane]).out[m] = element(0) | element(1) << 16;
    }
  }
  return nullptr;
}

}  // namespace ff::emulator

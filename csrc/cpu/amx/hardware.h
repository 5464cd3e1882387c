// AMX's instructions, and Linux's permission to use them. Strides count words.
//
// These are not GCC's intrinsics, which take no template argument as a register, and which do not
// tell the optimizer what memory they read.
#pragma once

#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cerrno>

#include "amx/config.h"

namespace ff::FF_ISA::amx {

// Whether the CPU multiplies bf16 tiles, and the system saves them when it switches threads.
inline bool is_present() {
  constexpr unsigned kBFloat16AndTiles = 1 << 22 | 1 << 24, kTileState = 3 << 17;
  unsigned a, b, c, d;
  if (!__get_cpuid_count(7, 0, &a, &b, &c, &d) || ~d & kBFloat16AndTiles) return false;
  asm volatile("xgetbv" : "=a"(a), "=d"(d) : "c"(0));
  return !(~a & kTileState);
}

// For the whole process. Returns the reason for a refusal, or 0.
inline int ask_permission() {
  constexpr long kRequestPermission = 0x1023, kTileData = 18;
  return syscall(SYS_arch_prctl, kRequestPermission, kTileData) ? errno : 0;
}

inline void configure(const Config& config) { asm volatile("ldtilecfg %0" : : "m"(config)); }

inline Config configuration() {
  Config config;
  asm volatile("sttilecfg %0" : "=m"(config));
  return config;
}

template <int Tile>
inline void zero() {
  asm volatile("tilezero %%tmm%c0" : : "i"(Tile));
}

// What is read `Once` does not push other data out of the first-level cache.
template <int Tile, bool Once = false>
inline void load(const float* words, std::int64_t stride) {
  if constexpr (Once) {
    asm volatile("tileloaddt1 (%0,%1,4), %%tmm%c2"
                 :
                 : "r"(words), "r"(stride), "i"(Tile)
                 : "memory");
  } else {
    asm volatile("tileloadd (%0,%1,4), %%tmm%c2" : : "r"(words), "r"(stride), "i"(Tile) : "memory");
  }
}

template <int Tile>
inline void store(float* words, std::int64_t stride) {
  asm volatile("tilestored %%tmm%c2, (%0,%1,4)" : : "r"(words), "r"(stride), "i"(Tile) : "memory");
}

// C += A·B, where the words of A and B are pairs of bf16 values.
template <int C, int A, int B>
inline void multiply_add() {
  asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(C), "i"(A), "i"(B));
}

}  // namespace ff::FF_ISA::amx

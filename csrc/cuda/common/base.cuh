// Names that every kernel uses. NVRTC has no standard headers, so nothing here includes one.
#pragma once

#define FF_DEVICE __device__ __forceinline__

namespace ff {

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i64 = long long;

constexpr int kWarpSize = 32;
constexpr u32 kAllLanes = 0xffffffffu;
constexpr float kLog2E = 1.4426950408889634f;
constexpr float kFloatMax = 3.4028234663852886e38f;

FF_DEVICE float infinity() { return __uint_as_float(0x7f800000u); }
FF_DEVICE float not_a_number() { return __uint_as_float(0x7fffffffu); }

template <typename A, typename B>
constexpr bool kSame = false;
template <typename A>
constexpr bool kSame<A, A> = true;

template <typename T>
FF_DEVICE constexpr T ceil_div(T a, T b) {
  return (a + b - 1) / b;
}

// Declared only, for the generated entry point to name a kernel's parameter type.
template <typename Params>
__device__ Params params_of(void (*)(const Params&));

}  // namespace ff

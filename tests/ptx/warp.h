// A warp's registers. An instruction works on all 32 lanes at once, and writes the active ones.
#pragma once

#include <deque>
#include <type_traits>

#include "memory.h"
#include "numbers.h"

namespace ptx {

template <typename T, int kCount = kLanes>
struct alignas(32) Lanes {
  T values[kCount];

  T& operator[](int index) { return values[index]; }
  const T& operator[](int index) const { return values[index]; }

  template <typename F>
  [[gnu::always_inline]] static Lanes from(F value_at) {
    Lanes made;
    for (int index = 0; index < kCount; ++index) made[index] = value_at(index);
    return made;
  }
};

// Bits above the width of a register's type mean nothing.
using Register = Lanes<u32>;
using Halves = Lanes<u16, 2 * kLanes>;
// The two 16-bit floats of each lane, widened. Where the type is no pair, the second is unused.
using Pairs = Lanes<float, 2 * kLanes>;

template <typename F>
[[gnu::always_inline]] inline void for_each_lane(u32 lanes, F action) {
  for (; lanes; lanes &= lanes - 1) action(std::countr_zero(lanes));
}

[[gnu::noinline]] inline Pairs widen(const Register& packed, Kind kind) {
  const auto& halves = reinterpret_cast<const Halves&>(packed);
  if (kind == Kind::kHalf) return Pairs::from([&](int i) { return from_half(halves[i]); });
  return Pairs::from([&](int i) { return from_bfloat(halves[i]); });
}

// A `cp.async` that has not been waited for.
struct Copy {
  u32 target, size;
  u8 data[16];
};

struct Warp {
  Register* registers;
  Memory* memory;
  int first_thread;
  u32 active = kAllLanes;
  std::deque<std::vector<Copy>> copies{1};  // by group; the last is still open

  const Register& bits(const Operand& source) const { return registers[source.slot]; }

  u32 lanes_where(const Operand& predicate) const {
    u32 lanes = 0;
    for (int lane = 0; lane < kLanes; ++lane) lanes |= (bits(predicate)[lane] & 1) << lane;
    return predicate.is_negated ? ~lanes : lanes;
  }

  // T has 32 or 64 bits, and a narrower `type` is extended to it.
  template <typename T>
  [[gnu::noinline]] Lanes<T> read(const Operand& source, Type type) const {
    const Register &low = bits(source), &high = (&low)[source.is_wide];
    const auto each = [&](auto convert) {
      return Lanes<T>::from([&](int lane) { return convert(low[lane]); });
    };
    if constexpr (std::is_same_v<T, float>) {
      if (type.kind == Kind::kHalf) return each([](u32 x) { return from_half(x); });
      if (type.kind == Kind::kBFloat) return each([](u32 x) { return from_bfloat(x); });
      if (type.flushes) return each([](u32 x) { return flushed(float_of(x)); });
      return std::bit_cast<Lanes<float>>(low);
    } else {
      if constexpr (sizeof(T) == 8) {
        const auto joined = [&](int i) { return std::bit_cast<T>(u64{high[i]} << 32 | low[i]); };
        if (type.bits == 64) return Lanes<T>::from(joined);
      }
      return each([&](u32 x) { return extended<T>(x, type); });
    }
  }

  template <typename T>
  [[gnu::noinline]] void write(const Operand& target, Type type, const Lanes<T>& values) {
    const auto each = [&](u32 slot, auto convert) {
      assign(slot, Register::from([&](int lane) { return convert(values[lane]); }));
    };
    if constexpr (std::is_same_v<T, float>) {
      if (type.kind == Kind::kHalf) return each(target.slot, [](T x) { return to_half(x); });
      if (type.kind == Kind::kBFloat) return each(target.slot, [](T x) { return to_bfloat(x); });
      each(target.slot, [&](T x) {
        if (type.saturates) x = x > 0 ? (x < 1 ? x : 1) : 0;
        return bits_of(type.flushes ? flushed(x) : x);
      });
    } else if constexpr (sizeof(T) == 8) {
      each(target.slot, [](T x) { return std::bit_cast<u64>(x); });
      if (target.is_wide) each(target.slot + 1, [](T x) { return std::bit_cast<u64>(x) >> 32; });
    } else {
      each(target.slot, [&](T x) { return extended<T>(x, type); });
      if (target.is_wide)
        each(target.slot + 1, [&](T x) { return i64{extended<T>(x, type)} >> 32; });
    }
  }

  [[gnu::noinline]] void write(const Operand& target, Type type, const Pairs& pairs) {
    const Halves halves = type.kind == Kind::kHalf
                              ? Halves::from([&](int i) { return to_half(pairs[i]); })
                              : Halves::from([&](int i) { return to_bfloat(pairs[i]); });
    assign(target.slot, std::bit_cast<Register>(halves));
  }

  [[gnu::always_inline]] void assign(u32 slot, const Register& values) {
    if (active != kAllLanes) return blend(registers[slot], values);
    registers[slot] = values;
  }

  Lanes<u64> addresses(const Operand& address) const {
    const Lanes<u64> bases = read<u64>(address, address.is_wide ? kDoubleWord : kWord);
    return Lanes<u64>::from([&](int lane) { return bases[lane] + address.offset; });
  }

 private:
  template <typename T>
  static T extended(u32 word, Type type) {
    using Word = std::conditional_t<std::is_signed_v<T>, i32, u32>;
    const int unused = 32 - type.bits;
    return static_cast<Word>(word << unused) >> unused;
  }

  [[gnu::noinline]] void blend(Register& target, const Register& values) const {
    target = Register::from([&](int lane) {
      const u32 taken = -(active >> lane & 1);
      return (values[lane] & taken) | (target[lane] & ~taken);
    });
  }
};

}  // namespace ptx

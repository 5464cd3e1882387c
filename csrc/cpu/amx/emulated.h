// What hardware.h offers, in plain C++, after the pseudocode in Intel's manual. Where the processor
// would fault, this throws.
#pragma once

#include <cstring>
#include <stdexcept>
#include <string>

#include "amx/config.h"

namespace ff::FF_ISA::amx {
namespace emulated {

using Bits = std::uint32_t __attribute__((vector_size(4 * kSide)));
using Signed = std::int32_t __attribute__((vector_size(4 * kSide)));
using Floats = float __attribute__((vector_size(4 * kSide)));
using Doubles = double __attribute__((vector_size(8 * kSide)));

struct Registers {
  Config config;
  Bits tiles[kTiles][kSide];
};
inline thread_local Registers registers;
inline bool permitted = false;

inline void require(bool condition, const char* fault) {
  if (!condition) throw std::logic_error(std::string("AMX would fault: ") + fault);
}

struct Operand {
  Bits* data;
  int rows, words;

  explicit Operand(int tile)
      : data(registers.tiles[tile]),
        rows(registers.config.rows[tile]),
        words(registers.config.row_bytes[tile] / 4) {
    require(permitted, "Linux was not asked for the tiles");
    require(rows, "a tile is not configured");
    require(registers.config.row_bytes[tile] % 4 == 0, "a tile's rows are not whole words");
  }
  void clear() const { std::memset(data, 0, kSide * sizeof(Bits)); }
};

// Subnormal values count as zeros, on the way in and on the way out.
__attribute__((always_inline)) inline Floats flushed(Bits v) {
  return Floats(v & (Bits(-Signed(v & 0x7f800000u) >> 31) | 0x80000000u));
}

// The product of two bf16 values is exact in a double, so this rounds as one fused operation does.
__attribute__((always_inline)) inline Floats fused(Floats sum, Floats a, Floats b) {
  const Doubles product = __builtin_convertvector(a, Doubles) * __builtin_convertvector(b, Doubles);
  const Doubles total = __builtin_convertvector(sum, Doubles) + product;
  return flushed(Bits(__builtin_convertvector(total, Floats)));
}

// The first and the second elements of the pairs are summed apart, and only then added to C.
__attribute__((noinline, no_sanitize("address", "undefined"))) inline void multiply_add(Operand c,
                                                                                        Operand a,
                                                                                        Operand b) {
  require(c.rows == a.rows && c.words == b.words && a.words == b.rows, "the shapes do not match");
  for (int row = 0; row < c.rows; ++row) {
    Floats first = {}, second = {};
    for (int k = 0; k < a.words; ++k) {
      const Bits left = Bits{} + a.data[row][k], right = b.data[k];
      first = fused(first, flushed(left << 16), flushed(right << 16));
      second = fused(second, flushed(left & 0xffff0000u), flushed(right & 0xffff0000u));
    }
    c.data[row] = Bits(flushed(Bits(flushed(c.data[row]) + flushed(Bits(first + second)))));
  }
}

__attribute__((noinline)) inline void load(int number, const float* words, std::int64_t stride) {
  const Operand tile(number);
  tile.clear();
  for (int row = 0; row < tile.rows; ++row) {
    std::memcpy(tile.data + row, words + row * stride, 4 * tile.words);
  }
}

__attribute__((noinline)) inline void store(int number, float* words, std::int64_t stride) {
  const Operand tile(number);
  for (int row = 0; row < tile.rows; ++row) {
    std::memcpy(words + row * stride, tile.data + row, 4 * tile.words);
  }
}

}  // namespace emulated

inline bool is_present() { return true; }

inline int ask_permission() {
  emulated::permitted = true;
  return 0;
}

inline void configure(const Config& config) {
  using emulated::require;
  require(config.palette <= 1, "there is no such palette");
  emulated::registers = {};
  if (!config.palette) return;
  for (const auto byte : config.reserved) require(!byte, "a reserved byte is set");
  for (int t = 0; t < 16; ++t) {
    const int most = t < kTiles ? kSide : 0;
    require(config.rows[t] <= most && config.row_bytes[t] <= 4 * most, "a tile is too large");
    require(!config.rows[t] == !config.row_bytes[t], "a tile has rows or columns alone");
  }
  emulated::registers.config = config;
}

inline Config configuration() { return emulated::registers.config; }

template <int Tile>
void zero() {
  emulated::Operand(Tile).clear();
}

template <int Tile, bool Once = false>
void load(const float* words, std::int64_t stride) {
  emulated::load(Tile, words, stride);
}

template <int Tile>
void store(float* words, std::int64_t stride) {
  emulated::store(Tile, words, stride);
}

template <int C, int A, int B>
void multiply_add() {
  static_assert(C != A && C != B && A != B);
  emulated::multiply_add(emulated::Operand(C), emulated::Operand(A), emulated::Operand(B));
}

}  // namespace ff::FF_ISA::amx

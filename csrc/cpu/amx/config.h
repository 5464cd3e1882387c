// The shapes of AMX's eight tile registers, as LDTILECFG reads them.
#pragma once

#include <cstdint>

namespace ff::FF_ISA::amx {

constexpr int kTiles = 8;
constexpr int kSide = 16;  // a tile has at most this many rows, each of this many 32-bit words

struct alignas(64) Config {
  std::uint8_t palette = 0;  // 0 releases the tiles
  std::uint8_t start_row = 0, reserved[14] = {};
  std::uint16_t row_bytes[16] = {};
  std::uint8_t rows[16] = {};
};
static_assert(sizeof(Config) == 64);

constexpr Config whole_tiles() {
  Config config;
  config.palette = 1;
  for (int t = 0; t < kTiles; ++t) config.rows[t] = kSide, config.row_bytes[t] = 4 * kSide;
  return config;
}

}  // namespace ff::FF_ISA::amx

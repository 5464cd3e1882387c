// Dropout masks from Philox4x32-7 (Salmon et al., 2011: the fewest rounds that pass BigCrush).
// A counter is an element's position, so a mask does not depend on threads, tiles or vector width.
#pragma once

#include "simd/vector.h"

namespace ff::FF_ISA {

constexpr int kDraws = 8;  // 16-bit draws from one counter

class DropoutMask {
 public:
  explicit DropoutMask(const Dropout& dropout) : dropout_(dropout) {
    std::uint32_t low = dropout.seed, high = dropout.seed >> 32;
    for (auto& key : keys_) {
      key[0] = WideVec{} + low, key[1] = WideVec{} + high;
      low += 0x9e3779b9u, high += 0xbb67ae85u;
    }
  }

  // Whether any factor differs from 1.
  explicit operator bool() const { return dropout_.threshold || dropout_.keep_scale != 1; }

  // Eight factors, each 0 or the keep scale, for the counter (first + lane, b, c, d) of each lane.
  FF_INLINE void draw(std::uint32_t first, std::uint32_t b, std::uint32_t c, std::uint32_t d,
                      Vec (&factors)[kDraws]) const {
    // Even and odd lanes run apart, each in the low half of a 64-bit element. The multiply ignores
    // the high halves, so the rounds need no shuffle and no masking.
    const WideVec counters = WideVec(BitVec(lane_numbers()) + first);
    WideVec even[4] = {counters, WideVec{} + b, WideVec{} + c, WideVec{} + d};
    WideVec odd[4] = {counters >> 32, even[1], even[2], even[3]};
    unroll<kRounds>([&](auto i) FF_LAMBDA { round(even, keys_[i]), round(odd, keys_[i]); });

    const Vec scale = splat(dropout_.keep_scale);
    const int threshold = dropout_.threshold;
    unroll<4>([&](auto i) FF_LAMBDA {
      const BitVec bits = BitVec((even[i] & 0xffffffffu) | odd[i] << 32);
      factors[2 * i] = IntVec(bits & 0xffffu) < threshold ? Vec{} : scale;
      factors[2 * i + 1] = IntVec(bits >> 16) < threshold ? Vec{} : scale;
    });
  }

  // A row is drawn in blocks: 16 counters, whose eight draws lie 16 columns apart.
  static constexpr int kRowBlock = 16 * kDraws;

  // `factors` has room for `columns` rounded up to kRowBlock.
  void draw_row(Index row, Index columns, float* factors) const {
    for (Index block = 0; block * kRowBlock < columns; ++block) {
      for (int lane = 0; lane < 16; lane += kLanes) {
        Vec drawn[kDraws];
        draw(block * 16 + lane, row, row >> 32, 0, drawn);
        float* target = factors + block * kRowBlock + lane;
        unroll<kDraws>([&](auto i) FF_LAMBDA { store(target + 16 * i, drawn[i]); });
      }
    }
  }

 private:
  static constexpr int kRounds = 7;

  static FF_INLINE void round(WideVec (&x)[4], const WideVec (&key)[2]) {
    const WideVec first = multiply_low_halves(x[0], 0xd2511f53u);
    const WideVec second = multiply_low_halves(x[2], 0xcd9e8d57u);
    x[0] = (second >> 32) ^ (x[1] ^ key[0]), x[1] = second;
    x[2] = (first >> 32) ^ (x[3] ^ key[1]), x[3] = first;
  }

  WideVec keys_[kRounds][2];
  Dropout dropout_;
};

}  // namespace ff::FF_ISA

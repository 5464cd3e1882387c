// Dropout as a function of the seed and a pair's position, the same under every tile and product.
#pragma once

#include "attention/fragment.cuh"
#include "attention/sequence.cuh"
#include "common/philox.cuh"

namespace ff::attention {

// One draw serves the eight pairs (q + {0, 8}, k + {0, 1, 16, 17}). Both products give all eight to
// one thread, so no random bit is wasted or exchanged, unless a warp has only 16 keys: then two
// warps make the same draw and use half of it each. Calls `visit(i, j, kept)` for every element.
template <typename Scores, typename Visitor>
FF_DEVICE void draw_dropout(const Problem& problem, const Sequence& sequence, int first_query,
                            int first_key, Visitor visit) {
  using Down = typename Scores::Down;
  using Across = typename Scores::Across;
  static_assert(Down::step(Down::index(8)) == 8 && Down::index(8) < Down::kCount);
  static_assert(Across::step(Across::index(17)) == 17);
  constexpr bool kWholeDraws = Across::index(17) < Across::kCount;

  const u64 seed = __ldg(problem.seed);
  const int query = first_query + recomputed(Scores::row());
  const int key = first_key + recomputed(Scores::column());
  const int later_half = kWholeDraws ? 0 : key & 16;
  const int batch = recomputed(sequence.batch), head = recomputed(sequence.head);
  Scores::for_each([&](int i, int j) {
    if (Down::step(i) & 8 || Across::step(j) & 17) return;
    const uint4 random = philox(
        seed, make_uint4(key - later_half + Across::step(j), head, query + Down::step(i), batch));
    const u32 words[4] = {later_half ? random.y : random.x, random.y,
                          later_half ? random.w : random.z, random.w};
#pragma unroll
    for (int word = 0; word < 4; word += kWholeDraws ? 1 : 2) {
      const int row = i + Down::index(word / 2 * 8), column = j + Across::index(word % 2 * 16);
      visit(row, column, (words[word] & 0xffff) >= problem.drop_threshold);
      visit(row, column + 1, words[word] >> 16 >= problem.drop_threshold);
    }
  });
}

}  // namespace ff::attention

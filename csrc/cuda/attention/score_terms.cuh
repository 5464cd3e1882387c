// What turns a product q·k into a score: the scale, the soft cap, the biases and ALiBi.
#pragma once

#include "attention/band.cuh"
#include "attention/fragment.cuh"
#include "attention/relative_bias.cuh"

namespace ff::attention {

// Calls `visit(i, j, address)` for the thread's pairs that lie within the sequence.
template <typename Scores, typename T, typename Visitor>
FF_DEVICE void for_each_pair(const Pairs& pairs, const Sequence& sequence, int first_query,
                             int first_key, Visitor visit, int query_mask = -1) {
  const int query = first_query + recomputed(Scores::row());
  const int key = first_key + recomputed(Scores::column());
  T* row =
      pairs.at<T>(recomputed(sequence.batch), recomputed(sequence.head), query & query_mask, key);
#pragma unroll
  for (int i = 0; i < Scores::kRows; ++i) {
    if (Scores::row_step(i) < sequence.queries.count - query) {
      T* address = row;
#pragma unroll
      for (int j = 0; j < Scores::kColumns; ++j) {
        if (Scores::column_step(j) < sequence.keys.count - key) visit(i, j, address);
        address = advance(address,
                          (Scores::column_step(j + 1) - Scores::column_step(j)) * pairs.key_stride);
      }
    }
    row = advance(row, (Scores::row_step(i + 1) - Scores::row_step(i)) * pairs.query_stride);
  }
}

template <typename T>
FF_DEVICE bool bias_removes_key(const Problem& problem, const Sequence& sequence, int key) {
  const Pairs& bias = problem.bias;
  if (!bias.data || bias.query_stride != 0) return false;
  const float value = problem.float_bias
                          ? *bias.at<const float>(sequence.batch, sequence.head, 0, key)
                          : to_float(*bias.at<const T>(sequence.batch, sequence.head, 0, key));
  return value == -infinity();
}

template <typename T, typename Scores>
FF_DEVICE void add_bias(Scores& scores, const Pairs& bias, const Sequence& sequence,
                        int first_query, int first_key) {
  for_each_pair<Scores, const T>(
      bias, sequence, first_query, first_key,
      [&](int i, int j, const T* value) { scores.x[i][j] += to_float(*value); });
}

// With a soft cap, `on_cap(i, j, slope)` is told the cap's derivative at each score.
template <typename Config, typename Scores, typename OnCap>
FF_DEVICE void add_score_terms(Scores& scores, const Problem& problem, const Sequence& sequence,
                               int first_query, int first_key, OnCap on_cap) {
  using T = typename Config::Element;
  if (Config::kPlain || !problem.has_terms) return;

  if (problem.softcap != 0) {
    const float inner_scale = problem.scale / problem.softcap;
    Scores::for_each([&](int i, int j) {
      const float capped = tanhf(scores.x[i][j] * inner_scale);
      on_cap(i, j, fmaf(-capped, capped, 1));
      scores.x[i][j] = capped * problem.softcap;
    });
  } else {
    scores.scale(problem.scale);
  }

  if (problem.bias.data) {
    if (kSame<T, float> || problem.float_bias) {
      add_bias<float>(scores, problem.bias, sequence, first_query, first_key);
    } else {
      add_bias<T>(scores, problem.bias, sequence, first_query, first_key);
    }
  }

  if constexpr (Config::kRelative) {
    RelativeBias<Config, Scores>(problem, sequence, first_query, first_key).add(scores);
  }

  if (problem.alibi_slopes) {
    const Band<Config::kQueries, Config::kKeys> band(problem, sequence);
    const float slope = __ldg(problem.alibi_slopes + sequence.head);
    const float ahead =
        band.ahead(first_query + Scores::row(), first_key + recomputed(Scores::column()));
    Scores::for_each([&](int i, int j) {
      const float distance = fabsf(ahead + (Scores::column_step(j) - Scores::row_step(i)));
      scores.x[i][j] = fmaf(-slope, distance, scores.x[i][j]);
    });
  }
}

}  // namespace ff::attention

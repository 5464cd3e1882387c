// Turning a piece of a tensor, in any dtype and with any strides, into an operand of `multiply`.
#pragma once

#include "matmul/product.h"

namespace ff::FF_ISA {

// The axis of the source that the product sums over, and along which PairMath makes its pairs.
enum class Sum { kOverColumns, kOverRows };

// A matrix seen as words, with zeros beyond its edges.
template <class Math, Sum Axis, class T>
struct WordReader {
  static constexpr int kRowsPerWord = Axis == Sum::kOverRows ? Math::kDepth : 1;
  static constexpr int kColumnsPerWord = Math::kDepth / kRowsPerWord;

  const T* data;
  Index row_stride, column_stride, rows, columns;

  Index word_rows() const { return ceil_div(rows, kRowsPerWord); }
  Index word_columns() const { return ceil_div(columns, kColumnsPerWord); }
  // Vectors that lie within these bounds may be read without checks.
  Index plain_rows() const { return rows / kRowsPerWord; }
  Index plain_columns() const { return column_stride == 1 ? columns / kColumnsPerWord : 0; }

  template <bool Plain>
  FF_INLINE Vec floats(Index row, Index column) const {
    if (Plain) return load_floats(data + row * row_stride + column);
    if (row >= rows || column >= columns) return Vec{};
    return load_floats(data + row * row_stride + column * column_stride,
                       std::min<Index>(kLanes, columns - column), column_stride);
  }

  template <bool Plain>
  FF_INLINE Vec words(Index row, Index column) const {
    if constexpr (Math::kDepth == 1) {
      return floats<Plain>(row, column);
    } else if constexpr (Plain && std::is_same_v<T, BFloat16>) {
      if (Axis == Sum::kOverColumns) return load(data + row * row_stride + 2 * column);
      const T* first = data + 2 * row * row_stride + column;
      return Vec(widen(load<HalfVec>(first)) | BitVec(load_floats(first + row_stride)));
    } else if constexpr (Axis == Sum::kOverRows) {
      return Math::interleave(
          Math::join(floats<Plain>(2 * row, column), floats<Plain>(2 * row + 1, column)));
    } else {
      return Math::join(floats<Plain>(row, 2 * column), floats<Plain>(row, 2 * column + kLanes));
    }
  }
};

template <class Math, Sum Axis, class Body>
FF_INLINE void with_words(Matrix source, Index rows, Index columns, Body&& body) {
  with_elements(source.data, source.dtype, [&](auto* elements) FF_LAMBDA {
    using T = std::remove_pointer_t<decltype(elements)>;
    body(WordReader<Math, Axis, T>{elements, source.row_stride, source.column_stride, rows,
                                   columns});
  });
}

// Where packed words go, as a function of their row and column.
struct RowMajor {
  float* words;
  Index stride;

  FF_INLINE float* operator()(Index row, Index column) const {
    return words + row * stride + column;
  }
};

// Rows of the target are padded with zeros to whole vectors.
template <class Math, Sum Axis, class Target = RowMajor>
__attribute__((noinline)) void pack(Matrix source, Index rows, Index columns, Target target) {
  with_words<Math, Axis>(source, rows, columns, [&](const auto reader) FF_LAMBDA {
    for (Index row = 0; row < reader.word_rows(); ++row) {
      const Index plain = row < reader.plain_rows() ? reader.plain_columns() : 0;
      Index column = 0;
#pragma GCC unroll 4
      for (; column + kLanes <= plain; column += kLanes) {
        store(target(row, column), reader.template words<true>(row, column));
      }
      for (; column < reader.word_columns(); column += kLanes) {
        store(target(row, column), reader.template words<false>(row, column));
      }
    }
  });
}

// Both axes of the target are padded with zeros to whole vectors.
template <class Math, Sum Axis, class Target = RowMajor>
__attribute__((noinline)) void pack_transposed(Matrix source, Index rows, Index columns,
                                               Target target) {
  with_words<Math, Axis>(source, rows, columns, [&](const auto reader) FF_LAMBDA {
    for (Index row = 0; row < reader.word_rows(); row += kLanes) {
      const auto put = [&](Vec(&square)[kLanes], Index column) FF_LAMBDA {
        transpose(square);
        unroll<kLanes>([&](auto i) FF_LAMBDA { store(target(column + i, row), square[i]); });
      };
      const Index plain = row + kLanes <= reader.plain_rows() ? reader.plain_columns() : 0;
      Index column = 0;
      for (; column + kLanes <= plain; column += kLanes) {
        Vec square[kLanes];
        unroll<kLanes>([&](auto i)
                           FF_LAMBDA { square[i] = reader.template words<true>(row + i, column); });
        put(square, column);
      }
      for (; column < reader.word_columns(); column += kLanes) {
        Vec square[kLanes];
        for (int i = 0; i < kLanes; ++i) square[i] = reader.template words<false>(row + i, column);
        put(square, column);
      }
    }
  });
}

// Most of the time to compile attention and matmul would go into these, so packing.cpp has them.
#define FF_PACKING(prefix, Math, Axis)                                        \
  prefix template void pack<Math, Sum::Axis>(Matrix, Index, Index, RowMajor); \
  prefix template void pack_transposed<Math, Sum::Axis>(Matrix, Index, Index, RowMajor);
FF_PACKING(extern, FloatMath, kOverColumns)
FF_PACKING(extern, FloatMath, kOverRows)
#if defined(FF_PAIRS)
FF_PACKING(extern, PairMath, kOverColumns)
FF_PACKING(extern, PairMath, kOverRows)
#endif

// Makes one row of the source count as zeros in what `pack` wrote.
template <class Math, Sum Axis>
void clear_packed_row(RowMajor packed, Index row, Index columns) {
  if constexpr (Math::kDepth == 2 && Axis == Sum::kOverRows) {
    const std::uint32_t other_half = row % 2 ? 0xffffu : 0xffff0000u;
    for (Index column = 0; column < columns; column += kLanes) {
      store(packed(row / 2, column), load<BitVec>(packed(row / 2, column)) & other_half);
    }
  } else {
    std::fill_n(packed(row, 0), ceil_div(columns, Math::kDepth), 0.0f);
  }
}

}  // namespace ff::FF_ISA

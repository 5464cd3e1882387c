// A few tokens times a layer's weights, where packing the weights would cost more than multiplying.
//
// The product is formed transposed. The tokens are packed into the vector lanes, and the weights
// are read once, in place, six rows at a time while the next six are fetched.
#include "kernels.h"
#include "matmul/packing.h"
#include "simd/threads.h"

namespace ff::FF_ISA {
namespace {

constexpr Index kMostRows = 32;
constexpr Index kTaskColumns = 48;  // whole blocks of rows, and whole vectors
constexpr Index kRunDepth = 384;    // summing in runs keeps the error small
static_assert(kTaskColumns % kBlockRows == 0 && kTaskColumns % kLanes == 0);

template <int Rows, int Vectors>
__attribute__((noinline)) void multiply_weights(Matrix weights, Matrix next, Right tokens,
                                                Index depth, Accumulate sums) {
  for (Index k = 0; k < depth; k += kRunDepth) {
    const Left left = {reinterpret_cast<float*>(weights.from(0, k).data), weights.row_stride, 1};
    const auto row = [&](Index i) FF_LAMBDA { return next.from(i, k).data; };
    multiply_block<FloatMath, Rows, Vectors>(
        left, {tokens.words + k * tokens.stride, tokens.stride}, std::min(kRunDepth, depth - k), 0,
        0, sums, row(0), row(1), row(2), row(3), row(4), row(5));
  }
}

template <int Rows>
void multiply_lanes(Matrix weights, Matrix next, Right tokens, Index depth, Accumulate sums) {
  for (Index lane = 0; lane < tokens.stride; lane += 2 * kLanes) {
    const auto multiply =
        tokens.stride - lane > kLanes ? multiply_weights<Rows, 2> : multiply_weights<Rows, 1>;
    multiply(weights, next, {tokens.words + lane, tokens.stride}, depth,
             {sums.c + lane, sums.stride});
  }
}

}  // namespace

bool has_few_rows(const MatmulProblem& p, const Tensor& out) {
  const bool floats = p.a.dtype == DType::kFloat32 && p.b.dtype == DType::kFloat32;
  return floats && out.size[0] <= kMostRows && p.b.stride[0] == 1 && !p.accumulate;
}

void matmul_few_rows(const MatmulProblem& p, const Tensor& out, int threads) {
  const Index rows = out.size[0], columns = out.size[1], depth = p.a.size[1];
  const Index lanes = round_up(rows, kLanes);
  const Matrix weights = Matrix(p.b).transposed();
  const Buffer<> packed(round_up(depth, kLanes) * lanes);
  pack_transposed<FloatMath, Sum::kOverColumns>(Matrix(p.a), rows, depth, {packed, lanes});

  run_tasks(ceil_div(columns, kTaskColumns), threads, [&] {
    return [&](Index task) {
      alignas(kCacheLine) float sums[kTaskColumns * kMostRows], by_token[kMostRows * kTaskColumns];
      const Index first = task * kTaskColumns, count = std::min(kTaskColumns, columns - first);
      for (Index i = 0; i < count; ++i) {
        const float bias = p.bias ? Matrix(p.bias).row(first + i).at(0) : 0;
        std::fill_n(sums + i * lanes, lanes, bias);
      }
      for (Index i = 0; i < count;) {
        const bool whole = count - i >= kBlockRows;
        const Index next = first + i + 2 * kBlockRows <= columns ? first + i + kBlockRows : 0;
        (whole ? multiply_lanes<kBlockRows>
               : multiply_lanes<1>)(weights.from(first + i), weights.from(next), {packed, lanes},
                                    depth, {sums + i * lanes, lanes});
        i += whole ? kBlockRows : 1;
      }
      pack_transposed<FloatMath, Sum::kOverColumns>({sums, lanes}, count, lanes,
                                                    {by_token, kTaskColumns});
      write_rows(by_token, kTaskColumns, rows, count, 1, Matrix(out).from(0, first));
    };
  });
}

}  // namespace ff::FF_ISA

// The gradient of a bias that no other kernel passes over.
#include "kernels.h"
#include "rows/tasks.h"

namespace ff::FF_ISA {

void column_sums(const Tensor& matrix, const Tensor& result, int threads) {
  const Index width = matrix.size[1];
  const RowTasks tasks(matrix.size[0], width, threads);
  ColumnSums column_sums(tasks, width, 1);
  column_sums.for_each_row([&] {
    return [&](Index row, float* sums) {
      const Row values = Matrix(matrix).row(row);
      for_each_vector(width, [&](Index i, int count) FF_LAMBDA {
        store(sums + i, load(sums + i) + values.load(i, count));
      });
    };
  });
  column_sums.write(0, result);
}

}  // namespace ff::FF_ISA

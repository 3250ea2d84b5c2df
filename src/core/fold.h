// Simplifies the batch axes of a `Problem`, `Cast` or `Copy` without changing what it means.
#pragma once

#include <algorithm>
#include <climits>

#include "core/problem.h"

namespace gemm8::detail {

template <class Operation, class Visitor>
void visit_matrices(Operation& operation, Visitor&& visit) {
  operation.visit_rows(visit);
  operation.visit_others(visit);
}

template <class Operation>
void remove_batch_axis(Operation& operation, int axis) {
  const auto close_gap = [&](auto& values) {
    std::copy(values + axis + 1, values + kMaxBatchRank, values + axis);
    values[kMaxBatchRank - 1] = 0;
  };
  close_gap(operation.batch.sizes);
  visit_matrices(operation, [&](Matrix& matrix) { close_gap(matrix.batch_strides); });
  --operation.batch.rank;
}

inline int row_shift_of(const Matrix&) { return 0; }
inline int row_shift_of(const ScaleGrid& grid) { return grid.row_shift; }

/// True if the innermost batch axis only continues the rows.
template <class Operation>
bool batch_continues_rows(Operation& operation) {
  bool continues = std::int64_t{operation.m} * operation.batch.sizes[0] <= INT_MAX;
  operation.visit_others([&](const Matrix& matrix) { continues &= matrix.batch_strides[0] == 0; });
  operation.visit_rows([&](const auto& matrix) {
    const int shift = row_shift_of(matrix);
    const bool whole_blocks = operation.m % (1 << shift) == 0;
    continues &=
        whole_blocks && (operation.m == 1 || matrix.batch_strides[0] == (operation.m >> shift) * matrix.row_stride);
  });
  return continues;
}

/// Merges batch axes with each other and into the rows, so that [B, S, K] times one weight is one product.
template <class Operation>
void fold(Operation& operation) {
  Batch& batch = operation.batch;
  if (batch.count == 0) return;
  if constexpr (std::is_same_v<Operation, Problem>) {
    if (operation.bounded()) return;
  }
  for (int axis = batch.rank - 1; axis >= 0; --axis)
    if (batch.sizes[axis] == 1) remove_batch_axis(operation, axis);
  for (int axis = batch.rank - 1; axis > 0; --axis) {
    bool merges = true;
    visit_matrices(operation, [&](const Matrix& matrix) {
      merges &= matrix.batch_strides[axis] == batch.sizes[axis - 1] * matrix.batch_strides[axis - 1];
    });
    if (!merges) continue;
    batch.sizes[axis - 1] *= batch.sizes[axis];
    remove_batch_axis(operation, axis);
  }
  while (batch.rank > 0 && batch_continues_rows(operation)) {
    if (operation.m == 1) operation.visit_rows([](Matrix& matrix) { matrix.row_stride = matrix.batch_strides[0]; });
    operation.m *= batch.sizes[0];
    batch.count /= batch.sizes[0];
    remove_batch_axis(operation, 0);
  }
}

}  // namespace gemm8::detail

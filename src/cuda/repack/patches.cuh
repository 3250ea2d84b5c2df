// How the blocks of a copy share its matrices.
#pragma once

#include "core/problem.h"
#include "cuda/ptx/dependent_launch.cuh"

namespace gemm8::detail::cuda {

/// Cuts each batch entry into patches, which blocks take in turn.
struct Patches {
  Patches() = default;
  GEMM8_INLINE Patches(const Copy& copy, int rows, int cols)
      : rows(rows),
        cols(cols),
        down(ceil_div(copy.m, rows)),
        across(ceil_div(copy.k, cols)),
        count(std::int64_t{down} * across * copy.batch.count) {}

  /// Calls `body(batch index, first row, first column)`.
  template <class Body>
  __device__ __forceinline__ void for_each(Body&& body) const {
    ptx::let_next_kernel_start();
    ptx::wait_for_previous_kernel();
    for (std::int64_t index = blockIdx.x; index < count; index += gridDim.x)
      body(static_cast<int>(index / across / down), static_cast<int>(index / across % down) * rows,
           static_cast<int>(index % across) * cols);
  }

  int rows, cols, down, across;
  std::int64_t count;
};

}  // namespace gemm8::detail::cuda

// Runs for the kernels that read scales and biases straight from global memory: the CPU's, and `portable`.
#pragma once

#include "core/destination.h"

namespace gemm8::detail {

/// The scales and biases of N neighbouring columns, read once for all the rows of a tile.
template <int N>
struct ColumnTerms {
  /// Columns past the edge repeat the last.
  GEMM8_INLINE void load(const Problem& problem, int batch_index, int first_col) {
    const auto col = [&](int i) { return i < problem.n - first_col ? first_col + i : problem.n - 1; };
    GEMM8_UNROLL
    for (int side = 0; side < 2; ++side) {
      if (side == problem.projections()) break;
      const Projection& weight = problem.weights[side];
      const bool scaled = weight.scale.present && !problem.scales_vary_along_k();
      const float* entry = scaled ? weight.scale.entry(problem.batch, batch_index) : nullptr;
      GEMM8_UNROLL
      for (int i = 0; i < N; ++i) {
        scales[side][i] = scaled                          ? entry[weight.scale.row_offset(col(i))]
                          : problem.scales_vary_along_k() ? 1
                                                          : weight.scale.value;
        biases[side][i] = 0;
      }
      if (weight.bias.present)
        with_unquantized_type(weight.bias.dtype, [&](auto type) {
          constexpr DType kType = decltype(type)::value;
          const auto* bias = reinterpret_cast<const Bits<kType>*>(weight.bias.address(problem.batch, batch_index));
          GEMM8_UNROLL
          for (int i = 0; i < N; ++i) biases[side][i] = decode<kType>(bias[col(i) * weight.bias.col_stride]);
        });
    }
  }

  float scales[2][N], biases[2][N];
};

/// One token's sums for those columns.
template <int N>
struct TermsRun : RowRun {
  /// An absent bias is zeros here, which costs less than a branch.
  static constexpr Recipe kRecipe{.bias = When::always};

  GEMM8_INLINE void sums(int side, float (&values)[N]) const {
    // Scales that vary along K have been applied to each part of the sum already.
    const float token_scale =
        problem.scales_vary_along_k() ? 1 : problem.scale_a.at(problem.batch, batch_index, problem.row_of_a(row));
    GEMM8_UNROLL
    for (int i = 0; i < N; ++i) values[i] = unscaled[side][i] * token_scale;
  }
  GEMM8_INLINE void scales(int side, float (&values)[N]) const { copy_run(values, terms.scales[side]); }
  GEMM8_INLINE void biases(int side, float (&values)[N]) const { copy_run(values, terms.biases[side]); }

  const ColumnTerms<N>& terms;
  const float (&unscaled)[2][N];
};

}  // namespace gemm8::detail

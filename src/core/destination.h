// The output in global memory, as a kernel reads and writes it a run at a time.
#pragma once

#include "core/finish.h"

namespace gemm8::detail {

/// Where a value belongs in the output. Values that are not `live` lie beyond its edge.
struct Place {
  int row, col;
  bool live;
};

/// One batch entry's output and addend.
struct Destination {
  Destination() = default;
  GEMM8_INLINE Destination(const Problem& problem, int batch_index)
      : Destination(problem, batch_index, problem.out_scale.at(problem.batch, 0, 0)) {}
  /// This one reads no memory, so the host may call it for a GPU's tensors.
  GEMM8_INLINE Destination(const Problem& problem, int batch_index, float out_scale)
      : out(problem.out.address(problem.batch, batch_index)),
        addend(problem.addend.present ? problem.addend.address(problem.batch, batch_index) : nullptr),
        row_stride(problem.out.row_stride),
        col_stride(problem.out.col_stride),
        addend_row_stride(problem.addend.row_stride),
        addend_col_stride(problem.addend.col_stride),
        inverse_scale(1 / out_scale),
        dtype(problem.out.dtype),
        addend_dtype(problem.addend.dtype) {}

  /// `place(i)` is the `Place` of value i.
  template <bool ContiguousRows = false, int N, class Placer>
  GEMM8_INLINE void load_addends(float (&values)[N], Placer place) const {
    with_unquantized_type(addend_dtype, [&](auto type) {
      constexpr DType kType = decltype(type)::value;
      Bits<kType> loaded[N];  // all loads first, so that their latencies overlap
      GEMM8_UNROLL
      for (int i = 0; i < N; ++i) {
        const Place at = place(i);
        const auto* row = reinterpret_cast<const Bits<kType>*>(addend) + at.row * addend_row_stride;
        loaded[i] = at.live ? row[ContiguousRows ? at.col : at.col * addend_col_stride] : 0;
      }
      GEMM8_UNROLL
      for (int i = 0; i < N; ++i) values[i] = decode<kType>(loaded[i]);
    });
  }

  /// Stores the first `count` of a row's neighbouring values from (row, col) on, times `factor`.
  template <int N>
  GEMM8_INLINE void store(float (&values)[N], int row, int col, int count, float factor) const {
    with_output_type(dtype, [&](auto type) {
      constexpr DType kType = decltype(type)::value;
      cast_run<kType>(values, factor)
          .store(out + (row * row_stride + col * col_stride) * size_of(kType), col_stride, count);
    });
  }

  char* out;
  const char* addend;
  std::int64_t row_stride, col_stride, addend_row_stride, addend_col_stride;
  float inverse_scale;
  DType dtype, addend_dtype;
};

/// A run of neighbouring columns in one row: the part of `finish_run`'s class that touches the output's own memory.
struct RowRun {
  GEMM8_INLINE bool live(int i) const { return i < count; }

  template <int N>
  GEMM8_INLINE void keep_before_bias(const Packet<DType::bf16, N>& rounded) const {
    const Matrix& out = problem.out_before_bias;
    rounded.store(out.address(problem.batch, batch_index, row, col), out.col_stride, count);
  }
  template <int N>
  GEMM8_INLINE void addends(float (&values)[N]) const {
    destination.load_addends(values, [&](int i) { return Place{row, col + i, i < count}; });
  }

  const Problem& problem;
  const Destination& destination;
  int batch_index, row, col;
  int count;  // of columns up to the output's edge, which may be more than the run has
};

/// The largest finite magnitude among the first `count`.
template <int N>
GEMM8_INLINE float amax_of_first(const float (&values)[N], int count) {
  float amax = 0;
  raise_amax(amax, values, [&](int i) { return i < count; });
  return amax;
}

/// The factor that quantises the output's group around (row, col). Whoever holds its first column stores its scale.
GEMM8_INLINE float settle_group_scale(const Problem& problem, float amax, int batch_index, Place at) {
  const float scale = dynamic_scale(amax, problem.out.dtype);
  const ScaleGrid& scales = problem.out_group_scales;
  if (at.live && at.col % kGroup == 0)
    scales.row(problem.batch, batch_index, at.row)[at.col / kGroup * scales.col_stride] = scale;
#ifdef __CUDA_ARCH__
  return __fdividef(1, scale);
#else
  return 1 / scale;
#endif
}

/// Zeros for up to N columns of a row that lies in no segment, or has nothing to sum.
template <int N>
GEMM8_INLINE void clear_run(const Problem& problem, int batch_index, int row, int col) {
  float zeros[N]{};
  Destination(problem, batch_index).store(zeros, row, col, problem.n - col, 1);
  if (problem.out_group_scales.present) settle_group_scale(problem, 0, batch_index, {row, col, true});
}

}  // namespace gemm8::detail

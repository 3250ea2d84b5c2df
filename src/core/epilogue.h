// What happens to a sum after its scales and bias, for every back end. Each step takes a few values at once, so that
// its run-time branch is paid once for all of them.
#pragma once

#include "core/elementary.h"
#include "core/packet.h"
#include "core/problem.h"

#ifdef __CUDACC__
#include "cuda/ptx/math.cuh"
#endif

namespace gemm8::detail {

/// With `Approximate`, the smooth activations share one tanh instruction; without it they have full precision.
template <bool Approximate, int N>
GEMM8_INLINE void activate(float (&values)[N], Activation activation) {
  if (activation == Activation::none) return;
  const bool silu = activation == Activation::silu || activation == Activation::swiglu;
  if (activation == Activation::relu) {
    GEMM8_UNROLL
    for (float& x : values) x = x < 0 ? 0 : x;
  } else if constexpr (Approximate) {
#ifdef __CUDA_ARCH__
    // Each is x/2 * (1 + tanh(x * polynomial(x^2))).
    if (activation == Activation::gelu) {
      GEMM8_UNROLL
      for (float& x : values) {
        // A minimax fit, within 3e-5 of the erf form. Beyond |x| = 7 the tanh is 1 and the polynomial would turn back.
        const float square = fminf(x * x, 49.F), half = 0.5F * x;
        x = half + half * ptx::tanh_approx(x * (0.79750788F + square * (0.037005646F + square * -3.5151679e-4F)));
      }
    } else {
      const float linear = silu ? 1.F : 1.59576912F, cubic = silu ? 0.F : 0.28541926F;  // in powers of x/2
      GEMM8_UNROLL
      for (float& x : values) {
        const float half = 0.5F * x;
        x = half + half * ptx::tanh_approx(half * (linear + cubic * half * half));
      }
    }
#endif
  } else if (activation == Activation::gelu) {
    GEMM8_UNROLL
    for (float& x : values) x = 0.5F * x * complementary_erf(-0.70710678F * x);
  } else {
    // 1 + tanh(u) is 2 / (1 + exp(-2u)), which does not cancel in the negative tail.
    GEMM8_UNROLL
    for (float& x : values) x = x / (1 + exponential(silu ? -x : -x * (1.59576912F + 0.07135482F * x * x)));
  }
}

/// Left to itself the compiler may fuse a sum with the product before it in one kernel and not in the next.
GEMM8_INLINE float add_unfused(float x, float y) {
#ifdef __CUDA_ARCH__
  return __fadd_rn(x, y);
#else
  return x + y;
#endif
}

/// Where a value belongs in the output. Values that are not `live` lie beyond its edge.
struct Place {
  int row, col;
  bool live;
};

template <int N, class Placer>
GEMM8_INLINE void raise_amax(float& amax, const float (&values)[N], Placer place) {
  GEMM8_UNROLL
  for (int i = 0; i < N; ++i) amax = fmaxf(amax, place(i).live ? finite_magnitude(values[i]) : 0.F);
}

/// A value as `encode<Type>` should get it.
template <DType Type>
GEMM8_INLINE float scaled_for_output(float value, float inverse_scale) {
  return is_fp8(Type) ? keep_non_finite(value * inverse_scale, value) : value * inverse_scale;
}

/// The optional steps between the scales and the bias, for the first `count` of a row's neighbouring values.
template <int N>
GEMM8_INLINE void stop_before_bias(const Problem& problem, float (&values)[N], int batch_index, int row, int col,
                                   int count) {
  const auto rounded = Packet<DType::bf16, N>::of(values);
  const Matrix& out = problem.out_before_bias;
  if (out.present) rounded.store(out.address(problem.batch, batch_index, row, col), out.col_stride, count);
  if (problem.round_before_bias) rounded.widen(values);
}

/// One batch entry's output, with the steps that follow the activation.
struct Destination {
  Destination() = default;
  GEMM8_INLINE Destination(const Problem& problem, int batch_index)
      : out(problem.out.address(problem.batch, batch_index)),
        addend(problem.addend.present ? problem.addend.address(problem.batch, batch_index) : nullptr),
        row_stride(problem.out.row_stride),
        col_stride(problem.out.col_stride),
        addend_row_stride(problem.addend.row_stride),
        addend_col_stride(problem.addend.col_stride),
        inverse_scale(1 / problem.out_scale.at(problem.batch, 0, 0)),
        dtype(problem.out.dtype),
        addend_dtype(problem.addend.dtype),
        tracks_amax(problem.amax.present) {}

  /// `place(i)` is the `Place` of value i.
  template <bool ContiguousRows = false, int N, class Placer>
  GEMM8_INLINE void add_addend(float (&values)[N], Placer place) const {
    with_wide_type(addend_dtype, [&](auto type) {
      constexpr DType kType = decltype(type)::value;
      Bits<kType> loaded[N];  // all loads first, so that their latencies overlap
      GEMM8_UNROLL
      for (int i = 0; i < N; ++i) {
        const Place at = place(i);
        const auto* row = reinterpret_cast<const Bits<kType>*>(addend) + at.row * addend_row_stride;
        loaded[i] = at.live ? row[ContiguousRows ? at.col : at.col * addend_col_stride] : 0;
      }
      GEMM8_UNROLL
      for (int i = 0; i < N; ++i) values[i] = add_unfused(values[i], decode<kType>(loaded[i]));
    });
  }

  /// Takes the first `count` of a row's neighbouring values, from (row, col) on, as far as `out_scale`.
  template <int N>
  GEMM8_INLINE void complete(float (&values)[N], int row, int col, int count, float& amax) const {
    const auto place = [&](int i) { return Place{row, col + i, i < count}; };
    if (addend) add_addend(values, place);
    if (tracks_amax) raise_amax(amax, values, place);
  }

  /// Stores them, times `factor`.
  template <int N>
  GEMM8_INLINE void store(float (&values)[N], int row, int col, int count, float factor) const {
    with_output_type(dtype, [&](auto type) {
      constexpr DType kType = decltype(type)::value;
      GEMM8_UNROLL
      for (float& value : values) value = scaled_for_output<kType>(value, factor);
      Packet<kType, N>::of(values).store(out + (row * row_stride + col * col_stride) * size_of(kType), col_stride,
                                         count);
    });
  }

  char* out;
  const char* addend;
  std::int64_t row_stride, col_stride, addend_row_stride, addend_col_stride;
  float inverse_scale;
  DType dtype, addend_dtype;
  bool tracks_amax;
};

/// The largest finite magnitude among the first `count`.
template <int N>
GEMM8_INLINE float amax_of_first(const float (&values)[N], int count) {
  float amax = 0;
  raise_amax(amax, values, [&](int i) { return Place{0, 0, i < count}; });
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

/// What the epilogue multiplies a row's or a column's sums by: 1 if the main loop has applied the scales.
GEMM8_INLINE float epilogue_scale(const Problem& problem, const ScaleGrid& scale, int batch_index, int row) {
  return problem.scales_vary_along_k() ? 1 : scale.at(problem.batch, batch_index, row);
}

/// Zeros for up to N columns of a row that is in no group of a grouped product.
template <int N>
GEMM8_INLINE void clear_run(const Problem& problem, int row, int col) {
  float zeros[N]{};
  Destination(problem, 0).store(zeros, row, col, problem.n - col, 1);
  if (problem.out_group_scales.present) settle_group_scale(problem, 0, 0, {row, col, true});
}

/// The scales and biases of N neighbouring columns, for kernels that read them from global memory themselves.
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
        with_wide_type(weight.bias.dtype, [&](auto type) {
          constexpr DType kType = decltype(type)::value;
          const auto* bias = reinterpret_cast<const Bits<kType>*>(weight.bias.address(problem.batch, batch_index));
          GEMM8_UNROLL
          for (int i = 0; i < N; ++i) biases[side][i] = decode<kType>(bias[col(i) * weight.bias.col_stride]);
        });
    }
  }

  /// Takes one token's sums through the activation, and leaves the result in sums[0]. sums[1] is the up projection's.
  GEMM8_INLINE void finish(const Problem& problem, float (&sums)[2][N], float token_scale, int batch_index, Place at,
                           int count, void (*activate_run)(float (&)[N], Activation) = activate<false, N>) const {
    GEMM8_UNROLL
    for (int i = 0; i < N; ++i) sums[0][i] = sums[0][i] * token_scale * scales[0][i];
    if (problem.stops_before_bias()) stop_before_bias(problem, sums[0], batch_index, at.row, at.col, count);
    GEMM8_UNROLL
    for (int i = 0; i < N; ++i) sums[0][i] += biases[0][i];
    activate_run(sums[0], problem.activation);
    if (!problem.gated()) return;
    GEMM8_UNROLL
    for (int i = 0; i < N; ++i) sums[0][i] *= sums[1][i] * token_scale * scales[1][i] + biases[1][i];
  }

  float scales[2][N], biases[2][N];
};

}  // namespace gemm8::detail

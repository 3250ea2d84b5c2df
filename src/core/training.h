// The validated operations of training, with the arithmetic that the CPU and the GPU share.
#pragma once

#include "core/problem.h"

namespace gemm8::detail {

/// A `QuantizeBothWays`: the casts of x and of its transpose. One that was not asked for has no `out`.
struct TwoWayCast {
  Device device = Device::cpu();
  int m = 0, k = 0;
  int entries = 1;       // the matrices of a stack, or the segments of one matrix
  int source_count = 0;  // the rows of x, from which `source_rows` picks
  int history_length = 0;
  bool given_column_scales = false;
  Cast by_rows{}, by_columns{};
  Matrix amax{}, column_sums{}, offsets{}, column_offsets{}, source_rows{}, history{};
  ScaleGrid delayed_scale{};

  GEMM8_INLINE bool segmented() const { return offsets.present; }
  GEMM8_INLINE bool delayed() const { return history.present; }
  GEMM8_INLINE bool computes(Scaling scaling) const { return by_rows.computes_scale && by_rows.scaling == scaling; }
  /// Where a segment's columns end in `by_columns`.
  GEMM8_INLINE int& column_offset(int entry) const {
    return reinterpret_cast<int*>(column_offsets.data)[entry * column_offsets.col_stride];
  }
  /// The row of x that stands at `row`, or -1 for a row of zeros.
  GEMM8_INLINE int source_of(int row) const {
    const std::int64_t source = index_at(source_rows, 0, row);
    return source >= 0 && source < source_count ? static_cast<int>(source) : -1;
  }
  GEMM8_INLINE float history_at(int step) const {
    return reinterpret_cast<const float*>(history.data)[step * history.col_stride];
  }
  /// The scale for a whole tensor. A delayed cast that has not measured it passes 0.
  GEMM8_INLINE float tensor_scale(float amax) const {
    return delayed() && amax == 0 ? delayed_scale.at({}, 0, 0) : by_rows.scale_for(amax);
  }

  template <class Visitor>
  void visit_rows(Visitor&& visit) {
    by_rows.visit_rows(visit);
  }
  template <class Visitor>
  void visit_others(Visitor&& visit) {
    by_columns.visit_rows(visit), visit(amax), visit(column_sums), visit(offsets), visit(column_offsets);
    visit(source_rows), visit(history), visit(delayed_scale);
  }
  bool operator==(const TwoWayCast&) const = default;
};

/// An `Activate` whose result is [m, k]. Backward, `out` and `up_out` receive the gradients of `x` and `up`.
struct Activating {
  Device device = Device::cpu();
  int m = 0, k = 0;
  Nonlinearity activation;
  bool interleaved = false;  // then `up` starts one element after `x`, and both take every second element
  Matrix x, up, row_factors, gradient, out, up_out, factor_gradients;

  GEMM8_INLINE float factor_of(std::int64_t row) const {
    return row_factors.present ? reinterpret_cast<const float*>(row_factors.data)[row * row_factors.col_stride] : 1;
  }
  GEMM8_INLINE float& factor_gradient(std::int64_t row) const {
    return reinterpret_cast<float*>(factor_gradients.data)[row * factor_gradients.col_stride];
  }

  /// Turns `values` into the result.
  template <int N>
  GEMM8_INLINE void forward(float (&values)[N], float (&ups)[N], float factor) const {
    if (activation.clamped) clamp_gate(values, activation), clamp_up(ups, activation);
    activate<false>(values, activation);
    GEMM8_UNROLL
    for (int i = 0; i < N; ++i) values[i] *= activation.gated ? ups[i] * factor : factor;
  }

  /// Turns `values` and `ups` into their gradients, and returns their part of the factor's.
  template <int N>
  GEMM8_INLINE float backward(float (&values)[N], float (&ups)[N], const float (&gradients)[N], float factor) const {
    const float limit = activation.clamped ? activation.limit : INFINITY;
    float curves[N], others[N], slopes[N], total = 0;
    GEMM8_UNROLL
    for (int i = 0; i < N; ++i) curves[i] = values[i], others[i] = activation.gated ? ups[i] : 1;
    if (activation.clamped) clamp_gate(curves, activation), clamp_up(others, activation);
    activate_with_slopes(curves, slopes);
    GEMM8_UNROLL
    for (int i = 0; i < N; ++i) {
      const float scaled = gradients[i] * factor;
      total += gradients[i] * curves[i] * others[i];
      values[i] = values[i] > limit ? 0 : scaled * others[i] * slopes[i];
      ups[i] = fabsf(ups[i]) > limit ? 0 : scaled * curves[i];
    }
    return total;
  }

  template <class Visitor>
  void visit_rows(Visitor&& visit) {
    visit(x), visit(up), visit(gradient), visit(out), visit(up_out);
  }
  template <class Visitor>
  void visit_others(Visitor&& visit) {
    visit(row_factors), visit(factor_gradients);
  }
  bool operator==(const Activating&) const = default;

 private:
  /// Every curve is x * share(x), so its slope is share + x * share'.
  template <int N>
  GEMM8_INLINE void activate_with_slopes(float (&values)[N], float (&slopes)[N]) const {
    const auto apply = [&](auto share_and_slope) {
      GEMM8_UNROLL
      for (int i = 0; i < N; ++i) {
        float share = 1, slope = 0;
        share_and_slope(values[i], share, slope);
        slopes[i] = share + values[i] * slope;
        values[i] *= share;
      }
    };
    const bool swish = activation.curve == Curve::swish;
    const float linear = swish ? activation.slope : 1.59576912F, cubic = swish ? 0.F : 0.07135482F;
    switch (activation.curve) {
      case Curve::identity:
        return apply([](float, float&, float&) {});
      case Curve::relu:
        return apply([](float value, float& share, float&) { share = value > 0 ? 1 : 0; });
      case Curve::relu_squared:
        return apply([](float value, float& share, float& slope) { slope = value > 0 ? 1 : 0, share = slope * value; });
      case Curve::gelu:
        return apply([](float value, float& share, float& slope) {
          share = 0.5F * complementary_erf(-0.70710678F * value);
          slope = 0.39894228F * exponential(-0.5F * value * value);
        });
      case Curve::gelu_tanh:
      case Curve::swish:
        return apply([=](float value, float& share, float& slope) {
          share = 1 / (1 + exponential(-value * (linear + cubic * value * value)));
          slope = share * (1 - share) * (linear + 3 * cubic * value * value);
        });
    }
  }
};

}  // namespace gemm8::detail

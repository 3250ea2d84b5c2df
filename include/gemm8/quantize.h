// The ways into and out of 8 bits.
#pragma once

#include <limits>
#include <optional>

#include "gemm8/view.h"

namespace gemm8 {

/// What shares a scale: everything, a row, 128 elements of a row, or 128 x 128 elements.
enum class Scaling : std::uint8_t { tensor, row, group, block };

/// x / sqrt(mean(x^2) + eps) * weight along the last axis, in fp32.
struct RmsNorm {
  View weight{};  ///< [K]. Left as it is, the norm has no weight.
  float eps = 1e-6F;
  std::optional<MutableView> residual{};  ///< If set, residual += x, and the norm is that of the stored sum.
  bool batch_invariant = false;           ///< Sums a row in the same order however many rows there are.
};

/// (x - mean(x)) / sqrt(variance(x) + eps) * weight + bias along the last axis, in fp32.
struct LayerNorm {
  View weight{};               ///< As in `RmsNorm`.
  std::optional<View> bias{};  ///< [K]
  float eps = 1e-5F;
  std::optional<MutableView> residual{};  ///< As in `RmsNorm`.
  bool batch_invariant = false;           ///< As in `RmsNorm`.
};

/// out = round(x / scale), to nearest even and saturating, with K as the last axis.
struct Quantize {
  View x{};           ///< fp32, bf16 or fp16
  MutableView out{};  ///< e4m3, e5m2 or int8, with the shape of `x`
  /// Receives max(amax, 1e-30) / the format's largest value. fp32, with the shape `scale_shape(x.shape, scaling)`.
  std::optional<MutableView> scale{};
  Scaling scaling = Scaling::row;
  std::optional<Scale> static_scale{};  ///< Set this or `scale`. Its own shape says what shares it.
  bool power_of_two = false;            ///< Rounds a computed scale up.
  float amax_limit = std::numeric_limits<float>::infinity();
  std::optional<RmsNorm> norm{};          ///< Applied to `x` first.
  std::optional<LayerNorm> layer_norm{};  ///< The same. Set at most one of the two.
};

/// Where a quantised matrix goes. It has no `scale` under a static one.
struct QuantizedOutput {
  MutableView data{};
  std::optional<MutableView> scale{};
};

/// Quantises a matrix and its transpose together, for the two products that read it in training. Each gets the bytes
/// and scales that `Quantize` would give it.
struct QuantizeBothWays {
  View x{};                                     ///< [M, K]
  std::optional<QuantizedOutput> by_rows{};     ///< [M, K], e4m3 or e5m2
  std::optional<QuantizedOutput> by_columns{};  ///< [K, M], of the same type
  Scaling scaling = Scaling::row;
  std::optional<Scale> static_scale{};  ///< A number or one fp32.
  bool power_of_two = false;
  std::optional<MutableView> amax{};         ///< Under a static scale: one fp32, raised to the largest finite |x|.
  std::optional<MutableView> column_sums{};  ///< [K] fp32, added in a fixed order: a bias's gradient.
};

/// out = data * scale
struct Dequantize {
  View data{};  ///< e4m3, e5m2 or int8
  Scale scale{};
  MutableView out{};  ///< fp32, bf16 or fp16
};

/// The shape of the scales of a tensor: the same rank, with K as the last axis.
GEMM8_API Dims scale_shape(const Dims& shape, Scaling scaling);

}  // namespace gemm8

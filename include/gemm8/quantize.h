// The ways into and out of 8 and 4 bits.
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

/// Cuts a matrix's rows into the segments of a grouped product, so that no column's scale or sum spans two of them.
/// In `by_columns`, zeros pad each segment to a multiple of 128. What lies past the last segment is left undefined.
struct Segments {
  View offsets{};                ///< [E] int32 or int64, as in `Matmul`
  MutableView column_offsets{};  ///< [E] int32. Receives the column of `by_columns` at which each segment ends.
  /// [M] int32 or int64: the rows of `x` that make up the matrix. One that `x` lacks stands for zeros.
  std::optional<View> source_rows{};
};

/// Quantises a matrix and its transpose together, for the two products that read it in training. Each gets the bytes
/// and scales that `Quantize` would give it.
struct QuantizeBothWays {
  View x{};                                     ///< [M, K], or a stack [E, M, K], whose outputs all gain that axis
  std::optional<QuantizedOutput> by_rows{};     ///< [M, K], e4m3 or e5m2
  std::optional<QuantizedOutput> by_columns{};  ///< [K, M], of the same type
  Scaling scaling = Scaling::row;
  std::optional<Scale> static_scale{};  ///< A number or one fp32. For `by_columns` alone, it may be `column_scales`.
  bool power_of_two = false;
  std::optional<MutableView> amax{};         ///< Under a static scale: one fp32, raised to the largest finite |x|.
  std::optional<MutableView> column_sums{};  ///< [K] fp32, added in a fixed order: a bias's gradient.
  /// [K, 1] fp32, under row scales and without `by_columns`. Receives that way's scales, to spare a later call a read.
  std::optional<MutableView> column_scales{};
  /// [S] fp32, with `static_scale` and `Scaling::tensor`. Until an entry is above 0, an `x` that is not all zeros gets
  /// a computed scale in place of the static one. Each way's `scale` receives the one that was used.
  std::optional<View> history{};
  /// With row or group scales. `by_columns` is then [K, padded_rows(M, E)], its row scales are [E, K, 1], and
  /// `column_sums` is [E, K].
  std::optional<Segments> segments{};
};

/// Rounds a weight to 4 bits, in the layout that `Groups` describes. The outputs' types choose the format. A group that
/// holds a NaN or an infinity gets a scale of NaN.
struct QuantizeWeight {
  View x{};              ///< [..., N, K] fp32, bf16 or fp16
  MutableView out{};     ///< int4, uint4 or e2m1, with the shape of `x`
  MutableView scales{};  ///< This and the next two are as in `Groups`.
  int group_size = 128;
  std::optional<MutableView> zeros{};
  std::optional<MutableView> scale{};  ///< For NVFP4 alone: [..., 1, 1] fp32. Receives each matrix's amax / 2688.
  /// Tries narrower ranges for each group, which clip its extremes, and keeps the one with the least error.
  bool search_clipping = false;
};

/// out = data * scale
struct Dequantize {
  View data{};  ///< e4m3, e5m2 or int8; or 4-bit, with `groups`
  Scale scale{};
  MutableView out{};               ///< fp32, bf16 or fp16
  std::optional<Groups> groups{};  ///< K is the axis of `data` that has a stride of 1.
};

/// The shape of the scales of a tensor: the same rank, with K as the last axis.
GEMM8_API Dims scale_shape(const Dims& shape, Scaling scaling);

/// The most rows that there can be once each segment is padded to a multiple of 128.
GEMM8_API std::int64_t padded_rows(std::int64_t rows, std::int64_t segments);

}  // namespace gemm8

// The product.
#pragma once

#include <optional>

#include "gemm8/view.h"

namespace gemm8 {

/// A floor on the accuracy of the sum over K. A more accurate kernel may always serve.
enum class Accumulate : std::uint8_t {
  precise,  ///< The tensor cores' short sum is added to fp32 every 128 of K.
  exact,    ///< Operands are widened to 16 bits first, and activations have full precision.
  fast,     ///< The short sum runs over all of K.
};

/// Those with `glu` in their name are gated: activation(a @ gate) * (a @ up).
enum class Activation : std::uint8_t {
  none,
  relu,
  gelu,  ///< The erf form.
  gelu_tanh,
  silu,
  swiglu,
  geglu,       ///< The tanh form.
  quick_gelu,  ///< x * sigmoid(1.702 * x)
  relu2,       ///< relu(x) squared
  geglu_erf,
  clamped_swiglu,  ///< See `GateClamp`.
};

/// With g = min(gate, limit), `clamped_swiglu` is g * sigmoid(alpha * g) * (clamp(up, -limit, limit) + up_offset).
struct GateClamp {
  float limit = 7;
  float alpha = 1;
  float up_offset = 0;
};

enum class Backend : std::uint8_t { automatic, native, cublaslt };

/// The second weight of a gated activation, where it is a tensor of its own.
struct UpProjection {
  View b{};  ///< The shape and type of the gate.
  Scale scale_b{};
  std::optional<View> bias{};
  std::optional<Groups> groups_b{};  ///< Of the gate's size and scale type.
};

/// out = cast((activation((a * scale_a) @ (b * scale_b) + bias) + addend) / out_scale)
struct Matmul {
  View a{};  ///< [..., M, K] or [K]
  View b{};  ///< [..., K, N] or [K]. Under a gated activation: the gate's columns, then the up projection's.
  Scale scale_a{}, scale_b{};
  std::optional<View> bias{};  ///< [N] or [..., 1, N]
  MutableView out{};           ///< Has the shape `output_shape(product)`.
  Activation activation = Activation::none;
  std::optional<UpProjection> up{};   ///< If set, `b`, `scale_b` and `bias` are the gate's alone.
  std::optional<View> addend{};       ///< Broadcasts to `out`, and may be `out` itself.
  Scale out_scale{};                  ///< One element.
  std::optional<MutableView> amax{};  ///< One fp32, raised to the largest finite magnitude seen before `out_scale`.
  /// [..., M, ceil(N / 128)] fp32. If set, an FP8 `out` is quantised by groups, and this receives the scales.
  std::optional<MutableView> out_group_scales{};
  Accumulate accumulate = Accumulate::precise;
  /// A promise that the host has synchronised since the weights and their scales were last written, and that no
  /// queued work writes them. They then stream in while earlier kernels finish.
  bool constant_b = false;
  Backend backend = Backend::automatic;
  /// bf16, with the shape of `out`. Receives the scaled product, before the bias. Not with a gated activation.
  std::optional<MutableView> out_before_bias{};
  bool round_before_bias = false;  ///< Rounds the scaled product to bf16, as a separate kernel for the bias would.
  /// On Hopper, the share of K after which the next kernel may start. Negative: no dependent launch.
  float overlap = 0;
  /// On Hopper, the share of its first weights that a block sends to L2 early. Negative: the planner's choice.
  float prefetch = -1;
  /// [E] int32 or int64, which makes the product grouped: `a` is [M, K], `b` is [E, K, N], and the rows from
  /// offsets[e - 1] up to offsets[e] meet b[e]. Rows past the last offset come back as zeros. The CPU refuses offsets
  /// that decrease or pass M; a GPU clamps them.
  std::optional<View> offsets{};
  /// Gives a row of `out` the same bits whatever other rows `a` has, at some cost in speed.
  bool batch_invariant = false;
  /// On a GPU, the product's kernel launches at most this many blocks, and so leaves the other SMs free. 0: no limit.
  int max_sms = 0;
  GateClamp clamp{};  ///< Read only under `Activation::clamped_swiglu`.
  /// A hint that other products of gemm8 come straight before and after this one, as in a decoder layer. With few
  /// tokens it is then planned for the time of the whole chain. An addend implies it.
  bool chained = false;
  /// [E] int32 or int64, which masks a batch: `a` is [E, R, K], and entry e has counts[e] live rows. The others may
  /// hold anything, and theirs in `out` are not written. The CPU refuses a count outside 0 to R; a GPU clamps it.
  std::optional<View> counts{};
  int expected_count = 0;  ///< The usual count, which only guides the plan. 0: half of R.
  /// [E] int32 or int64 multiples of 128, for the gradient of a grouped product's weights: `a` is [E, M, K], and entry
  /// e sums only from k_offsets[e - 1] up to k_offsets[e]. An empty sum is zero. It takes scales, and no other option.
  /// The CPU refuses other offsets; a GPU rounds them up and clamps them.
  std::optional<View> k_offsets{};
  /// [M] contiguous int32, with `offsets`: the product's row i is row rows[i] of `a` and `scale_a`, which may then have
  /// any number of rows. An index outside them is clamped.
  std::optional<View> rows{};
  /// [S] int32 or int64, with `offsets` of [S]: group s meets b[experts[s]], in any order. The rows of a group that
  /// names no matrix, and those past the last offset, are not written.
  std::optional<View> experts{};
  /// Set for a 4-bit `b`, with scales of [..., G, N]. `a` is then bf16, fp16 or e4m3, with no scales along K.
  std::optional<Groups> groups_b{};
};

/// The shape that `product.out` must have. Looks only at the operands' shapes, the activation, `up`, `offsets`
/// and `rows`.
GEMM8_API Dims output_shape(const Matmul& product);

}  // namespace gemm8

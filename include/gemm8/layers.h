// Layers: products that quantise their own input. What passes between their steps lives in the workspace.
#pragma once

#include <optional>
#include <variant>

#include "gemm8/plan.h"

namespace gemm8 {

/// How a layer quantises a 16- or 32-bit input to match an 8-bit weight. `automatic` is `group` if the weight's scales
/// vary along K, and `row` otherwise. `none` leaves the input as it is. For a 4-bit weight, `automatic` is `none`, and
/// `tensor` and `row` quantise to e4m3.
enum class InputScaling : std::uint8_t { automatic, none, tensor, row, group, block };

/// A weight as checkpoints store it, with K as the last axis.
struct Weight {
  View data{};  ///< [N, K], or [E, N, K] for experts. Under a gated activation, the gate's rows come first.
  Scale scale{};
  std::optional<View> bias{};      ///< [N], or [E, N] for experts
  std::optional<Groups> groups{};  ///< Set for 4-bit `data`.
};

/// What a layer may apply to a 16- or 32-bit `x` first. Leave the norm's `residual` unset: a layer never writes its
/// input. The layer's own `batch_invariant` covers it.
using Norm = std::variant<std::monostate, RmsNorm, LayerNorm>;

/// out = cast((activation(norm(x) @ weight^T + bias) + residual) / out_scale)
struct Linear {
  View x{};  ///< [..., K]
  Weight weight{};
  /// A gated activation's up projection, where it is a tensor of its own. `weight` is then the gate. If only the gate
  /// has a bias, that holds both: the gate's, then this one's.
  std::optional<Weight> second_weight{};
  MutableView out{};  ///< Has the shape `output_shape(layer)`. It may be `residual`, and may overlap no other input.
  Activation activation = Activation::none;
  InputScaling input_scaling = InputScaling::automatic;
  std::optional<Scale> input_scale{};  ///< A static scale to quantise `x` with, or the scale of an 8-bit `x`.
  std::optional<View> residual{};      ///< Broadcasts to `out`.
  Scale out_scale{};                   ///< One element.
  bool constant_weight = false;        ///< The promise of `Matmul::constant_b`.
  bool batch_invariant = false;        ///< As in `Matmul`.
  int max_sms = 0;                     ///< As in `Matmul`.
  GateClamp clamp{};                   ///< As in `Matmul`.
  Norm norm{};
};

/// out = activation(norm(x) @ up^T + up.bias) @ down^T + down.bias + residual. Fields mean what they do in `Linear`.
struct Mlp {
  View x{};
  Weight up{};
  std::optional<Weight> second_up{};  ///< If set, `up` is the gate.
  Weight down{};
  MutableView out{};
  Activation activation = Activation::swiglu;
  InputScaling input_scaling = InputScaling::automatic;  ///< For the hidden layer too.
  std::optional<Scale> input_scale{};
  std::optional<Scale> hidden_scale{};  ///< A static scale for the hidden layer, of one element.
  std::optional<View> residual{};
  bool constant_weights = false;
  bool batch_invariant = false;
  int max_sms = 0;
  GateClamp clamp{};
  Norm norm{};
};

/// out[t] = residual[t] + the sum over c of expert_weights[t, c] * the `Mlp` of expert expert_ids[t, c] on x[t].
/// Fields mean what they do in `Mlp`, and the weights have a leading axis of up to 1024 experts.
struct Moe {
  View x{};  ///< [T, K]
  Weight up{};
  std::optional<Weight> second_up{};
  Weight down{};
  View expert_ids{};      ///< [T, C] int32 or int64. An id outside 0 to E - 1 adds nothing.
  View expert_weights{};  ///< [T, C]
  MutableView out{};      ///< fp32, bf16 or fp16. Each expert's result is rounded to it, and the sum runs in fp32.
  Activation activation = Activation::swiglu;
  InputScaling input_scaling = InputScaling::automatic;  ///< Not `block`: tokens are moved one by one.
  std::optional<Scale> input_scale{};                    ///< fp32, unless it has one element.
  std::optional<Scale> hidden_scale{};
  std::optional<View> residual{};
  bool batch_invariant = false;
  int max_sms = 0;
  GateClamp clamp{};
};

/// These validate, or throw `Error`. Data pointers may still be null; they then count as aligned.
GEMM8_API Plan plan(const Linear& layer);
GEMM8_API Plan plan(const Mlp& layer);
GEMM8_API Plan plan(const Moe& layer);

/// The shape that `layer.out` must have.
GEMM8_API Dims output_shape(const Linear& layer);
GEMM8_API Dims output_shape(const Mlp& layer);
GEMM8_API Dims output_shape(const Moe& layer);

/// A workspace that is enough for the layer, whose `x` is [T, K], and for the same layer on its first t tokens, for
/// every t below T and under any tuning table. `plan(layer).workspace_bytes()` is not: fewer tokens may need more.
GEMM8_API std::size_t max_workspace_bytes(const Linear& layer);
GEMM8_API std::size_t max_workspace_bytes(const Mlp& layer);
GEMM8_API std::size_t max_workspace_bytes(const Moe& layer);

}  // namespace gemm8

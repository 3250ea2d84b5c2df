// An activation as a pass of its own. Training needs one, since its backward pass reads the values before it.
#pragma once

#include <optional>

#include "gemm8/matmul.h"

namespace gemm8 {

/// out = activation(x) * row_factors, in fp32. With `gradient`, it is the backward pass of that.
struct Activate {
  View x{};  ///< [M, N] fp32, bf16 or fp16. Under a gated activation and without `up`, [M, 2N] with the gate first.
  std::optional<View> up{};  ///< [M, N], for a gate that `x` holds alone.
  bool interleaved = false;  ///< The gate's columns and the up projection's alternate in `x`, and in its gradient.
  Activation activation = Activation::none;
  GateClamp clamp{};
  std::optional<View> row_factors{};  ///< [M] fp32, such as a router's weights
  /// [M, N]: the gradient of the result. If it is set, `out` receives that of `x`, followed by that of any `up`.
  std::optional<View> gradient{};
  MutableView out{};                              ///< The type of `x`, as `up` and `gradient` have.
  std::optional<MutableView> factor_gradients{};  ///< [M] fp32, added in a fixed order. It needs `gradient`.
};

}  // namespace gemm8

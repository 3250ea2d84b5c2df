// The two norms as one description, and their checks.
#pragma once

#include "core/arguments.h"

namespace gemm8::detail {

/// Whether the caller set a norm's weight. One that is left as it is has no axes and no data.
inline bool is_given(const View& weight) { return weight.shape.size() > 0 || weight.data; }

/// An `RmsNorm` is described as a `LayerNorm` without a bias.
struct AnyNorm : LayerNorm {
  explicit AnyNorm(const LayerNorm& norm) : LayerNorm(norm), kind(NormKind::layer) {}
  explicit AnyNorm(const RmsNorm& norm)
      : LayerNorm{norm.weight, {}, norm.eps, norm.residual, norm.batch_invariant}, kind(NormKind::rms) {}

  NormKind kind;
};

struct NormNames {
  const char *weight, *bias, *eps;
};

/// Checks the weight, the bias and eps against an `x` that has axes.
void check_norm(const Arguments& arguments, const NormNames& names, const AnyNorm& norm, const View& x);

/// A `Quantize` that only norms: `out` has 16 or 32 bits, and there is no scale. Layers use it for a weight that takes
/// such an input.
struct Normalize : Quantize {};

}  // namespace gemm8::detail

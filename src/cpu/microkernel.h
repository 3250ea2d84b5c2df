// The inner loops, which each instruction set compiles for itself. They work on whole groups of 128 elements.
#pragma once

#include <vector>

#include "core/problem.h"

namespace gemm8::detail::cpu {

constexpr int kPanelWeights = 6;  // weight rows in a `multiply`
constexpr int kDotTokens = 4;     // most tokens in a `dot`

struct Microkernel {
  const char* name;
  int panel_tokens;  // tokens in a `multiply`: two vectors

  /// to = from * the group's scale.
  void (*widen)(const void* from, DType dtype, int groups, const float* scales, float* to);
  /// sums[weight][token] += weights[weight][:] . tokens[:][token], over `depth`.
  void (*multiply)(const float* weights, const float* tokens, int depth, double* sums);
  /// sums[token] += (weights * the group's scale) . tokens[token][:], widening the weights in registers.
  void (*dot)(const void* weights, DType dtype, int groups, const float* scales, const float* tokens, int token_count,
              double* sums);
  /// The largest finite magnitude in a group.
  float (*amax)(const float* values);
  /// to = values / scale for a group, rounded to `dtype`.
  void (*narrow)(const float* values, float scale, DType dtype, void* to);
  void (*activate)(float (&values)[kGroup], const Nonlinearity& activation);
};

extern const Microkernel kPortable, kAvx2, kAvx512, kNeon;

/// Those that this processor can run, the fastest first.
const std::vector<const Microkernel*>& microkernels();
/// The one that everything but a product uses: the fastest, unless a test has asked for another.
const Microkernel& usual_microkernel();

}  // namespace gemm8::detail::cpu

// The inner loops, which each instruction set compiles for itself. They work on whole groups of 128 elements.
#pragma once

#include <vector>

#include "core/problem.h"

namespace gemm8::detail::cpu {

constexpr int kPanelWeights = 6;  // weight rows in a `multiply`
constexpr int kDotTokens = 4;     // most tokens in a `dot`

constexpr int kScaledRows = 8 * kPanelWeights;  // 4-bit weight rows whose scales are widened together

/// A slab of one row of 4-bit weights. A microkernel takes its elements, and the tokens', in the order of `interleave`.
struct CodedRow {
  const void* codes;
  DType dtype;
  int shift;                    // as in `GroupScales`, up to 7
  const float *scales, *zeros;  // kScaledRows apart. Only uint4 has zeros.
};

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

  /// Puts values in the order in which vectors of words give up their nibbles.
  void (*interleave)(float* values, int groups);
  /// `widen` and `dot` for 4-bit weights.
  void (*widen_codes)(const CodedRow& row, int groups, float* to);
  void (*dot_codes)(const CodedRow& row, int groups, const float* tokens, int token_count, double* sums);
};

extern const Microkernel kPortable, kAvx2, kAvx512, kNeon;

/// Those that this processor can run, the fastest first.
const std::vector<const Microkernel*>& microkernels();
/// The one that everything but a product uses: the fastest, unless a test has asked for another.
const Microkernel& usual_microkernel();

}  // namespace gemm8::detail::cpu

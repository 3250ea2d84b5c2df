// What the `direct` kernel takes. Staging asks too, since that kernel needs no widened copy for an exact sum.
#pragma once

#include "core/problem.h"

namespace gemm8::detail {

constexpr int kDirectTile = 16;

/// Null if it can compute the folded problem. Every option that it lacks is code that a tiny product need not fetch.
inline const char* why_not_direct(const Problem& problem) {
  constexpr int kGridLimit = 65535;
  if (!is_fp8(problem.a.dtype) && problem.a.dtype != DType::fp32) return "is for FP8 and fp32 operands";
  if (problem.k == 0 || std::int64_t{problem.k} * size_of(problem.a.dtype) % 16 != 0)
    return "needs rows of whole 16 bytes";
  if (problem.scales_vary_along_k() || problem.scale_a.row_shift || problem.weights[0].scale.row_shift)
    return "takes tensor and row scales";
  if (problem.gated() || problem.grouped() || problem.addend.present || problem.amax.present ||
      problem.out_group_scales.present)
    return "has no gate, offsets, addend, amax or group scales";
  if (problem.m > kGridLimit || problem.batch.count > kGridLimit || problem.batch.rank > 1 || problem.k > 1 << 24)
    return "is for small problems";
  if (problem.batch_invariant) return "is not batch-invariant, since large batches need another kernel";
  if (std::int64_t{ceil_div(problem.m, kDirectTile)} * ceil_div(problem.n, kDirectTile) * problem.batch.count >
      problem.max_blocks)
    return "needs a block for each tile";
  return nullptr;
}

}  // namespace gemm8::detail

#include "plan/widened_weights.h"

#include <algorithm>
#include <utility>

#include "core/text.h"
#include "plan/backends.h"

namespace gemm8::detail {
namespace {

/// An e2m1 value has two significant bits, so its product with an 8-bit scale is exact in 16 bits.
bool copy_holds_scales(const Problem& problem) { return problem.weights[0].b.dtype == DType::e2m1; }

/// From how many tokens on the time that they save repays the copy's bytes.
std::optional<int> tokens_that_repay_the_bytes(const Problem& problem, const DeviceInfo& device) {
  const DType tokens = problem.a.dtype;
  const GroupScales& groups = problem.groups[0];
  if (copy_holds_scales(problem)) {  // fp16 lacks the range for e8m0
    const bool exact = tokens == DType::bf16 || (tokens == DType::fp16 && groups.scales.dtype == DType::e4m3);
    return exact ? std::optional(640) : std::nullopt;
  }
  // The kernels that take a scale for each row's groups are no faster than those that widen.
  if (groups.shift != GroupScales::kWholeRow) return std::nullopt;
  if (tokens == DType::e4m3) return device.has_fp8() ? std::optional(768) : std::nullopt;
  return 1536;
}

bool is_one_matrix(const Matrix& matrix) { return std::ranges::count(matrix.batch_strides, 0) == kMaxBatchRank; }

void replace(Problem& problem, int side, const Matrix& values, const Matrix& scales) {
  Projection& weight = problem.weights[side];
  weight.b = values;
  if (scales.present) weight.scale = {transposed(scales)};
  problem.groups[side] = {};
}

}  // namespace

std::optional<std::int64_t> WidenedWeights::fewest_tokens(const Problem& problem, const DeviceInfo& device) {
  constexpr std::int64_t kProductsThatRepayALaunch = std::int64_t{1} << 31;
  if (!problem.has_four_bits() || !device.device.is_cuda() || problem.n == 0 || problem.k == 0 || problem.bounded() ||
      problem.batch_invariant || problem.limits_blocks() || problem.accumulate == Accumulate::exact ||
      problem.backend == Backend::cublaslt)
    return std::nullopt;
  for (int side = 0; side < problem.projections(); ++side) {
    const ScaleGrid& outer = problem.weights[side].scale;
    if (!is_one_matrix(problem.weights[side].b) || !is_one_matrix(problem.groups[side].scales) ||
        !is_one_matrix(problem.groups[side].zeros) || !is_one_matrix(outer) || outer.dtype != DType::fp32)
      return std::nullopt;
  }
  const std::optional<int> tokens = tokens_that_repay_the_bytes(problem, device);
  if (!tokens) return std::nullopt;
  return std::max<std::int64_t>(*tokens, kProductsThatRepayALaunch / problem.n / problem.k);
}

std::optional<WidenedWeights> WidenedWeights::plan(Problem& problem, const DeviceInfo& device,
                                                   WorkspaceLayout& workspace) {
  if (std::int64_t{problem.batch.count} * problem.m < fewest_tokens(problem, device).value_or(INT64_MAX))
    return std::nullopt;
  WidenedWeights widened;
  widened.explanation_ = text("widen b from ", problem.weights[0].b.dtype, " to ", problem.a.dtype,
                              ": so many tokens repay an exact copy\n");
  const bool keeps_scales = !copy_holds_scales(problem);
  for (int side = 0; side < problem.projections(); ++side) {
    widened.values_[side] = Temporary::packed({}, problem.a.dtype, {}, problem.n, problem.k, workspace);
    if (keeps_scales) widened.scales_[side] = Temporary::packed({}, DType::fp32, {}, 1, problem.n, workspace);
    replace(problem, side, widened.values_[side].layout, widened.scales_[side].layout);
  }
  problem.constant_b = false;  // the promise does not cover what this call writes
  return widened;
}

void WidenedWeights::run(Problem& problem, const Context& context) const {
  for (int side = 0; side < problem.projections(); ++side) {
    const Matrix values = values_[side].in(context.scratch), scales = scales_[side].in(context.scratch);
    const Copy copy{.device = problem.device,
                    .m = problem.n,
                    .k = problem.k,
                    .batch = {},
                    .from = problem.weights[side].b,
                    .to = values,
                    .scale = problem.weights[side].scale,
                    .groups = problem.groups[side]};
    cuda::widen_codes(copy, transposed(scales), context);
    replace(problem, side, values, scales);
  }
}

}  // namespace gemm8::detail

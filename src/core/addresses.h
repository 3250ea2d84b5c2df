// The checks that depend on where tensors lie: null and misaligned pointers, and writes that would change an input.
#pragma once

#include <span>

#include "gemm8/plan.h"

namespace gemm8::detail {

/// `workspace` is the part that the plan uses.
GEMM8_API void check_addresses(const Matmul& product, Workspace workspace);
GEMM8_API void check_addresses(const Quantize& quantization, Workspace workspace);
GEMM8_API void check_addresses(const QuantizeBothWays& quantization, Workspace workspace);
void check_addresses(const QuantizeWeight& quantization, Workspace workspace);
void check_addresses(const Dequantize& dequantization, Workspace workspace);
GEMM8_API void check_addresses(const SortByExpert& sort, Workspace workspace);
GEMM8_API void check_addresses(const SumExperts& sum, Workspace workspace);
GEMM8_API void check_addresses(const Activate& pass, Workspace workspace);

struct NamedView {
  const char* name;
  const View* view;
};
/// For a layer, which writes only `out`.
void check_addresses(const View& out, std::span<const NamedView> inputs, const std::optional<View>& residual,
                     Workspace workspace);

}  // namespace gemm8::detail

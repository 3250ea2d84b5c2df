#pragma once

#include "plan/kernel.h"

namespace gemm8::detail::portable {

/// Turns a product's unscaled sums into its output. `sums` has a matrix for each projection, of fp32 or, for int8
/// operands, of int32. Their rows are padded to 16 bytes.
void launch_finish_pass(const Problem& problem, const Matrix (&sums)[2], const Context& context);

}  // namespace gemm8::detail::portable

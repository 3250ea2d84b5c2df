// Turns a legal configuration into tensor maps and a launch.
#pragma once

#include "cuda/hopper/table.h"

namespace gemm8::detail::hopper {

/// Whether a tensor map can describe the matrix. It needs a contiguous last axis and 16-byte alignment too.
bool within_tma_limits(const Matrix& matrix, const Batch& batch);

/// Allows the kernel its shared memory on the current device.
void prepare(const Entry& entry);
void launch(const Entry& entry, const Problem& problem, const Config& config, const Context& context);

}  // namespace gemm8::detail::hopper

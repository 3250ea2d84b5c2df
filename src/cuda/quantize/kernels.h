// The kernels that cast one way.
#pragma once

#include "plan/kernel.h"

namespace gemm8::detail::cuda {

/// A block for each row: row scales, and everything after a norm.
void quantize_rows(const Cast& cast, const Context& context);

/// A block for each 128 x 128 tile: static, group, block and tensor scales. The last takes a pass for the amax first,
/// which leaves up to `kPartialMaxima` floats in the scratch memory.
void quantize_tiles(const Cast& cast, const Context& context);
constexpr int kPartialMaxima = 1024;

/// A half warp for each group, where a few tiles would leave most of the GPU idle.
bool suits_groups(const Cast& cast);
void quantize_groups(const Cast& cast, const Context& context);

}  // namespace gemm8::detail::cuda

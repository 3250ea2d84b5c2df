// The two quantisation kernels.
#pragma once

#include "plan/kernel.h"

namespace gemm8::detail::cuda {

/// A block for each row: row scales, and everything after a norm.
void quantize_rows(const Cast& cast, const Context& context);

/// A block for each 128 x 128 tile: static, group, block and tensor scales. The last takes a pass for the amax first,
/// which leaves up to `kPartialMaxima` floats in the scratch memory.
void quantize_tiles(const Cast& cast, const Context& context);
constexpr int kPartialMaxima = 1024;

/// Whether so few tiles would leave most of the GPU idle, while each block took its rows in turn. With group scales,
/// `quantize_tiles` then gives a block only as many rows as it takes at once.
bool takes_low_tiles(const Cast& cast, const DeviceInfo& device);

}  // namespace gemm8::detail::cuda

// What a launch needs before it can use Hopper's tensor memory accelerator.
#pragma once

#include <cuda.h>

#include <array>
#include <cstdint>

namespace gemm8::detail::cuda {

/// A map with three axes, the contiguous one first. Sizes count elements, and the pitches of the other two axes bytes.
/// A swizzled box has rows of 64 or 128 bytes.
CUtensorMap tensor_map(void* data, int element_bytes, std::array<std::int64_t, 3> sizes,
                       std::array<std::int64_t, 2> pitches, std::array<int, 3> box, bool swizzled);

}  // namespace gemm8::detail::cuda

// How soon L2 may drop what a load brings in, as `createpolicy` encodes that for a whole access.
#pragma once

#include <cstdint>

namespace gemm8::detail::ptx {

constexpr std::uint64_t kEvictNormal = 0x1000000000000000, kEvictFirst = 0x12F0000000000000;

}  // namespace gemm8::detail::ptx

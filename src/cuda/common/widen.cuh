// Exact conversion of two 8-bit values to a pair of 16-bit ones, as tensor cores take them.
#pragma once

#include "core/formats.h"
#include "cuda/ptx/math.cuh"

namespace gemm8::detail {

/// `bytes` holds the two values in its low 16 bits.
template <DType From, DType To>
__device__ __forceinline__ std::uint32_t widen_pair(std::uint32_t bytes) {
  if constexpr (From == DType::int8) {
    const std::uint32_t spread = __byte_perm(bytes, To == DType::fp16 ? 0x64 : 0x86, 0x4140);
    if constexpr (To == DType::fp16) {  // 0x6400 is 1024, where fp16 counts in ones
      return bits_as<std::uint32_t>(__hsub2(bits_as<__half2>(spread ^ 0x00800080), bits_as<__half2>(0x64806480U)));
    } else {  // 0x4300 is 128: 128 + the low seven bits, less 128 or, with the sign bit, 256
      // An integer difference gives the second, and can take the multiply-add pipe, where a mask would crowd the logic
      // pipe.
      const std::uint32_t low_bits = ptx::mask_and_set(spread, 0x007F007F, 0x43004300);
      return bits_as<std::uint32_t>(
          __hsub2(bits_as<__nv_bfloat162>(low_bits), bits_as<__nv_bfloat162>(spread - low_bits)));
    }
  } else {
    std::uint32_t halves;
    if constexpr (From == DType::e5m2) {
      halves = __byte_perm(bytes, 0, 0x1404);
    } else {
#if __CUDA_ARCH__ >= 890
      halves = bits_as<std::uint32_t>(__nv_cvt_fp8x2_to_halfraw2(bytes, __NV_E4M3));
#else
      // Move the fields into fp16's and make up for its larger bias. NaN, all ones, carries into the top exponent bit.
      const std::uint32_t high = __byte_perm(bytes, 0, 0x1404), fields = high >> 1 & 0x3F803F80;
      const std::uint32_t moved = fields | (high & 0x80008000) | ((fields + 0x00800080) & 0x40004000);
      halves = bits_as<std::uint32_t>(__hmul2(bits_as<__half2>(moved), __float2half2_rn(256)));
#endif
    }
    if constexpr (To == DType::fp16) return halves;
    const float2 wide = __half22float2(bits_as<__half2>(halves));
    return __byte_perm(__float_as_uint(wide.x), __float_as_uint(wide.y), 0x7632);
  }
}

/// Four 8-bit values as two pairs.
template <DType From, DType To>
__device__ __forceinline__ uint2 widen_word(std::uint32_t word) {
  const ushort2 halves = ptx::halves_of(word);
  return {widen_pair<From, To>(halves.x), widen_pair<From, To>(halves.y)};
}

}  // namespace gemm8::detail

// The largest of magnitudes across threads. Magnitudes order as their bits do, so integer instructions serve.
#pragma once

#include "core/problem.h"

namespace gemm8::detail {

__device__ __forceinline__ float warp_max(float magnitude) {
  return __uint_as_float(__reduce_max_sync(~0U, __float_as_uint(magnitude)));
}

/// Raises the caller's `amax` to the warp's largest.
__device__ __forceinline__ void publish_amax(const Problem& problem, float magnitude) {
  const float top = warp_max(magnitude);
  if (threadIdx.x % 32 == 0) atomicMax(reinterpret_cast<int*>(problem.amax.data), __float_as_int(top));
}

}  // namespace gemm8::detail

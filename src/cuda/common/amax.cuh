// The largest of magnitudes across threads. Magnitudes order as their bits do, so integer instructions serve.
#pragma once

#include "core/problem.h"

namespace gemm8::detail {

__device__ __forceinline__ float warp_max(float magnitude) {
  return __uint_as_float(__reduce_max_sync(~0U, __float_as_uint(magnitude)));
}

template <int Threads>
__device__ float block_max(float magnitude) {
  __shared__ float of_warp[Threads / 32];
  magnitude = warp_max(magnitude);
  __syncthreads();
  if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = magnitude;
  __syncthreads();
  return warp_max(of_warp[threadIdx.x % (Threads / 32)]);
}

__device__ __forceinline__ void raise_atomically(void* amax, float magnitude) {
  atomicMax(static_cast<int*>(amax), __float_as_int(magnitude));
}

/// Raises the caller's `amax` to the warp's largest.
__device__ __forceinline__ void publish_amax(const Problem& problem, float magnitude) {
  const float top = warp_max(magnitude);
  if (threadIdx.x % 32 == 0) raise_atomically(problem.amax.data, top);
}

}  // namespace gemm8::detail

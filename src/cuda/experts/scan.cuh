// Running totals across a block's threads.
#pragma once

namespace gemm8::detail::cuda {

/// Combines the values of this thread and all before it, and leaves those of all threads in `whole`. 0 is neutral.
template <class Combine>
__device__ __forceinline__ int scan_block(int value, int& whole, Combine combine) {
  __shared__ int of_warp[32];
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  const auto scan_warp = [&](int own) {
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) {
      const int earlier = __shfl_up_sync(~0U, own, distance);
      own = combine(own, lane >= distance ? earlier : 0);
    }
    return own;
  };
  value = scan_warp(value);
  __syncthreads();
  if (lane == 31) of_warp[warp] = value;
  __syncthreads();
  const int warps = scan_warp(lane < blockDim.x / 32 ? of_warp[lane] : 0), before = __shfl_sync(~0U, warps, warp - 1);
  whole = __shfl_sync(~0U, warps, 31);
  return combine(value, warp > 0 ? before : 0);
}

}  // namespace gemm8::detail::cuda

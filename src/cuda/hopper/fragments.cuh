// A thread's share of a wgmma's result, and the vectors in shared memory that meet it. wgmma.cuh says where its values
// lie.
#pragma once

#include "cuda/hopper/pipeline.cuh"

namespace gemm8::detail::hopper {

/// The first of the two rows that a lane holds of a wgmma's operand and of its result.
template <class V>
__device__ __forceinline__ int top_row(int warp = threadIdx.x / 32, int row = lane_index() / 4) {
  return warp * (V::variant().pairs_halves() ? kWarpRows / 2 : kWarpRows) + row;
}

/// This thread's two entries of a vector along wgmma's columns, among the eight from `column` on.
__device__ __forceinline__ float2 pair_of(SharedAddress vector, int column, int lane = lane_index()) {
  return ptx::load_pair(vector + 4 * column + lane % 4 * 8);
}

/// Gives each of a thread's values its column's entry. `pair(i)` has the two for the `i`th eight columns.
template <int N, class Pair>
__device__ __forceinline__ void spread(float (&values)[N], Pair pair) {
#pragma unroll
  for (int i = 0; i < N; i += 4) {
    const float2 both = pair(i / 4);
    values[i] = values[i + 2] = both.x, values[i + 1] = values[i + 3] = both.y;
  }
}

}  // namespace gemm8::detail::hopper

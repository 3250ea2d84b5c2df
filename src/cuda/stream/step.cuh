// The arithmetic of the streaming kernels: one warp multiplies a step of 16 weight rows with tokens of 16 bits.
#pragma once

#include "cuda/common/widen.cuh"
#include "cuda/ptx/mma.cuh"
#include "cuda/ptx/shared_memory.cuh"

namespace gemm8::detail::stream {

template <DType Type>
__device__ __forceinline__ uint4 widen_run(std::uint32_t first, std::uint32_t second) {
  const uint2 low = widen_word<Type, DType::fp16>(first), high = widen_word<Type, DType::fp16>(second);
  return {low.x, low.y, high.x, high.y};
}

__device__ __forceinline__ uint4 piece_at(ptx::SharedAddress address) { return *ptx::shared_pointer<uint4>(address); }

/// In each half of a step, a lane has 16 neighbouring values of two weight rows and of a token. They stand for other
/// values of K than the tensor cores expect, but both operands agree, so the sum is the same. `tokens` is the lane's
/// first run of eight, and runs lie `run_bytes` apart.
template <DType Held, DType Weight>
__device__ __forceinline__ void sum_step(float (&sums)[4], const uint4 (&weights)[2][2], ptx::SharedAddress tokens,
                                         int run_bytes) {
  float halves[2][4]{};  // two chains, since each product waits for the one before it
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const auto multiply = [&](std::uint32_t top, std::uint32_t bottom, std::uint32_t low, std::uint32_t high) {
      const uint2 upper = widen_word<Weight, Held>(top), lower = widen_word<Weight, Held>(bottom);
      ptx::mma<Held>(halves[half], {upper.x, lower.x, upper.y, lower.y}, {low, high});
    };
    const ptx::SharedAddress from = tokens + half * 8 * run_bytes;
    const uint4 low = piece_at(from), high = piece_at(from + run_bytes), top = weights[half][0],
                bottom = weights[half][1];
    multiply(top.x, bottom.x, low.x, low.y);
    multiply(top.y, bottom.y, low.z, low.w);
    multiply(top.z, bottom.z, high.x, high.y);
    multiply(top.w, bottom.w, high.z, high.w);
  }
#pragma unroll
  for (int i = 0; i < 4; ++i) sums[i] = halves[0][i] + halves[1][i];
}

}  // namespace gemm8::detail::stream

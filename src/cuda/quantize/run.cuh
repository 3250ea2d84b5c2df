// What a thread of a quantisation kernel does with its run of eight elements.
#pragma once

#include "core/packet.h"
#include "core/problem.h"
#include "cuda/amax.cuh"
#include "cuda/ptx/math.cuh"

namespace gemm8::detail::cuda {

constexpr int kRun = 8, kRunsInGroup = kGroup / kRun;
using Run = float[kRun];

__device__ __forceinline__ float amax_of(const Run& values) {
  float top = 0;
#pragma unroll
  for (const float value : values) top = fmaxf(top, fabsf(value));  // which passes over NaN
  if (top < INFINITY) return top;
  top = 0;
#pragma unroll
  for (const float value : values) top = fmaxf(top, finite_magnitude(value));
  return top;
}

/// Across the half warp that holds a group. The whole warp calls it.
__device__ __forceinline__ float group_max(float magnitude) {
#pragma unroll
  for (int distance = kRunsInGroup / 2; distance > 0; distance /= 2)
    magnitude = fmaxf(magnitude, __shfl_xor_sync(~0U, magnitude, distance));
  return magnitude;
}

/// Correctly rounded division by one scale, at three operations an element.
class Divider {
 public:
  __device__ Divider(float scale, DType format)
      : scale_(scale),
        reciprocal_(reciprocal(scale)),
        limit_(2 * largest(format) * scale),
        ordinary_(format != DType::fp32 && scale >= 0x1p-60F && scale <= 0x1p60F) {}

  __device__ __forceinline__ void divide(const Run& values, Run& quotients) const {
    if (ordinary_) {
#pragma unroll
      for (int i = 0; i < kRun; ++i) {
        // The remainder is exact and corrects the estimate, as in the compiler's own division. The clamp, which only
        // touches what saturates anyway, and the scale's range keep both steps from overflow and underflow.
        const float value = fabsf(values[i]) > limit_ ? copysignf(limit_, values[i]) : values[i];
        const float estimate = __fmul_rn(value, reciprocal_);
        quotients[i] = fmaf(-fmaf(estimate, scale_, -value), reciprocal_, estimate);
      }
    } else {
#pragma unroll
      for (int i = 0; i < kRun; ++i) quotients[i] = divide_slowly(values[i], scale_);
    }
  }

 private:
  __device__ static float reciprocal(float scale) {
    const float estimate = ptx::reciprocal_approx(scale);
    return fmaf(estimate, fmaf(-scale, estimate, 1), estimate);
  }
  __device__ __noinline__ static float divide_slowly(float value, float scale) { return value / scale; }

  float scale_, reciprocal_, limit_;
  bool ordinary_;
};

/// values / scale. An fp32 `Out` keeps a norm for a later pass.
template <DType Out>
__device__ __forceinline__ Packet<Out, kRun> quantize_run(const Run& values, const Divider& divider) {
  Run quotients;
  divider.divide(values, quotients);
  if constexpr (is_fp8(Out)) {
#pragma unroll
    for (int i = 0; i < kRun; ++i) quotients[i] = keep_non_finite(quotients[i], values[i]);
  }
  return Packet<Out, kRun>::of(quotients);
}

/// Stores the first `count` of them.
template <DType Out>
__device__ __forceinline__ void store_run(const Run& values, const Divider& divider, char* to, std::int64_t stride,
                                          int count) {
  quantize_run<Out>(values, divider).store(to, stride, count);
}

}  // namespace gemm8::detail::cuda

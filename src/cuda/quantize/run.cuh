// What a thread of a quantisation kernel does with its run of eight elements.
#pragma once

#include "core/packet.h"
#include "core/problem.h"
#include "cuda/common/amax.cuh"
#include "cuda/common/odd_runs.cuh"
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

/// Over each `Lanes` neighbouring lanes.
template <int Lanes = 32>
__device__ __forceinline__ float warp_sum(float value) {
#pragma unroll
  for (int distance = Lanes / 2; distance > 0; distance /= 2) value += __shfl_xor_sync(~0U, value, distance);
  return value;
}

/// Across the half warp that holds a group. The whole warp calls it.
__device__ __forceinline__ float group_max(float magnitude) {
#pragma unroll
  for (int distance = kRunsInGroup / 2; distance > 0; distance /= 2)
    magnitude = fmaxf(magnitude, __shfl_xor_sync(~0U, magnitude, distance));
  return magnitude;
}

/// A layer norm without its weight and bias. The variance is summed about a first estimate of the mean, since the mean
/// of the squares would cancel for values far from zero. The same pass finds what that estimate missed.
struct Centring {
  __device__ static void add_to(float2& moments, float value, float estimate) {
    const float deviation = value - estimate;
    moments.x += deviation, moments.y += deviation * deviation;
  }
  __device__ static Centring of(float estimate, float2 moments, int count, float eps) {
    const float missed = moments.x / count, variance = moments.y / count - missed * missed;
    return {estimate, missed, rsqrtf((variance < 0 ? 0 : variance) + eps)};
  }
  __device__ float operator()(float value) const { return (value - estimate - missed) * inverse_deviation; }

  float estimate, missed, inverse_deviation;
};

/// Correctly rounded division by one scale, at three operations an element.
class alignas(8) Divider {
 public:
  Divider() = default;
  __device__ explicit Divider(float scale) : scale_(scale), reciprocal_(0) {
    // Within this range, no step below overflows or underflows where it would matter.
    if (!(scale >= 0x1p-60F && scale <= 0x1p60F)) return;
    const float estimate = ptx::reciprocal_approx(scale);
    reciprocal_ = fmaf(estimate, fmaf(-scale, estimate, 1), estimate);
  }

  /// values / scale. `Bounded` promises that the scale was computed from these values, so that no finite quotient is
  /// huge.
  template <DType Out, bool Bounded = false>
  __device__ __forceinline__ Packet<Out, kRun> quantize(const Run& values) const {
    static_assert(!Bounded || is_fp8(Out), "int8 saturates an infinity, which the quick way turns into NaN");
    Run quotients;
    float top = 0;
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      // The remainder is exact and corrects the estimate, as in the compiler's own division.
      const float estimate = __fmul_rn(values[i], reciprocal_);
      quotients[i] = fmaf(-fmaf(estimate, scale_, -values[i]), reciprocal_, estimate);
      if (!Bounded) top = fmaxf(top, fabsf(estimate));
    }
    if (reciprocal_ == 0 || top > 0x1p60F) return quantize_slowly<Out>(Packet<DType::fp32, kRun>::of(values), scale_);
    return Packet<Out, kRun>::of(quotients);
  }

 private:
  template <DType Out>
  __device__ __noinline__ static Packet<Out, kRun> quantize_slowly(Packet<DType::fp32, kRun> packet, float scale) {
    Run values;
    packet.widen(values);
#pragma unroll
    for (float& value : values) value = is_fp8(Out) ? keep_non_finite(value / scale, value) : value / scale;
    return Packet<Out, kRun>::of(values);
  }

  float scale_, reciprocal_;  // a reciprocal of 0 asks for the slow way
};

}  // namespace gemm8::detail::cuda

// exp and erfc at fp32's precision. The C library's are calls, which would keep a CPU's loop from vectorising.
#pragma once

#include "core/formats.h"

namespace gemm8::detail {

/// Highest power first.
template <class... Rest>
GEMM8_INLINE float polynomial(float x, float leading, Rest... rest) {
  ((leading = leading * x + rest), ...);
  return leading;
}

GEMM8_INLINE float exponential(float x) {
#ifdef __CUDA_ARCH__
  return expf(x);
#else
  // x = n ln 2 + r. Adding 1.5 * 2^23 rounds n, and leaves it in the low bits.
  constexpr float kRounder = 0x1.8p23F;
  const float shifted = x * 1.44269504F + kRounder, n = shifted - kRounder;
  const float r = x - n * 0.693359375F + n * 2.12194440e-4F;
  const float power = bits_as<float>((bits_as<std::uint32_t>(shifted) + 127) << 23);
  const float value = power * polynomial(r, 1 / 5040.F, 1 / 720.F, 1 / 120.F, 1 / 24.F, 1 / 6.F, 0.5F, 1.F, 1.F);
  return x < -87 ? 0 : x > 88 ? INFINITY : value;
#endif
}

GEMM8_INLINE float complementary_erf(float x) {
#ifdef __CUDA_ARCH__
  return erfcf(x);
#else
  // With t = 1 / (1 + |x| / 2), ln(erfc(|x|) / t) + x^2 is smooth. This fit is within 6e-8 until erfc underflows.
  const float t = 1 / (1 + 0.5F * fabsf(x));
  const float fit = polynomial(t - 0.5F, 0.148789396F, -0.0322887242F, -0.262097054F, 0.108985541F, 0.279241924F,
                               -0.157664417F, -0.37505748F, 0.189366301F, 1.34528539F, -0.671794062F);
  const float tail = t * exponential(fit - x * x);
  return x < 0 ? 2 - tail : tail;
#endif
}

}  // namespace gemm8::detail

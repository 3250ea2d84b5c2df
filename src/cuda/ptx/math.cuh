// Arithmetic that the compiler would not choose.
#pragma once

namespace gemm8::detail::ptx {

/// Relative error 2^-11; exactly +-1 for large arguments.
__device__ __forceinline__ float tanh_approx(float x) {
  float y;
  asm("tanh.approx.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

/// Within one unit in the last place, for normal numbers.
__device__ __forceinline__ float reciprocal_approx(float x) {
  float y;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

/// (x & mask) | bits in one instruction. Given two constants, the compiler takes two.
__device__ __forceinline__ unsigned mask_and_set(unsigned x, unsigned mask, unsigned bits) {
  unsigned y;
  asm("lop3.b32 %0, %1, %2, %3, 0xEA;" : "=r"(y) : "r"(x), "r"(mask), "r"(bits));
  return y;
}

/// A product that stays in its branch. Left alone, the compiler computes every case of a switch and then selects.
__device__ __forceinline__ float multiply_in_place(float x, float y) {
  float product;
  asm volatile("mul.f32 %0, %1, %2;" : "=f"(product) : "f"(x), "f"(y));
  return product;
}

}  // namespace gemm8::detail::ptx

// Arithmetic that the compiler would not choose.
#pragma once

namespace gemm8::detail::ptx {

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

/// A word's low and high 16 bits. An instruction that takes 16 then reads the high ones without a shift.
__device__ __forceinline__ ushort2 halves_of(unsigned word) {
  ushort2 halves;
  asm("mov.b32 {%0, %1}, %2;" : "=h"(halves.x), "=h"(halves.y) : "r"(word));
  return halves;
}

/// A product that stays in its branch. Left alone, the compiler computes every case of a switch and then selects.
__device__ __forceinline__ float multiply_in_place(float x, float y) {
  float product;
  asm volatile("mul.f32 %0, %1, %2;" : "=f"(product) : "f"(x), "f"(y));
  return product;
}

}  // namespace gemm8::detail::ptx

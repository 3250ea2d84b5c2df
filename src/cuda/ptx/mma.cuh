// The warp matrix product of Ampere and later: d[16, 8] += a[16, 16] x b[8, 16]^T on 16-bit values.
#pragma once

#include "core/formats.h"

namespace gemm8::detail::ptx {

#define GEMM8_MMA(type)                                                      \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                       \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))

/// With g = lane / 4 and t = lane % 4: d[i] is at (g + 8 * (i / 2), 2t + i % 2); a[i] is the pair at
/// (g + 8 * (i % 2), 2t + 8 * (i / 2)); b[i] is the pair at (g, 2t + 8i).
template <DType Type>
__device__ __forceinline__ void mma(float (&d)[4], const std::uint32_t (&a)[4], const std::uint32_t (&b)[2]) {
  if constexpr (Type == DType::bf16)
    GEMM8_MMA("bf16");
  else
    GEMM8_MMA("f16");
}

#undef GEMM8_MMA

/// The same for int8, with four values in each register and so 32 of K.
__device__ __forceinline__ void mma(int (&d)[4], const std::uint32_t (&a)[4], const std::uint32_t (&b)[2]) {
  asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+r"(d[0]), "+r"(d[1]), "+r"(d[2]), "+r"(d[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}

}  // namespace gemm8::detail::ptx

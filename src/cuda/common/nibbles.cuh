// Exact conversion of 4-bit codes to what tensor cores take. Word t of a chunk (see `Groups` in view.h) becomes four
// pairs of 16-bit values. Pair i holds elements 8i + 2t and 8i + 2t + 1, which is where mma.sync and wgmma expect them
// in lane t of a quad: pairs 0 and 1 are one row's share of the chunk's first 16 elements, and 2 and 3 of its last.
#pragma once

#include "core/formats.h"
#include "cuda/ptx/math.cuh"

namespace gemm8::detail {

constexpr std::uint32_t kBothHalves = 0x00010001, kAllBytes = 0x01010101;

template <DType Type>
using PairOf = std::conditional_t<Type == DType::bf16, __nv_bfloat162, __half2>;

template <DType Type>
__device__ __forceinline__ std::uint32_t multiply_pairs(std::uint32_t x, std::uint32_t y) {
  return bits_as<std::uint32_t>(__hmul2(bits_as<PairOf<Type>>(x), bits_as<PairOf<Type>>(y)));
}

/// Gives code - zero. `zeros` is the zero point times kBothHalves. From 128 on bf16 counts in ones, as fp16 does from
/// 1024, so a code needs only that exponent above it. fp16 has room for a second nibble, which counts in ones from 64.
template <DType To>
__device__ __forceinline__ void widen_integers(std::uint32_t word, std::uint32_t zeros, std::uint32_t (&pairs)[4]) {
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int place = To == DType::fp16 ? i % 2 * 4 : 0;
    const std::uint32_t base = (To == DType::bf16 ? 0x4300 : place == 0 ? 0x6400 : 0x5400) * kBothHalves;
    const std::uint32_t raised = ptx::mask_and_set(word >> (4 * i - place), 15 * kBothHalves << place, base);
    pairs[i] =
        bits_as<std::uint32_t>(__hsub2(bits_as<PairOf<To>>(raised), bits_as<PairOf<To>>(base + (zeros << place))));
  }
}

/// e2m1's fields go to the low end of the exponent and the top of the mantissa, where its subnormal is one too. A
/// product then makes up for the larger bias.
template <DType To>
__device__ __forceinline__ void widen_e2m1(std::uint32_t word, std::uint32_t (&pairs)[4]) {
  constexpr int kPlace = To == DType::bf16 ? 6 : 9;
  constexpr std::uint32_t kBias = (To == DType::bf16 ? 0x7E80 : 0x7400) * kBothHalves;  // 2^126 and 2^14
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const std::uint32_t fields = 4 * i <= kPlace ? word << (kPlace - 4 * i) : word >> (4 * i - kPlace);
    const std::uint32_t signs = word << (12 - 4 * i) & 0x8000 * kBothHalves;
    pairs[i] = multiply_pairs<To>(ptx::mask_and_set(fields, 7 * kBothHalves << kPlace, signs), kBias);
  }
}

/// e4m3 counts evenly from 0 to 15 of this, through its subnormals and its first exponent.
constexpr float kE4m3Unit = 1.F / 512;

/// Gives (code - zero) * kE4m3Unit in e4m3, for the low nibble of each byte. `zeros` is the zero point times kAllBytes.
__device__ __forceinline__ std::uint32_t integers_to_e4m3(std::uint32_t bytes, std::uint32_t zeros) {
  const std::uint32_t codes = bytes & 15 * kAllBytes, signs = (zeros + 0x7F * kAllBytes) - codes;
  return ptx::mask_and_set(signs, 0x80 * kAllBytes, __vabsdiffu4(codes, zeros));
}

}  // namespace gemm8::detail

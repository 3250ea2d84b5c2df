// A kernel's parameters start cold in the constant cache, and its code would miss on them one after another.
#pragma once

namespace gemm8::detail {

/// Lets `Warps` warps that have nothing to do yet take all the misses at once. Pass the result to `ptx::keep`.
template <int Warps, int FirstByte = 0, class Parameters>
__device__ __forceinline__ int touch_parameters(const Parameters& parameters, int warp) {
  constexpr int kLine = 64, kLines = sizeof(Parameters) / kLine;
  int mixed = 0;
#pragma unroll
  for (int line = FirstByte / kLine; line < kLines; line += Warps)
    mixed ^= reinterpret_cast<const int*>(&parameters)[min(line + warp, kLines - 1) * kLine / 4];
  return mixed;
}

}  // namespace gemm8::detail

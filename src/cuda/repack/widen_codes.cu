// Rows of 4-bit codes into e4m3 or 16 bits, at the speed of memory. The lanes that share a chunk each read all of it
// and write 16 bytes, so that a warp writes 512 neighbouring bytes of each of four rows.
#include "core/four_bits.h"
#include "cuda/common/nibbles.cuh"
#include "cuda/common/runtime.h"
#include "cuda/repack/patches.cuh"
#include "plan/backends.h"

namespace gemm8::detail::cuda {
namespace {

constexpr int kThreads = 256, kWarpRows = 4, kPatchRows = kWarpRows * kThreads / 32, kLaneBytes = 16;

struct Job {
  Patches patches;
  Copy copy;
  Matrix scales;
};

/// A lane's values. The lowest nibbles of each half of `words` are its first eight.
template <DType To>
__device__ __forceinline__ uint4 widened(const std::uint32_t (&words)[4], DType from, std::uint32_t zero, float scale) {
  std::uint32_t values[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if constexpr (To == DType::e4m3) {
      const std::uint32_t codes = __byte_perm(words[i % 2 * 2], words[i % 2 * 2 + 1], 0x6420) >> i / 2 * 4;
      values[i] = integers_to_e4m3(codes, zero * kAllBytes);
    } else {
      std::uint32_t pairs[4];
      if (from == DType::e2m1)
        widen_e2m1<To>(words[i], pairs);
      else
        widen_integers<To>(words[i], zero * kBothHalves, pairs);
      values[i] = from == DType::e2m1 ? multiply_pairs<To>(pairs[0], encode_pair<To>(scale, scale)) : pairs[0];
    }
  }
  return {values[0], values[1], values[2], values[3]};
}

template <DType To>
__global__ void __launch_bounds__(kThreads) widen_rows(const __grid_constant__ Job job) {
  const Copy& copy = job.copy;
  job.patches.for_each([&](int, int first_row, int first_col) {
    const int across = threadIdx.x % 32 * (kLaneBytes / size_of(To)), down = threadIdx.x / 32 * kWarpRows;
    if (across >= copy.k - first_col) return;
    const int col = first_col + across, group = col >> copy.groups.shift;
    const auto row_at = [&](int i) { return first_row + min(down + i, copy.m - 1 - first_row); };
    uint4 chunks[kWarpRows];
    float scales[kWarpRows]{};
    std::uint32_t zeros[kWarpRows];
#pragma unroll
    for (int i = 0; i < kWarpRows; ++i) {
      const char* chunk = copy.from.data + row_at(i) * copy.from.row_stride + col / kChunkCodes * kChunkBytes;
      chunks[i] = *reinterpret_cast<const uint4*>(chunk);
      const Matrix& grid = copy.groups.zeros;
      zeros[i] = grid.present ? grid.data[row_at(i) * grid.row_stride + group * grid.col_stride] : kSymmetricZero;
    }
    const bool reports_scale = job.scales.present && col == 0;
    if (reports_scale || !job.scales.present) {
      with_group_scale_type(copy.groups.scales.dtype, [&](auto type) {
        constexpr DType kType = decltype(type)::value;
        const Matrix& grid = copy.groups.scales;
#pragma unroll
        for (int i = 0; i < kWarpRows; ++i)
          scales[i] = decode<kType>(
              reinterpret_cast<const Bits<kType>*>(grid.data)[row_at(i) * grid.row_stride + group * grid.col_stride]);
      });
    }
#pragma unroll
    for (int i = 0; i < kWarpRows; ++i) {
      const int shift = col % kChunkCodes / 2;
      const std::uint32_t words[]{chunks[i].x >> shift, chunks[i].y >> shift, chunks[i].z >> shift,
                                  chunks[i].w >> shift};
      *reinterpret_cast<uint4*>(copy.to.data + row_at(i) * copy.to.row_stride * size_of(To) +
                                std::int64_t{col} * size_of(To)) =
          widened<To>(words, copy.from.dtype, zeros[i], scales[i]);
    }
    if (!reports_scale) return;
#pragma unroll
    for (int i = 0; i < kWarpRows; ++i)
      reinterpret_cast<float*>(job.scales.data)[row_at(i)] =
          scales[i] * copy.scale.at(Batch{}, 0, row_at(i)) / (To == DType::e4m3 ? kE4m3Unit : 1);
  });
}

}  // namespace

void widen_codes(const Copy& copy, const Matrix& scales, const Context& context) {
  const Job job{Patches(copy, kPatchRows, 32 * kLaneBytes / size_of(copy.to.dtype)), copy, scales};
  const auto kernel = copy.to.dtype == DType::e4m3   ? widen_rows<DType::e4m3>
                      : copy.to.dtype == DType::bf16 ? widen_rows<DType::bf16>
                                                     : widen_rows<DType::fp16>;
  launch_kernel(reinterpret_cast<const void*>(kernel), {.blocks = blocks_for(job.patches.count), .threads = kThreads},
                &job, context);
}

}  // namespace gemm8::detail::cuda

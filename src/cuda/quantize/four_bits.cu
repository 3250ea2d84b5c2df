// Weights into and out of 4 bits. A thread takes a whole group on the way in, since a weight is rounded only once.
#include "core/packing.h"
#include "cuda/common/runtime.h"
#include "cuda/ptx/dependent_launch.cuh"
#include "plan/backends.h"

namespace gemm8::detail::cuda {
namespace {

constexpr int kThreads = 128;
constexpr int kShares = 512;  // of a matrix, each with a warp that finds its largest magnitude

/// Calls `body(item)` for this thread's share of `count` items.
template <class Body>
__device__ __forceinline__ void for_each_item(std::int64_t count, Body&& body) {
  ptx::wait_for_previous_kernel();
  for (std::int64_t item = std::int64_t{blockIdx.x} * kThreads + threadIdx.x; item < count;
       item += std::int64_t{gridDim.x} * kThreads)
    body(item);
}

__device__ float warp_max(float value) {
  return __uint_as_float(__reduce_max_sync(~0U, __float_as_uint(value)));  // magnitudes order as their bits do
}

struct Job {
  Packing packing;
  float* maxima;  // [batch entry][share]
};

__global__ void __launch_bounds__(kThreads) find_maxima(const __grid_constant__ Job job) {
  const Packing& packing = job.packing;
  for_each_item(std::int64_t{packing.batch.count} * kShares * 32, [&](std::int64_t item) {
    float amax = 0;
    for (std::int64_t row = item / 32 % kShares; row < packing.m; row += kShares)
      for (std::int64_t k = item % 32 * kHalfChunk; k < packing.k; k += 32 * kHalfChunk) {
        float values[kHalfChunk];
        load_half_chunk(packing, item / 32 / kShares, row, k, values);
#pragma unroll
        for (const float value : values) amax = fmaxf(amax, finite_magnitude(value));
      }
    amax = warp_max(amax);
    if (item % 32 == 0) job.maxima[item / 32] = amax;
  });
}

__global__ void __launch_bounds__(kThreads) write_matrix_scales(const __grid_constant__ Job job) {
  const Packing& packing = job.packing;
  for_each_item(std::int64_t{packing.batch.count} * 32, [&](std::int64_t item) {
    float amax = 0;
    for (int share = item % 32; share < kShares; share += 32)
      amax = fmaxf(amax, job.maxima[item / 32 * kShares + share]);
    amax = warp_max(amax);
    if (item % 32 == 0)
      *reinterpret_cast<float*>(packing.scale.address(packing.batch, item / 32)) = matrix_scale_for(amax);
  });
}

GEMM8_INLINE std::int64_t groups_in(const Packing& packing) {
  return std::int64_t{packing.batch.count} * packing.m * packing.groups.count(packing.k);
}

__global__ void __launch_bounds__(kThreads) pack_groups(const __grid_constant__ Job job) {
  const Packing& packing = job.packing;
  const int groups = packing.groups.count(packing.k);
  for_each_item(groups_in(packing), [&](std::int64_t item) {
    const unsigned index = item / groups / packing.m;
    const float matrix_scale =
        packing.scale.present ? *reinterpret_cast<const float*>(packing.scale.address(packing.batch, index)) : 1;
    pack_group(packing, index, item / groups % packing.m, item % groups, matrix_scale);
  });
}

GEMM8_INLINE std::int64_t half_chunks_in(const Copy& copy) {
  return std::int64_t{copy.batch.count} * copy.m * ceil_div(copy.k, kHalfChunk);
}

__global__ void __launch_bounds__(kThreads) restore_values(const __grid_constant__ Copy copy) {
  const int across = ceil_div(copy.k, kHalfChunk);
  for_each_item(half_chunks_in(copy), [&](std::int64_t item) {
    restore_half_chunk(copy, item / across / copy.m, item / across % copy.m, item % across * kHalfChunk);
  });
}

template <class Parameter>
void start(void (*kernel)(Parameter), std::int64_t items, const Parameter& parameter, const Context& context) {
  if (items == 0) return;
  launch_kernel(reinterpret_cast<const void*>(kernel),
                {.blocks = blocks_for(ceil_div(items, kThreads)), .threads = kThreads}, &parameter, context);
}

}  // namespace

std::size_t scratch_bytes(const Packing& packing) {
  return packing.scale.present ? sizeof(float) * kShares * packing.batch.count : 0;
}

void launch(const Packing& packing, const Context& context) {
  const Job job{packing, static_cast<float*>(context.scratch)};
  if (packing.scale.present) {
    start(find_maxima, std::int64_t{packing.batch.count} * kShares * 32, job, context);
    start(write_matrix_scales, std::int64_t{packing.batch.count} * 32, job, context);
  }
  start(pack_groups, groups_in(packing), job, context);
}

void restore(const Copy& copy, const Context& context) { start(restore_values, half_chunks_in(copy), copy, context); }

}  // namespace gemm8::detail::cuda

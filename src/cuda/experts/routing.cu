// The two ends of a mixture of experts: sorting tokens by expert, and adding up what the experts made of them.
#include <algorithm>

#include "core/routing.h"
#include "cuda/experts/scan.cuh"
#include "cuda/ptx/dependent_launch.cuh"
#include "cuda/runtime.h"
#include "plan/backends.h"

namespace gemm8::detail::cuda {
namespace {

constexpr int kSortThreads = kMaxExperts, kRankingWarps = 8;

struct SortJob {
  int share_shift;  // a ranking warp places 2^this choices
  Sorting sorting;
};

/// One warp copies a token's row, and its scales, to a slot.
__device__ __forceinline__ void copy_token(const Sorting& sorting, int token, int slot) {
  using Bytes = Packet<DType::int8, 16>;
  constexpr int kAtOnce = 4;
  const int lane = threadIdx.x % 32;
  const std::int64_t bytes = std::int64_t{sorting.k} * size_of(sorting.x.dtype);
  const char* from = sorting.x.address({}, 0, token);
  char* to = sorting.sorted.address({}, 0, slot);
  const auto scale_at = [&](const Matrix& scales, int row, int group) {
    return reinterpret_cast<float*>(scales.address({}, 0, row, group));
  };
  const float first_scale = lane < sorting.scale_groups ? *scale_at(sorting.scale, token, lane) : 0;
  std::int64_t copied = 0;
  if (sorting.x.col_stride == 1 && sorting.sorted.col_stride == 1 && Bytes::is_vector(from, 1, 16) &&
      Bytes::is_vector(to, 1, 16)) {
    const std::int64_t vectors = bytes / 16;
    for (std::int64_t first = lane; first < vectors; first += 32 * kAtOnce) {
      Bytes loaded[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i)
        if (first + 32 * i < vectors) loaded[i] = reinterpret_cast<const Bytes*>(from)[first + 32 * i];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i)
        if (first + 32 * i < vectors) reinterpret_cast<Bytes*>(to)[first + 32 * i] = loaded[i];
    }
    copied = vectors * 16 / size_of(sorting.x.dtype);
  }
  for (std::int64_t col = copied + lane; col < sorting.k; col += 32)
    with_type(sorting.x.dtype, [&](auto type) {
      using Element = Bits<decltype(type)::value>;
      reinterpret_cast<Element*>(to)[col * sorting.sorted.col_stride] =
          reinterpret_cast<const Element*>(from)[col * sorting.x.col_stride];
    });
  for (int group = lane; group < sorting.scale_groups; group += 32)
    *scale_at(sorting.sorted_scale, slot, group) = group == lane ? first_scale : *scale_at(sorting.scale, token, group);
}

/// A stable counting sort. Each block counts every choice, which spares it a barrier with the others, and then places
/// and copies its own share.
__global__ void __launch_bounds__(kSortThreads) sort_by_expert(const __grid_constant__ SortJob job) {
  // For each expert: the choices before this block's, those of each ranking warp, and those after.
  __shared__ int counts[kRankingWarps + 2][kMaxExperts];
  const Sorting& sorting = job.sorting;
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, expert = threadIdx.x, all = sorting.m * sorting.top_k;
  const auto share_start = [&](int share) {
    return static_cast<int>(
        min((std::int64_t{blockIdx.x} * kRankingWarps + share) << job.share_shift, std::int64_t{all}));
  };
  const int first = share_start(0);
  for (auto& row : counts) row[expert] = 0;
  ptx::let_next_kernel_start();
  ptx::wait_for_previous_kernel();
  __syncthreads();

  constexpr int kAtOnce = 8;
  for (std::int64_t start = threadIdx.x; start < all; start += kAtOnce * kSortThreads) {
    int chosen[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i)
      chosen[i] = start + i * kSortThreads < all ? sorting.expert_of(start + i * kSortThreads) : -1;
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const int share = static_cast<int>(start + i * kSortThreads - first) >> job.share_shift;
      if (chosen[i] >= 0) atomicAdd(&counts[1 + max(-1, min(share, kRankingWarps))][chosen[i]], 1);
    }
  }
  __syncthreads();

  int total = 0, unused;
  for (const auto& row : counts) total += row[expert];
  const int end = scan_block(total, unused, [](int x, int y) { return x + y; });
  if (blockIdx.x == 0 && expert < sorting.experts) int32_at(sorting.offsets, 0, expert) = end;
  int next = end - total;
  for (auto& row : counts) {
    const int count = row[expert];
    row[expert] = next;
    next += count;
  }
  __syncthreads();

  for (std::int64_t start = share_start(warp); warp < kRankingWarps && start < share_start(warp + 1); start += 32) {
    const bool live = start + lane < share_start(warp + 1);
    const int chosen = live ? sorting.expert_of(start + lane) : -1;
    const unsigned alike = __match_any_sync(~0U, chosen);
    int& free_slot = counts[1 + warp][max(chosen, 0)];
    const int slot = chosen < 0 ? -1 : free_slot + __popc(alike & ((1U << lane) - 1));
    __syncwarp();
    if (chosen >= 0 && alike >> lane == 1) free_slot = slot + 1;
    __syncwarp();
    if (live) sorting.slot_of(start + lane) = slot;
  }
  __syncthreads();

  for (std::int64_t choice = std::int64_t{first} + warp; choice < share_start(kRankingWarps);
       choice += kSortThreads / 32)
    if (const int slot = sorting.slot_of(choice); slot >= 0)
      copy_token(sorting, static_cast<int>(choice) / sorting.top_k, slot);
}

constexpr int kSumThreads = 128, kRun = 8;

template <DType Type>
__global__ void __launch_bounds__(kSumThreads) sum_experts(const __grid_constant__ Mixing mixing) {
  const int across = ceil_div(mixing.k, kSumThreads * kRun);
  ptx::let_next_kernel_start();
  ptx::wait_for_previous_kernel();
  for (std::int64_t index = blockIdx.x; index < std::int64_t{mixing.m} * across; index += gridDim.x) {
    const std::int64_t token = index / across, col = ((index - token * across) * kSumThreads + threadIdx.x) * kRun;
    if (col < mixing.k) mixing.write_run<Type, kRun>(token, col);
  }
}

}  // namespace

void launch(const Sorting& sorting, const Context& context) {
  const int choices = sorting.m * sorting.top_k;
  SortJob job{1, sorting};
  const auto blocks = [&] { return ceil_div<std::int64_t>(choices, std::int64_t{kRankingWarps} << job.share_shift); };
  while (blocks() > context.device.multiprocessors) ++job.share_shift;
  launch_kernel(reinterpret_cast<const void*>(sort_by_expert),
                {.blocks = blocks_for(std::max<std::int64_t>(blocks(), 1)), .threads = kSortThreads}, &job, context);
}

void launch(const Mixing& mixing, const Context& context) {
  const std::int64_t blocks = std::int64_t{mixing.m} * ceil_div(mixing.k, kSumThreads * kRun);
  if (blocks == 0) return;
  with_wide_type(mixing.sorted.dtype, [&](auto type) {
    launch_kernel(reinterpret_cast<const void*>(sum_experts<decltype(type)::value>),
                  {.blocks = blocks_for(blocks), .threads = kSumThreads}, &mixing, context);
  });
}

}  // namespace gemm8::detail::cuda

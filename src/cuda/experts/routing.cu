// The two ends of a mixture of experts: sorting tokens by expert, and adding up what the experts made of them.
#include <algorithm>
#include <cub/block/block_scan.cuh>

#include "core/routing.h"
#include "cuda/common/odd_runs.cuh"
#include "cuda/common/runtime.h"
#include "cuda/experts/work_list.h"
#include "cuda/ptx/dependent_launch.cuh"
#include "plan/backends.h"

namespace gemm8::detail::cuda {
namespace {

constexpr int kSortThreads = kMaxExperts, kRankingWarps = 8;

struct SortJob {
  int share_shift;  // a ranking warp places 2^this choices
  bool aligned;
  int listed_rows;  // see `Context`
  WorkList list;
  Sorting sorting;
};

/// One warp copies a token's row, and its scales, to the slots of its choices from `first` to `end`. It reads them
/// once.
__device__ __forceinline__ void copy_token(const SortJob& job, int token, int first, int end) {
  using Bytes = Packet<DType::int8, 16>;
  constexpr int kAtOnce = 4;
  const Sorting& sorting = job.sorting;
  const int lane = threadIdx.x % 32, size = size_of(sorting.x.dtype);
  const char* from = sorting.x.address({}, 0, token);
  const auto for_each_slot = [&](auto body) {
    for (int choice = first; choice < end; ++choice)
      if (const int slot = int32_at(sorting.slots, token, choice); slot >= 0) body(slot);
  };
  const int vectors = job.aligned ? std::int64_t{sorting.k} * size / 16 : 0;
  for (int start = lane; start < vectors; start += 32 * kAtOnce) {
    Bytes loaded[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i)
      if (start + 32 * i < vectors) loaded[i] = reinterpret_cast<const Bytes*>(from)[start + 32 * i];
    for_each_slot([&](int slot) {
      Bytes* to = reinterpret_cast<Bytes*>(sorting.sorted.address({}, 0, slot)) + start;
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i)
        if (start + 32 * i < vectors) to[32 * i] = loaded[i];
    });
  }
  const auto copy_elements = [&](auto element, const Matrix& source, const Matrix& target, std::int64_t begin,
                                 int count) {
    using Element = decltype(element);
    for (std::int64_t col = begin + lane; col < count; col += 32) {
      element = *reinterpret_cast<const Element*>(source.address({}, 0, token, col));
      for_each_slot([&](int slot) { *reinterpret_cast<Element*>(target.address({}, 0, slot, col)) = element; });
    }
  };
  copy_elements(0.F, sorting.scale, sorting.sorted_scale, 0, sorting.scale_groups);
  with_type_among<DType::int8, DType::bf16, DType::fp32>(size == 1   ? DType::int8
                                                         : size == 2 ? DType::bf16
                                                                     : DType::fp32,
                                                         [&](auto type) {
                                                           copy_elements(Bits<decltype(type)::value>{}, sorting.x,
                                                                         sorting.sorted,
                                                                         std::int64_t{vectors} * 16 / size, sorting.k);
                                                         });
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

  const auto count_all = [&](auto expert_of) {
    constexpr unsigned kAtOnce = 8;
    for (unsigned start = threadIdx.x; start < all; start += kAtOnce * kSortThreads) {
      int chosen[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i)
        chosen[i] = start + i * kSortThreads < all ? expert_of(start + i * kSortThreads) : -1;
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const int share = static_cast<int>(start + i * kSortThreads - first) >> job.share_shift;
        if (chosen[i] >= 0) atomicAdd(&counts[1 + max(-1, min(share, kRankingWarps))][chosen[i]], 1);
      }
    }
  };
  const Matrix& ids = sorting.expert_ids;
  const bool dense = ids.col_stride == 1 && ids.row_stride == sorting.top_k;  // as routers leave them
  if (dense && ids.dtype == DType::int32)
    count_all([&](unsigned choice) { return sorting.checked(reinterpret_cast<const int*>(ids.data)[choice]); });
  else if (dense)
    count_all(
        [&](unsigned choice) { return sorting.checked(reinterpret_cast<const std::int64_t*>(ids.data)[choice]); });
  else
    count_all([&](unsigned choice) { return sorting.expert_of(choice); });
  __syncthreads();

  using Scan = cub::BlockScan<int, kSortThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ Scan::TempStorage for_scan, for_list;
  int total = 0, end;
  for (const auto& row : counts) total += row[expert];
  Scan(for_scan).InclusiveSum(total, end);
  if (blockIdx.x == 0 && expert < sorting.experts) int32_at(sorting.offsets, 0, expert) = end;
  if (const int rows = job.listed_rows; rows > 0 && blockIdx.x == gridDim.x - 1) {
    const int own = ceil_div(total, rows);
    int before, listed;
    Scan(for_list).ExclusiveSum(own, before, listed);
    for (int i = 0; i < own; ++i) job.list[before + i] = {expert, end - total + i * rows, end};
    if (threadIdx.x == 0) job.list.count() = listed;
  }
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
    if (live) sorting.place(start + lane, slot);
  }
  if (sorting.tokens.present) return;
  __syncthreads();

  const int last = share_start(kRankingWarps), top_k = sorting.top_k;
  if (first == last) return;
  for (int token = first / top_k + warp; token <= (last - 1) / top_k; token += kSortThreads / 32)
    copy_token(job, token, max(first - token * top_k, 0), min(last - token * top_k, top_k));
}

constexpr int kSumThreads = 128, kRun = 8;

struct SumJob {
  unsigned across;  // blocks for each token
  bool aligned;
  Mixing mixing;
};

template <DType Type>
__global__ void __launch_bounds__(kSumThreads, 8) sum_experts(const __grid_constant__ SumJob job) {
  constexpr int kAtOnce = Type == DType::fp32 ? 4 : 8;  // choices whose loads are in flight together
  using Run = Packet<Type, kRun>;
  const Mixing& mixing = job.mixing;
  const unsigned token = blockIdx.x / job.across;
  const std::int64_t col = (std::int64_t{blockIdx.x - token * job.across} * kSumThreads + threadIdx.x) * kRun;
  const int count = mixing.k - col;
  const char* column = mixing.sorted.address({}, 0, 0, col);
  const std::int64_t pitch = mixing.sorted.row_stride * size_of(Type);
  ptx::let_next_kernel_start();
  ptx::wait_for_previous_kernel();

  float sums[kRun]{};
  if (mixing.addend.present)
    with_unquantized_type(mixing.addend.dtype, [&](auto type) {
      load_run<decltype(type)::value, kRun>(mixing.addend.address({}, 0, token, col), mixing.addend.col_stride, count)
          .widen(sums);
    });
#pragma unroll 1
  for (std::int64_t first = 0; first < mixing.top_k; first += kAtOnce) {
    const Mixing::Choice own = mixing.choice(token, first + threadIdx.x % kAtOnce);
    int rows[kAtOnce];
    Run runs[kAtOnce]{};
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) rows[i] = __shfl_sync(~0U, own.row, i);
    if (job.aligned && count >= kRun) {
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i)
        if (rows[i] >= 0) runs[i] = *reinterpret_cast<const Run*>(column + rows[i] * pitch);
    } else {
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i)
        runs[i] = load_odd_run<Type, kRun>(column + rows[i] * pitch, mixing.sorted.col_stride, rows[i] < 0 ? 0 : count);
    }
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const float weight = __shfl_sync(~0U, own.weight, i);
#pragma unroll
      for (int j = 0; j < kRun; ++j) sums[j] += weight * decode<Type>(runs[i].bits(j));
    }
  }
  with_unquantized_type(mixing.out.dtype, [&](auto type) {
    store_run(Packet<decltype(type)::value, kRun>::of(sums), mixing.out.address({}, 0, token, col),
              mixing.out.col_stride, count);
  });
}

}  // namespace

void launch(const Sorting& sorting, const Context& context) {
  const int choices = sorting.m * sorting.top_k;
  const int vector = 16 / size_of(sorting.x.dtype);
  SortJob job{1,
              has_aligned_runs(sorting.x, vector) && has_aligned_runs(sorting.sorted, vector),
              context.listed_rows,
              {static_cast<Listed*>(context.scratch)},
              sorting};
  const auto blocks = [&] { return ceil_div<std::int64_t>(choices, std::int64_t{kRankingWarps} << job.share_shift); };
  while (blocks() > context.device.multiprocessors) ++job.share_shift;
  launch_kernel(reinterpret_cast<const void*>(sort_by_expert),
                {.blocks = blocks_for(std::max<std::int64_t>(blocks(), 1)), .threads = kSortThreads}, &job, context);
}

void launch(const Mixing& mixing, const Context& context) {
  const SumJob job{static_cast<unsigned>(ceil_div(mixing.k, kSumThreads * kRun)), has_aligned_runs(mixing.sorted, kRun),
                   mixing};
  const std::int64_t blocks = std::int64_t{mixing.m} * job.across;
  if (blocks == 0) return;
  with_unquantized_type(mixing.sorted.dtype, [&](auto type) {
    launch_kernel(reinterpret_cast<const void*>(sum_experts<decltype(type)::value>),
                  {.blocks = blocks_for(blocks), .threads = kSumThreads}, &job, context);
  });
}

}  // namespace gemm8::detail::cuda

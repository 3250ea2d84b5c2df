#include <cub/block/block_scan.cuh>

#include "core/destination.h"
#include "cuda/common/runtime.h"
#include "cuda/experts/work_list.h"
#include "cuda/ptx/dependent_launch.cuh"

namespace gemm8::detail::cuda {
namespace {

constexpr int kThreads = 256, kRun = 8;

struct Job {
  WorkList list;
  int tile_rows;
  Problem problem;
};

/// The blocks share out an entry's rows from `first_row` on.
__device__ void clear_rows(const Problem& problem, int entry, int first_row) {
  for (std::int64_t row = std::int64_t{first_row} + blockIdx.x; row < problem.m; row += gridDim.x)
    for (std::int64_t col = threadIdx.x * kRun; col < problem.n; col += kThreads * kRun)
      clear_run<kRun>(problem, entry, row, col);
}

/// Every block finds the clamped bounds, so as to clear its share of the zeros. The first also writes the list.
__global__ void __launch_bounds__(kThreads) make_work_list(const __grid_constant__ Job job) {
  using Scan = cub::BlockScan<int, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ Scan::TempStorage for_bounds, for_list;
  __shared__ unsigned idle[kThreads / 32];  // a bit for each entry that has nothing to sum
  const Problem& problem = job.problem;
  const int limit = problem.cuts_k() ? problem.k : problem.m;
  ptx::let_next_kernel_start();
  ptx::wait_for_previous_kernel();

  int reached = 0, listed = 0;
  for (std::int64_t first = 0; first < problem.bound_count; first += kThreads) {
    const std::int64_t index = first + threadIdx.x;
    const std::int64_t bound = index < problem.bound_count ? index_at(problem.bounds, 0, index) : 0;
    const int entry = index < problem.bound_count ? problem.entry_of_bound(index) : -1;
    int begin = 0, end = bound < 0 ? 0 : bound > limit ? limit : bound;
    if (problem.cuts_k()) end = ceil_div(end, kGroup);
    if (problem.bounded_by != Bounds::row_counts) {
      int furthest;
      Scan(for_bounds).ExclusiveScan(end, begin, reached, [](int x, int y) { return max(x, y); }, furthest);
      end = max(begin, end), reached = max(reached, furthest);
    }
    if (blockIdx.x == 0) {
      const int own = entry < 0 ? 0 : problem.cuts_k() ? begin < end : ceil_div(end - begin, job.tile_rows);
      int before, all;
      Scan(for_list).ExclusiveSum(own, before, all);
      for (int i = 0; i < own; ++i) job.list[listed + before + i] = {entry, begin + i * job.tile_rows, end};
      listed += all;
    }
    if (problem.cuts_k()) {
      idle[threadIdx.x / 32] = __ballot_sync(~0U, begin == end && entry >= 0);
      __syncthreads();
      for (int word = 0; word < kThreads / 32; ++word)
        for (unsigned bits = idle[word]; bits != 0; bits &= bits - 1)
          clear_rows(problem, first + 32 * word + __ffs(bits) - 1, 0);
    }
    __syncthreads();  // the next round reuses the shared memory
  }
  if (blockIdx.x == 0 && threadIdx.x == 0) job.list.count() = listed;
  if (problem.clears_spare_rows()) clear_rows(problem, 0, reached);
}

}  // namespace

WorkList list_work(const Problem& problem, int tile_rows, const Context& context) {
  if (!problem.bounded()) return {};
  const Job job{{static_cast<Listed*>(context.scratch)}, tile_rows, problem};
  if (context.listed_rows > 0) return job.list;
  const bool clears = problem.clears_spare_rows() || problem.cuts_k();
  const unsigned blocks = clears ? std::min(ceil_div(problem.m, 16), context.device.multiprocessors) : 1;
  launch_kernel(reinterpret_cast<const void*>(make_work_list), {.blocks = blocks, .threads = kThreads}, &job, context);
  return job.list;
}

}  // namespace gemm8::detail::cuda

#include <cub/block/block_scan.cuh>

#include "core/destination.h"
#include "cuda/experts/row_tiles.h"
#include "cuda/ptx/dependent_launch.cuh"
#include "cuda/runtime.h"

namespace gemm8::detail::cuda {
namespace {

constexpr int kThreads = 256, kRun = 8;

struct Job {
  RowTiles list;
  int tile_rows;
  Problem problem;
};

/// Every block finds the last offset, so as to clear its share of the rows after it. The first also writes the list.
__global__ void __launch_bounds__(kThreads) cut_segments(const __grid_constant__ Job job) {
  using Scan = cub::BlockScan<int, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ Scan::TempStorage for_rows, for_tiles;
  const Problem& problem = job.problem;
  ptx::let_next_kernel_start();
  ptx::wait_for_previous_kernel();

  int rows_done = 0, tiles_done = 0;
  for (std::int64_t first = 0; first < problem.batch.count; first += kThreads) {
    const std::int64_t entry = first + threadIdx.x;
    const std::int64_t offset = entry < problem.batch.count ? index_at(problem.offsets, 0, entry) : 0;
    const int clamped = offset < rows_done ? rows_done : offset > problem.m ? problem.m : offset;
    int begin, furthest;
    Scan(for_rows).ExclusiveScan(clamped, begin, rows_done, [](int x, int y) { return max(x, y); }, furthest);
    if (blockIdx.x == 0) {
      const int end = max(begin, clamped), own = ceil_div(end - begin, job.tile_rows);
      int before, tiles;
      Scan(for_tiles).ExclusiveSum(own, before, tiles);
      for (int i = 0; i < own; ++i)
        job.list[tiles_done + before + i] = {static_cast<int>(entry), begin + i * job.tile_rows, end};
      tiles_done += tiles;
    }
    __syncthreads();  // the next round reuses the scans' storage
    rows_done = furthest;
  }
  if (blockIdx.x == 0 && threadIdx.x == 0) job.list.count() = tiles_done;

  for (std::int64_t row = std::int64_t{rows_done} + blockIdx.x; row < problem.m; row += gridDim.x)
    for (std::int64_t col = threadIdx.x * kRun; col < problem.n; col += kThreads * kRun)
      clear_run<kRun>(problem, row, col);
}

}  // namespace

RowTiles list_row_tiles(const Problem& problem, int tile_rows, const Context& context) {
  if (!problem.segmented()) return {};
  const Job job{{static_cast<RowTile*>(context.scratch)}, tile_rows, problem};
  const unsigned blocks = std::min(ceil_div(problem.m, 16), context.device.multiprocessors);
  launch_kernel(reinterpret_cast<const void*>(cut_segments), {.blocks = blocks, .threads = kThreads}, &job, context);
  return job.list;
}

}  // namespace gemm8::detail::cuda

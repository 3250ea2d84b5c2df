// The epilogue as a kernel of its own, for sums that cuBLASLt or the parts of a split K left in memory.
#include "cuda/portable/finish_pass.h"

#include "cuda/portable/tile.cuh"
#include "cuda/ptx/async_copy.cuh"
#include "cuda/ptx/dependent_launch.cuh"

namespace gemm8::detail::portable {
namespace {

constexpr int kThreads = 256, kColumns = 128, kRows = 64;  // the columns are of both projections
constexpr int kRowsOfPart = kRows / kMostParts;

struct Job {
  Tiling tiling;
  StoredSums sums;
};

__global__ void __launch_bounds__(kThreads, 4) finish_pass(const __grid_constant__ Job job) {
  __shared__ alignas(16) std::uint32_t staged[kRows][kColumns];
  const Problem& problem = job.tiling.problem;
  ptx::let_next_kernel_start();
  ptx::wait_for_previous_kernel();
  for (std::int64_t index = blockIdx.x; index < job.tiling.strips(0); index += gridDim.x) {
    const Tile tile(job.tiling, index);
    // The epilogue takes one run at a time, so each thread first asks for all of its own.
    for (int side = 0; side < problem.projections(); ++side)
#pragma unroll 1
      for (int part = 0; part < job.sums.parts; ++part) {
        const std::uint32_t* first = job.sums.at(problem.batch, tile.batch, part, side, tile.row, tile.col);
        for_each_run(tile, [&](int row, int col) {
          ptx::copy_async<sizeof(Run)>(ptx::shared_address(&staged[part * kRowsOfPart + row][side * tile.width + col]),
                                       first + row * job.sums.sides[side].row_stride + col);
        });
      }
    finish_and_store(tile, [&](Run& sums, int row, int side, int col) {
      ptx::wait_for_copies();
      const bool integers = sums_integers(problem);
      to_floats(sums, add_runs(&staged[row][side * tile.width + col], job.sums.parts, kRowsOfPart * kColumns, integers),
                integers);
    });
  }
}

}  // namespace

void launch_finish_pass(const Problem& problem, const StoredSums& sums, const Context& context) {
  const Job job{Tiling::of(problem, sums.parts > 1 ? kRowsOfPart : kRows, kColumns, context), sums};
  cuda::launch_kernel(reinterpret_cast<const void*>(finish_pass), job.tiling.grid(kThreads), &job, context);
}

}  // namespace gemm8::detail::portable

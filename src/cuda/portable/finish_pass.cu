// The epilogue as a kernel of its own, for sums that cuBLASLt left in memory.
#include "cuda/portable/finish_pass.h"

#include "cuda/portable/tile.cuh"
#include "cuda/ptx/async_copy.cuh"
#include "cuda/ptx/dependent_launch.cuh"

namespace gemm8::detail::portable {
namespace {

constexpr int kThreads = 256, kColumns = 128, kRows = 64;  // the columns are of both projections

struct Job {
  Tiling tiling;
  Matrix sums[2];
};

__global__ void __launch_bounds__(kThreads, 4) finish_pass(const __grid_constant__ Job job) {
  __shared__ alignas(16) std::uint32_t staged[kRows][kColumns];
  const Problem& problem = job.tiling.problem;
  ptx::let_next_kernel_start();
  ptx::wait_for_previous_kernel();
  for (std::int64_t index = blockIdx.x; index < job.tiling.strips(0); index += gridDim.x) {
    const Tile tile(job.tiling, index);
    // The epilogue takes one run at a time, so each thread first asks for all of its own.
    for (int side = 0; side < problem.projections(); ++side) {
      const auto* first =
          reinterpret_cast<const std::uint32_t*>(job.sums[side].address(problem.batch, tile.batch, tile.row, tile.col));
      for_each_run(tile, [&](int row, int col) {
        ptx::copy_async<sizeof(Run)>(ptx::shared_address(&staged[row][side * tile.width + col]),
                                     first + row * job.sums[side].row_stride + col);
      });
    }
    finish_and_store(tile, [&](Run& sums, int row, int side, int col) {
      ptx::wait_for_copies();
      add_runs(sums, &staged[row][side * tile.width + col], 1, 0, sums_integers(problem));
    });
  }
}

}  // namespace

void launch_finish_pass(const Problem& problem, const Matrix (&sums)[2], const Context& context) {
  const Job job{Tiling::of(problem, kRows, kColumns, context), {sums[0], sums[1]}};
  cuda::launch_kernel(reinterpret_cast<const void*>(finish_pass), job.tiling.grid(kThreads), &job, context);
}

}  // namespace gemm8::detail::portable

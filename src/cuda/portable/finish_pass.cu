// The epilogue as a kernel of its own, for sums that cuBLASLt left in memory.
#include "cuda/portable/finish_pass.h"

#include "cuda/portable/tile.cuh"
#include "cuda/ptx/dependent_launch.cuh"

namespace gemm8::detail::portable {
namespace {

constexpr int kThreads = 256, kColumns = 128, kRows = 32;

struct Job {
  Tiling tiling;
  Matrix sums[2];
};

__global__ void __launch_bounds__(kThreads, 4) finish_pass(const __grid_constant__ Job job) {
  const Problem& problem = job.tiling.problem;
  ptx::let_next_kernel_start();
  ptx::wait_for_previous_kernel();
  for (std::int64_t index = blockIdx.x; index < job.tiling.strips(0); index += gridDim.x) {
    const Tile tile(job.tiling, index);
    finish_and_store(tile, [&](Run& sums, int row, int side, int col) {
      const char* run = job.sums[side].address(problem.batch, tile.batch, tile.row + row, tile.col + col);
      add_runs(sums, reinterpret_cast<const std::uint32_t*>(run), 1, 0, sums_integers(problem));
    });
  }
}

}  // namespace

void launch_finish_pass(const Problem& problem, const Matrix (&sums)[2], const Context& context) {
  const Job job{Tiling::of(problem, kRows, kColumns * problem.projections(), context), {sums[0], sums[1]}};
  cuda::launch_kernel(reinterpret_cast<const void*>(finish_pass), job.tiling.grid(kThreads), &job, context);
}

}  // namespace gemm8::detail::portable

// Quantises a weight by rows, and finds its columns' maxima in the same read. The backward pass then knows their
// scales, and reads the weight once and not twice. A thread keeps to the same columns, so their maxima stay in its
// registers.
#include "cuda/common/runtime.h"
#include "cuda/ptx/dependent_launch.cuh"
#include "cuda/quantize/patch.cuh"
#include "cuda/quantize/two_way_job.cuh"

namespace gemm8::detail::cuda {
namespace {

template <DType In>
__global__ void __launch_bounds__(Strips::kMostThreads, 2) quantize_strip(const __grid_constant__ TwoWayJob job) {
  using Values = Packet<In, kRun>;
  using Bytes = Packet<DType::e4m3, kRun>;
  constexpr int kRuns = Strips::kBytesEach / sizeof(Values), kLine = 128;
  __shared__ float of_warp[2][Strips::kMostThreads / 32];  // by turns, since a fast warp may be one ahead
  __shared__ Values of_thread[kRuns][Strips::kMostThreads];
  const Cast& cast = job.cast.by_rows;
  const int threads = job.strips.team_threads, teams = job.strips.teams, turns = job.strips.turns;
  const int team = threadIdx.x / threads, own = threadIdx.x - team * threads, lane = threadIdx.x % 32;
  const int entry = blockIdx.x / job.strips.count, runs = cast.k / kRun;
  int row = (blockIdx.x - entry * job.strips.count) * teams * turns + team;
  ptx::let_next_kernel_start();
  ptx::wait_for_previous_kernel();

  Values columns[kRuns]{};
#pragma unroll 1
  for (int turn = 0; turn < turns; ++turn, row += teams) {
    const auto live = [&](int run) { return row < cast.m && own + run * threads < runs; };
    const char* from = address_in(cast.x, entry, row, 0);
    Values held[kRuns];
#pragma unroll
    for (int run = 0; run < kRuns; ++run)
      held[run] = live(run) ? reinterpret_cast<const Values*>(from)[own + run * threads] : Values{};
    // The next row is on its way while this one is reduced and stored.
    if (turn + 1 < turns && row + teams < cast.m && own * kLine < cast.k * size_of(In))
      ptx::prefetch_to_l2(from + teams * cast.x.row_stride * size_of(In) + own * kLine);

    std::uint32_t top = 0;
#pragma unroll
    for (int run = 0; run < kRuns; ++run) Patch<In>::raise(top, columns[run], held[run]);
    const float of_own_warp = warp_max(Patch<In>::largest_in(top));
    if (lane == 0) of_warp[turn % 2][threadIdx.x / 32] = of_own_warp;
    __syncthreads();
    const int warps = threads / 32;
    const float scale = cast.scale_for(warp_max(lane < warps ? of_warp[turn % 2][team * warps + lane] : 0));
    if (own == 0 && row < cast.m) *scale_of_line(cast, entry, row) = scale;

    const Divider divider(scale);
    Bytes* to = reinterpret_cast<Bytes*>(address_in(cast.out, entry, row, 0)) + own;
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      Run values;
      held[run].widen(values);
      if (live(run)) to[run * threads] = divider.quantize<DType::e4m3, true>(values);
    }
  }

#pragma unroll
  for (int run = 0; run < kRuns; ++run) of_thread[run][threadIdx.x] = columns[run];
  __syncthreads();
  for (int run = threadIdx.x; run < runs; run += blockDim.x) {
    Values maxima{};
    std::uint32_t unused = 0;
    for (int other = 0; other < teams; ++other)
      Patch<In>::raise(unused, maxima, of_thread[run / threads][other * threads + run % threads]);
    Run values;
    maxima.widen(values);
    using Floats = Packet<DType::fp32, kRun>;
    reinterpret_cast<Floats&>(job.column_maxima.at(blockIdx.x, run * kRun)) = Floats::of(values);
  }
}

}  // namespace

void quantize_strips(const TwoWayJob& job, const Context& context) {
  const Strips& strips = job.strips;
  const Grid grid{.blocks = blocks_for(std::int64_t{strips.count} * job.cast.entries),
                  .threads = strips.teams * strips.team_threads};
  with_unquantized_type(job.cast.by_rows.x.dtype, [&](auto type) {
    launch_kernel(reinterpret_cast<const void*>(quantize_strip<decltype(type)::value>), grid, &job, context);
  });
}

}  // namespace gemm8::detail::cuda

// The product for GPUs without Hopper's TMA and wgmma. Four warps keep a ring of stages full with cp.async, and eight
// multiply them with mma.sync. Weights stay in 8 or 4 bits until they reach registers, so few tokens run at memory's
// speed.
//
// These GPUs have no clusters, and no block may wait for another. So where tiles are too few for the multiprocessors,
// the blocks that split one's K leave their sums in the workspace, for `finish_pass`.
#include "cuda/portable/pipelined_sums.cuh"
#include "cuda/ptx/dependent_launch.cuh"

namespace gemm8::detail::portable {
namespace {

/// A place in the ring. The loaders and the consumers each walk it on their own, and keep their place between tiles.
struct RingPlace {
  __device__ SharedAddress full() const { return base + offsetof(Header, full) + 8 * slot; }
  __device__ SharedAddress empty() const { return base + offsetof(Header, empty) + 8 * slot; }
  __device__ SharedAddress stage(const PipelinedJob& job) const {
    return base + sizeof(Header) + slot * job.layout.bytes;
  }
  __device__ void advance(const PipelinedJob& job) {
    if (++slot == job.stages) slot = 0, parity ^= 1;
  }

  SharedAddress base;
  int slot = 0, parity = 0;
};

/// Leaves the tile's sums where the ring was. No barrier holds the consumer warps together, so one's reads of shared
/// memory overlap another's products.
template <Shape S, DType Tokens, DType Weights, bool Integers = false>
__device__ __forceinline__ void sum_tile(const PipelinedJob& job, const Tile& tile, const Header& header,
                                         RingPlace& place) {
  const int count = ceil_div(tile.end_k - tile.begin_k, S.stage_k());
  if (threadIdx.x >= kConsumers) {
    const StageLoader<S, Tokens, Weights> loader(job, tile, header);
#pragma unroll 1
    for (int stage = 0; stage < count; ++stage, place.advance(job)) {
      ptx::wait(place.empty(), place.parity ^ 1);
      loader.load(place.stage(job), tile.begin_k + stage * S.stage_k());
      ptx::hold_for_copies(place.full());
      ptx::arrive(place.full());
    }
    return;
  }
  WarpSums<S, Tokens, Weights, Integers> sums(job, tile);
#pragma unroll 1
  for (int stage = 0; stage < count; ++stage, place.advance(job)) {
    ptx::wait(place.full(), place.parity);
    sums.add(place.stage(job));
    __syncwarp();
    if (threadIdx.x % 32 == 0) ptx::arrive(place.empty());
  }
  ptx::sync_first<kConsumers>();
  sums.store(ptx::shared_pointer<std::uint32_t>(place.base + sizeof(Header)));
}

/// Each consumer describes one row. It also sends what the epilogue reads of that row on its way.
template <Shape S>
__device__ __forceinline__ void describe_row(Header& header, const Tile& tile) {
  const Problem& problem = tile.problem;
  const int own = threadIdx.x;
  const bool of_weight = own < S.weight_rows;
  const int row = of_weight ? tile.weight_row(own) : tile.token(own - S.weight_rows);
  const ScaleGrid& grid = of_weight ? tile.projection(own).scale : problem.scale_a;
  header.starts[own] = (of_weight ? tile.projection(own).b : problem.a).address(problem.batch, tile.batch, row);
  header.scales[own] = grid.present ? grid.row(problem.batch, tile.batch, row) : nullptr;
  if (grid.present) ptx::prefetch_to_l2(header.scales[own]);
}

/// One kernel has a main loop for each pair of types, so that the epilogue is compiled once.
template <int Index>
__global__ void __launch_bounds__(kConsumers + kLoaders, kShapes[Index].tokens <= 16 ? 2 : 1)
    pipelined_product(const __grid_constant__ PipelinedJob job) {
  using enum DType;
  constexpr Shape S = kShapes[Index];
  extern __shared__ Header shared[];
  Header& header = shared[0];
  RingPlace place{ptx::shared_address(shared)};
  const SharedAddress ring = place.base + sizeof(Header);
  const Problem& problem = job.tiling.problem;
  const DType tokens = problem.a.dtype, weights = problem.weights[0].b.dtype;
  if (threadIdx.x < 2 * kMostStages)
    ptx::init_barrier(place.full() + 8 * threadIdx.x, threadIdx.x < kMostStages ? kLoaders : kConsumerWarps);

  const auto index_of = [](int turn) { return std::int64_t{turn} * gridDim.x + blockIdx.x; };
  for (int turn = 0; index_of(turn) < job.tiling.strips(job.tiling.listed()); ++turn) {
    Tile tile(job.tiling, index_of(turn));
    if (job.split.parts > 1) {
      const int stages = ceil_div(problem.k, S.stage_k());
      const auto start_of = [&](int part) { return stages * part / job.split.parts * S.stage_k(); };
      tile.begin_k = start_of(blockIdx.y);
      if (blockIdx.y + 1 < job.split.parts) tile.end_k = start_of(blockIdx.y + 1);
    }
    if (threadIdx.x < S.weight_rows + S.tokens) describe_row<S>(header, tile);
    __syncthreads();
    if (sums_integers(problem)) {
      sum_tile<S, int8, int8, true>(job, tile, header, place);
    } else if (tokens == int8) {
      sum_tile<S, int8, int8>(job, tile, header, place);
    } else if (tokens == e4m3) {
      if constexpr (S.takes_fp8_tokens()) sum_tile<S, e4m3, e4m3>(job, tile, header, place);
    } else {
      with_type_among<bf16, fp16>(tokens, [&](auto a) {
        with_type_among<e4m3, int8, e2m1, int4>(
            weights, [&](auto b) { sum_tile<S, decltype(a)::value, decltype(b)::value>(job, tile, header, place); });
      });
    }
    __syncthreads();
    // Worked out again, which frees its registers for the main loop.
    ptx::settle_words(turn);
    const Tile finished(job.tiling, index_of(turn));
    const auto sums_at = [&](int row, int side, int col) {
      return add_runs(ptx::shared_pointer<std::uint32_t>(ring) + row * S.sums_pitch() + side * finished.width + col,
                      S.warps_k, S.tokens * S.sums_pitch(), sums_integers(problem));
    };
    if (job.split.parts == 1) {
      finish_and_store(finished, [&](Run& sums, int row, int side, int col) {
        to_floats(sums, sums_at(row, side, col), sums_integers(problem));
      });
      continue;
    }
#pragma unroll 1
    for (int side = 0; side < problem.projections(); ++side) {
      std::uint32_t* first = job.split.at(problem.batch, finished.batch, blockIdx.y, side, finished.row, finished.col);
      for_each_run(finished, [&](int row, int col) {
        *reinterpret_cast<StoredRun*>(first + row * job.split.sides[side].row_stride + col) = sums_at(row, side, col);
      });
    }
  }
}

}  // namespace

const void* pipelined_function(int shape) {
  constexpr void (*kFunctions[])(PipelinedJob){pipelined_product<0>, pipelined_product<1>, pipelined_product<2>,
                                               pipelined_product<3>};
  static_assert(std::size(kFunctions) == std::size(kShapes));
  return reinterpret_cast<const void*>(kFunctions[shape]);
}

}  // namespace gemm8::detail::portable

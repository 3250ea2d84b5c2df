// The product for GPUs without Hopper's TMA and wgmma. cp.async keeps a ring of stages full, and mma.sync multiplies
// them. Weights stay in 8 or 4 bits until they reach registers, so few tokens run at memory's speed.
//
// These GPUs have no clusters, and no block may wait for another, so K is split only among a block's warps. Tiles for
// few tokens are therefore low, to give every multiprocessor one.
#include "cuda/portable/pipelined_sums.cuh"

namespace gemm8::detail::portable {
namespace {

/// cp.async's wait takes only a constant.
template <int Pending = kMostStages - 2>
__device__ __forceinline__ void wait_for_all_but(int pending) {
  if constexpr (Pending > 0) {
    if (pending < Pending) return wait_for_all_but<Pending - 1>(pending);
  }
  ptx::wait_for_batches<Pending>();
}

/// Leaves the tile's sums where the ring was.
template <Shape S, DType Tokens, DType Weights, bool Integers = false>
__device__ __forceinline__ void sum_tile(const PipelinedJob& job, const Tile& tile, const RowStarts& starts,
                                         SharedAddress ring) {
  const StageLoader<S, Tokens, Weights> loader(job, tile, starts);
  WarpSums<S, Tokens, Weights, Integers> sums(job, tile);
  const int count = ceil_div(tile.end_k - tile.begin_k, S.stage_k()), ahead = job.stages - 1;
  // Each turn refills the slot that the turn before has read, and reads the one after it.
#pragma unroll 1
  for (int stage = -ahead, slot = 0; stage < count; ++stage) {
    if (stage >= 0) {
      wait_for_all_but(ahead - 1);
      __syncthreads();
    }
    if (stage + ahead < count)
      loader.load(ring + slot * job.layout.bytes, tile.begin_k + (stage + ahead) * S.stage_k());
    ptx::commit_copies();
    slot = slot == ahead ? 0 : slot + 1;
    if (stage >= 0) sums.add(ring + slot * job.layout.bytes);
  }
  __syncthreads();
  sums.store(ptx::shared_pointer<std::uint32_t>(ring));
  __syncthreads();
}

/// One kernel has a main loop for each pair of types, so that the epilogue is compiled once.
template <int Index>
__global__ void __launch_bounds__(kPipelinedThreads, kShapes[Index].warps_k > 1 ? 2 : 1)
    pipelined_product(const __grid_constant__ PipelinedJob job) {
  using enum DType;
  constexpr Shape S = kShapes[Index];
  extern __shared__ __align__(kLineBytes) char shared[];
  auto& starts = *reinterpret_cast<RowStarts*>(shared);
  const SharedAddress ring = ptx::shared_address(shared) + sizeof(RowStarts);
  const Problem& problem = job.tiling.problem;
  const DType tokens = problem.a.dtype, weights = problem.weights[0].b.dtype;

  for (std::int64_t index = blockIdx.x; index < job.tiling.strips(job.tiling.listed()); index += gridDim.x) {
    const Tile tile(job.tiling, index);
    const int own = threadIdx.x;
    starts[own] = own < S.weight_rows ? tile.projection(own).b.address(problem.batch, tile.batch, tile.weight_row(own))
                                      : problem.a.address(problem.batch, tile.batch, tile.token(own - S.weight_rows));
    __syncthreads();
    if (sums_integers(problem)) {
      sum_tile<S, int8, int8, true>(job, tile, starts, ring);
    } else if (tokens == int8) {
      sum_tile<S, int8, int8>(job, tile, starts, ring);
    } else if (tokens == e4m3) {
      if constexpr (S.takes_fp8_tokens()) sum_tile<S, e4m3, e4m3>(job, tile, starts, ring);
    } else {
      with_type_among<bf16, fp16>(tokens, [&](auto a) {
        with_type_among<e4m3, int8, e2m1, int4>(
            weights, [&](auto b) { sum_tile<S, decltype(a)::value, decltype(b)::value>(job, tile, starts, ring); });
      });
    }
    finish_and_store(tile, [&](Run& sums, int row, int side, int col) {
      add_runs(sums, ptx::shared_pointer<std::uint32_t>(ring) + row * S.sums_pitch() + side * tile.width + col,
               S.warps_k, S.tokens * S.sums_pitch(), sums_integers(problem));
    });
  }
}

}  // namespace

const void* pipelined_function(int shape) {
  constexpr void (*kFunctions[])(PipelinedJob){pipelined_product<0>, pipelined_product<1>,
                                               pipelined_product<2>, pipelined_product<3>};
  static_assert(std::size(kFunctions) == std::size(kShapes));
  return reinterpret_cast<const void*>(kFunctions[shape]);
}

}  // namespace gemm8::detail::portable

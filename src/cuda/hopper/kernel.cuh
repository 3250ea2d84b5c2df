// The Hopper kernel: one or two consumer warpgroups, then a producer warpgroup. `wide` and `skinny` differ in which
// operand takes wgmma's rows, and so in their epilogue.
#pragma once

#include "cuda/hopper/main_loop.cuh"
#include "cuda/hopper/producers.cuh"
#include "cuda/hopper/skinny_epilogue.cuh"
#include "cuda/hopper/table.h"
#include "cuda/hopper/wide_epilogue.cuh"

namespace gemm8::detail::hopper {

template <class V>
__device__ __forceinline__ void init_barriers(const Block& block) {
  constexpr Variant kVariant = V::variant();
  constexpr int kConsumerWarps = kVariant.consumer_threads() / 32;
  block.stage_ring().init(2 + (kVariant.scales_steps() ? 32 : 0), kConsumerWarps * (block.paired() ? 2 : 1));
  block.header_ring().init(2 * 32, kVariant.consumer_threads());
  if (kVariant.skinny() && lane_index() == 0) ptx::init_barrier(block.exchange_barrier(), 1);
  ptx::publish_barriers();
}

/// Parameters start cold in the constant cache, and each role would miss on its own one after another. Warps that have
/// nothing to do yet take all the misses at once.
template <int Warps>
__device__ __forceinline__ int touch_parameters(const Params& params, int warp) {
  constexpr int kLine = 64, kFirst = sizeof(Params::maps) / kLine, kLines = sizeof(Params) / kLine;
  int mixed = 0;
#pragma unroll
  for (int line = kFirst; line < kLines; line += Warps)
    mixed ^= reinterpret_cast<const int*>(&params)[min(line + warp, kLines - 1) * kLine / 4];
  return mixed;
}

template <class V>
__device__ __forceinline__ void consume(const Block& block) {
  MainLoop<V> main_loop(block);
  std::conditional_t<V::variant().skinny(), SkinnyEpilogue<V>, WideEpilogue<V>> epilogue(block);
  Ring headers = block.header_ring();
  ptx::wait_for_previous_kernel();
  block.for_each_item([&](unsigned) {
    typename MainLoop<V>::Accumulators total{};
    main_loop.run(total);
    headers.wait_until_full();
    epilogue.finish(total, block.header(headers.slot()));
    ptx::arrive(headers.empty());
    headers.advance();
  });
  epilogue.drain();
}

template <class V>
__global__ void __launch_bounds__(V::variant().threads(), V::variant().resident_blocks())
    product(const __grid_constant__ Params params) {
  constexpr Variant kVariant = V::variant();
  constexpr int kConsumerWarps = kVariant.consumer_threads() / 32;
  // Producers hand the registers that they do not need to the consumers.
  constexpr int kRegisters = 65536 / kVariant.resident_blocks() / kVariant.threads() / 8 * 8;
  constexpr int kProducerRegisters = kVariant.sum == Sum::group_scaled ? 56 : 40;
  constexpr int kConsumerRegisters = kRegisters + (kRegisters - kProducerRegisters) * 4 / kConsumerWarps;

  if (params.releases_at_once) ptx::let_next_kernel_start();
  Block block(params);
  const int warp = warp_index();
  if (warp == kConsumerWarps + 1 && ptx::elect_one())
    ptx::prefetch_map(params.maps[kWeightMap]), ptx::prefetch_map(params.maps[kTokenMap]);
  if (warp == kConsumerWarps) init_barriers<V>(block);
  if (warp == kConsumerWarps + 2) prefetch_weights<V>(block);
  const int touched = warp < kConsumerWarps ? touch_parameters<kConsumerWarps>(params, warp) : 0;
  if constexpr (kVariant.scales_steps()) fill_constant_step_scales<V>(block);
  __syncthreads();
  if (params.problem.grouped()) {
    ptx::wait_for_previous_kernel();
    // The reduction's result is in a uniform register, where the main loop needs its bounds.
    block.items = __reduce_max_sync(~0U, params.schedule.row_tiles.count()) * params.schedule.items_across;
    if (blockIdx.y >= block.items) return;
  }
  if (!kVariant.skinny() && block.paired()) ptx::cluster_arrive(), ptx::cluster_wait();

  if (warp >= kConsumerWarps) {
    ptx::shrink_registers<kProducerRegisters>();
    const bool exchanges = kVariant.skinny() && block.exchanges();
    // Like the consumers, producers arrive late if the exchange must wait for idle stages.
    const bool arrives_late = params.shared.epilogue == 0;
    if (exchanges && !arrives_late) ptx::cluster_arrive();
    produce<V>(block, static_cast<Producer>(warp - kConsumerWarps));
    __syncwarp();
    if (exchanges && arrives_late) ptx::cluster_arrive();
    // A warp that exits after arriving is counted twice, so producers stay for both of the epilogue's barriers.
    if (exchanges) ptx::cluster_wait(), ptx::cluster_arrive(), ptx::cluster_wait();
  } else {
    ptx::grow_registers<kConsumerRegisters>();
    ptx::keep(touched, block.exchange_barrier() - 8);
    consume<V>(block);
  }
}

template <class V>
Entry entry() {
  return {V::variant(), reinterpret_cast<const void*>(product<V>)};
}

/// Table rows for `wide`, one for each width.
template <DType A, DType B, Sum S, int... Widths>
void add_wide(Entries& entries) {
  (entries.push_back(entry<Compiled<Family::wide, A, B, 128, Widths, S>>()), ...);
}

/// Table rows for `skinny`, one for each number of tokens.
template <DType A, DType B, Sum S, int WeightRows, int... Tokens>
void add_skinny(Entries& entries) {
  (entries.push_back(entry<Compiled<Family::skinny, A, B, Tokens, WeightRows, S>>()), ...);
}

}  // namespace gemm8::detail::hopper

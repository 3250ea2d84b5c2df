// The Hopper kernel: one or two consumer warpgroups, then a producer warpgroup. The families differ in which
// operand takes wgmma's rows, and in their epilogue.
#pragma once

#include "cuda/hopper/main_loop.cuh"
#include "cuda/hopper/producers.cuh"
#include "cuda/hopper/skinny_epilogue.cuh"
#include "cuda/hopper/table.h"
#include "cuda/hopper/turned_epilogue.cuh"
#include "cuda/hopper/wide_epilogue.cuh"

namespace gemm8::detail::hopper {

/// A warp initialises barriers one after another, even if its lanes ask together, so the consumer warps share them out.
/// A stage is full once both loaders have announced their bytes, those have landed, and any scales have: a lane each.
/// It is empty once every consumer warp has freed it, in every block to which this one multicasts.
template <class V>
__device__ __forceinline__ void init_barriers(const Block& block, int warp) {
  constexpr Variant kVariant = V::variant();
  constexpr int kWarps = kVariant.consumer_threads() / 32;
  if (!ptx::elect_one()) return;
  block.stage_ring().init(warp, kWarps, 2 + (kVariant.stages_scales() ? 32 : 0), kWarps * block.sharers());
  block.header_ring().init(kWarps - 1 - warp, kWarps, (!kVariant.scales_steps() && block.gathers ? 3 : 2) * 32,
                           kVariant.consumer_threads());
  if (block.clustered() && warp < (kVariant.skinny() ? 1 : kExchangeBarriers))
    ptx::init_barrier(block.exchange_barrier(warp), 1);
  ptx::publish_barriers();
}

/// Parameters start cold in the constant cache, and each role would miss on them one after another. So the producer
/// warps, which have nothing else to do yet, ask for a word of each line that they will need, all at once.
class TouchedParameters {
 public:
  __device__ void touch(const Params& params, int producer) {
#pragma unroll
    for (int i = 0; i < kEach; ++i)
      words_[i] = reinterpret_cast<const int*>(params.sources)[min(4 * i + producer, kLines - 1) * kLine / 4];
  }
  /// Waits for them. Until then the warp goes on, and does not hold up the block's first barrier.
  __device__ void settle(SharedAddress unused) const {
#pragma unroll
    for (const int word : words_) ptx::keep(word, unused);
  }

 private:
  static constexpr int kLine = 64, kLines = (sizeof(Params::sources) + sizeof(Output) + sizeof(Terms)) / kLine + 3;
  static constexpr int kEach = ceil_div(kLines, 4);
  int words_[kEach]{};
};

template <class V>
__device__ __forceinline__ void consume(const Block& block) {
  constexpr bool kSkinny = V::variant().skinny(), kOpens = MainLoop<V>::kOpens;
  MainLoop<V> main_loop(block);
  std::conditional_t<kSkinny, SkinnyEpilogue<V>,
                     std::conditional_t<V::variant().wide(), WideEpilogue<V>, TurnedEpilogue<V>>>
      epilogue(block);
  Ring headers = block.header_ring();
  typename MainLoop<V>::Accumulators total;
  ptx::wait_for_previous_kernel();
  if constexpr (kOpens) main_loop.open(total, block.first_item().steps);
  block.for_each_item([&](const WorkItem& item, auto next) __attribute__((always_inline)) {
    main_loop.run(total, item.steps);
    headers.wait_until_full();
    const SharedAddress header = block.header(headers.slot());
    bool opened = false;
    // Where the main loop has applied the scales, the epilogue is too short to gain from overlapping.
    if constexpr (kOpens && !V::variant().scales_steps())
      opened = !item.last && epilogue.finish_while_opening(main_loop, total, header, next().steps);
    if (!opened) epilogue.finish(total, header, item);
    ptx::arrive(headers.empty());
    headers.advance();
    if constexpr (kOpens) {
      if (!opened && !item.last) main_loop.open(total, next().steps);
    }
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
  constexpr int kProducerRegisters = kVariant.sum == Sum::group_scaled || kVariant.four_bits() ? 56 : 40;
  constexpr int kConsumerRegisters = kRegisters + (kRegisters - kProducerRegisters) * 4 / kConsumerWarps;

  const int warp = warp_index();
  const bool produces = warp >= kConsumerWarps;
  if (warp < 2 && ptx::elect_one()) ptx::prefetch_map(params.maps[warp ? kWeightMap : kTokenMap]);
  Block block(params, kVariant);
  const FirstLoad<V> first_load(block, produces ? 2 + warp % 2 : warp % 4);
  if (params.first_loads.releases_at_once) ptx::let_next_kernel_start();
  TouchedParameters touched;
  if (produces) {
    first_load.prefetch(warp % 4 / 2, params.first_loads.prefetch_steps);
    touched.touch(params, threadIdx.x / 32 % 4);
  } else {
    init_barriers<V>(block, warp);
  }
  __syncthreads();
  if (!kVariant.skinny() && block.clustered()) ptx::cluster_arrive(), ptx::cluster_wait();
  if (!produces) first_load.load(warp / 4, kConsumerWarps / 4);
  if (params.schedule.list.start) {
    ptx::wait_for_previous_kernel();
    // The reduction's result is in a uniform register, where the main loop needs its bounds.
    block.entries = __reduce_max_sync(~0U, params.schedule.list.count()) * params.schedule.entries_in_listed;
    if (blockIdx.y >= block.entries) return;
  }

  if (produces) {
    touched.settle(block.exchange_barrier(kExchangeBarriers));
    ptx::shrink_registers<kProducerRegisters>();
    const bool exchanges = kVariant.skinny() && block.clustered();
    // Like the consumers, producers arrive late if the exchange must wait for idle stages.
    const bool arrives_late = params.shared.epilogue == 0;
    if (exchanges && !arrives_late) ptx::cluster_arrive();
    produce<V>(block, static_cast<Producer>(warp - kConsumerWarps));
    __syncwarp();
    if (exchanges && arrives_late) ptx::cluster_arrive();
    // A warp that exits after arriving is counted twice, so producers stay for both of the epilogue's barriers.
    if (exchanges) ptx::cluster_wait(), ptx::cluster_arrive(), ptx::cluster_wait();
  } else {
    if (kVariant.scales_steps() && params.fills_step_scales) {
      fill_constant_step_scales<V>(block);
      ptx::sync_first<kVariant.consumer_threads()>();
    }
    ptx::grow_registers<kConsumerRegisters>();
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

/// Table rows for `turned`, one for each number of tokens.
template <DType A, DType B, Sum S, int WeightRows, int... Tokens>
void add_turned(Entries& entries) {
  (entries.push_back(entry<Compiled<Family::turned, A, B, Tokens, WeightRows, S>>()), ...);
}

/// Table rows for `skinny`, one for each number of tokens.
template <DType A, DType B, Sum S, int WeightRows, int... Tokens>
void add_skinny(Entries& entries) {
  (entries.push_back(entry<Compiled<Family::skinny, A, B, Tokens, WeightRows, S>>()), ...);
}

}  // namespace gemm8::detail::hopper

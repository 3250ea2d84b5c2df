// The producer warpgroup. Each warp feeds the consumers one thing, so that none waits for another: weights can stream
// in while the tokens still wait for the kernel that writes them.
#pragma once

#include "cuda/hopper/gather_tokens.cuh"
#include "cuda/hopper/load_groups.cuh"
#include "cuda/hopper/load_headers.cuh"
#include "cuda/hopper/load_operands.cuh"
#include "cuda/hopper/load_step_scales.cuh"

namespace gemm8::detail::hopper {

enum class Producer { weights, tokens, step_scales, headers };

template <class V>
__device__ __forceinline__ void produce(const Block& block, Producer role) {
  if (role == Producer::weights) {
    load_operand<V, true>(block);
  } else if (role == Producer::tokens) {
    if (block.gathers) [[unlikely]]
      gather_tokens<V>(block);
    else
      load_operand<V, false>(block);
  } else if (role == Producer::headers) {
    load_headers<V>(block);
  } else if constexpr (V::variant().scales_steps()) {
    load_step_scales<V>(block);
  } else if constexpr (V::variant().four_bits()) {
    load_groups<V>(block);
  } else if (block.gathers) [[unlikely]] {
    Ring headers = block.header_ring();
    block.for_each_item([&](const WorkItem& item, auto) { gather_token_scales<V>(block, item.tile, headers); });
  } else {
    prefetch_weight_scales(block);
  }
}

}  // namespace gemm8::detail::hopper

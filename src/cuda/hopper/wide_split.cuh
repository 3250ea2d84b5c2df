// `wide` with K split across a cluster. The blocks take turns to own a warp's 16 rows. The other blocks' warps send
// their sums straight from registers, and the owner adds them in a fixed order and goes on to the usual epilogue.
#pragma once

#include "cuda/hopper/pipeline.cuh"

namespace gemm8::detail::hopper {

/// Whether this warp now holds the whole sums of its rows.
template <class Accumulator, int Count>
__device__ __forceinline__ bool gather_splits(const Block& block, const WorkItem& item, Accumulator (&total)[Count]) {
  struct alignas(16) Four {
    Accumulator values[4];
  };
  constexpr int kWarpBytes = 32 * sizeof(total), kStride = 32 * sizeof(Four);
  const int splits = item.parts;
  unsigned owner = warp_index();
  const int turn = block.params.schedule.by_splits.divide(owner);
  const SharedAddress barrier = block.exchange_barrier(turn);
  SharedAddress slot =
      block.base + block.params.shared.received + turn * (splits - 1) * kWarpBytes + lane_index() * sizeof(Four);

  if (block.params.shared.received == 0) {
    // A block that has had other tiles has no memory to spare but its stages, which are idle once all its warps are
    // here.
    const SharedAddress has_room = block.exchange_barrier(kExchangeBarriers - 1);
    ptx::sync_first<2 * kWarpgroup>();
    if (warp_index() == 0 && ptx::elect_one()) ptx::arrive_in_cluster(ptx::in_block(has_room, block.rank ^ 1));
    ptx::wait(has_room, 0);
  }
  if (owner != item.part) {
    const SharedAddress to = ptx::in_block(slot + (item.part - (item.part > owner)) * kWarpBytes, owner);
#pragma unroll
    for (int i = 0; i < Count; i += 4) ptx::send_words(to + i / 4 * kStride, total + i, ptx::in_block(barrier, owner));
    return false;
  }
  if (ptx::elect_one()) ptx::arrive_expecting(barrier, (splits - 1) * kWarpBytes);
  ptx::wait(barrier, 0);
#pragma unroll 1
  for (int sender = 1; sender < splits; ++sender, slot += kWarpBytes)
#pragma unroll
    for (int i = 0; i < Count; i += 4) {
      const Four more = *ptx::shared_pointer<Four>(slot + i / 4 * kStride);
#pragma unroll
      for (int j = 0; j < 4; ++j) total[i + j] += more.values[j];
    }
  return true;
}

}  // namespace gemm8::detail::hopper

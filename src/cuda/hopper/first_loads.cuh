// A block's first loads. A block that starts late ends late, and then holds up the next kernel, so every instruction
// before them counts: the producers need some 2000 cycles more to get going than these few lines.
#pragma once

#include "cuda/hopper/pipeline.cuh"
#include "cuda/ptx/dependent_launch.cuh"
#include "cuda/ptx/tma.cuh"

namespace gemm8::detail::hopper {

/// Where a step of an operand lies. The map of a row-major weight has a strip's columns, K and the strips as its axes,
/// and that of a 4-bit one counts bytes.
template <class V>
__device__ __forceinline__ ptx::Coordinates at_k(ptx::Coordinates start, int k, bool weights) {
  if (V::variant().row_major && weights) return {0, k, start.row / kStrip};
  return {start.col + (V::variant().four_bits() && weights ? k >> 1 : k), start.row, start.batch};
}

/// One warp's box of the first tile. `index` is its place among the four `FirstBox`es.
template <class V>
class FirstLoad {
 public:
  __device__ FirstLoad(const Block& block, int index)
      : block_(block),
        box_(block.params.first_boxes[block.rank % kMulticastRanks][index]),
        weights_(index >= 2),
        down_(V::variant().wide() ? block.params.schedule.place(blockIdx.y, block.rank) : blockIdx.y) {
    const int entry = block.params.first_loads.batch_entry.divide(down_),
              across = block.params.first_loads.band.divide(down_);
    start_ = {box_.col,
              box_.row + static_cast<int>(down_) * box_.row_per_down + across * box_.row_per_across +
                  block.rank * box_.row_per_rank,
              entry * box_.batch_step};
  }

  /// Sends every other step from `first` up to `end` to L2, so that memory is busy while the previous kernel ends. L2
  /// is coherent, so this needs no promise. The first row of tiles does it for all.
  __device__ __forceinline__ void prefetch(int first, int end) const {
    if (block_.first_stages == 0 || !box_.present || down_ > 0) return;
#pragma unroll 1
    for (int step = first; step < min(end, steps().count); step += 2)
      if (ptx::elect_one()) ptx::prefetch_box(block_.params.maps[box_.map], at(step, start_));
  }

  /// Loads every `stride`th of the first stages.
  __device__ __forceinline__ void load(int first, int stride) const {
    const Params& params = block_.params;
    const bool last = start_.row >= box_.last_tile_row;
    const CUtensorMap& map = params.maps[last ? kLastTokenMap : box_.map];
    const int bytes = last && box_.bytes ? params.last_tile_bytes : box_.bytes,
              end = box_.present ? block_.first_stages : 0;
    const ptx::Coordinates start{start_.col, min(start_.row, box_.last_tile_row), start_.batch};
    const std::uint64_t policy = box_.read_once ? ptx::kEvictFirst : ptx::kEvictNormal;
    if (!box_.constant) ptx::wait_for_previous_kernel();
#pragma unroll 1
    for (int step = first; step < end; step += stride) {
      const SharedAddress to = block_.stage(step) + box_.offset, full = block_.stage_ring().full(step);
      if (!ptx::elect_one()) continue;
      if (bytes) ptx::arrive_expecting(full, bytes);
      if (!V::variant().skinny() && box_.receivers)
        ptx::multicast_box(to, map, at(step, start), full, box_.receivers, policy);
      else
        ptx::load_box(to, map, at(step, start), full, policy);
    }
  }

 private:
  __device__ Steps steps() const { return block_.params.schedule.steps(blockIdx.y, block_.rank); }
  __device__ ptx::Coordinates at(int step, ptx::Coordinates start) const {
    return at_k<V>(start, (steps().first + step) * V::variant().step_k(), weights_);
  }

  const Block& block_;
  FirstBox box_;
  bool weights_;
  unsigned down_;  // the item's place in its band
  ptx::Coordinates start_;
};

}  // namespace gemm8::detail::hopper

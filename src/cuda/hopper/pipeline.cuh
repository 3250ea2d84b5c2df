// The rings of shared-memory slots between a block's producer warps and its consumer warpgroups.
#pragma once

#include "cuda/hopper/params.h"
#include "cuda/ptx/shared_memory.cuh"

namespace gemm8::detail::hopper {

using ptx::SharedAddress;

__device__ __forceinline__ int lane_index() { return threadIdx.x % 32; }
/// The shuffle tells the compiler that the value is the same in the whole warp.
__device__ __forceinline__ int warp_index() { return __shfl_sync(~0U, threadIdx.x / 32, 0); }

/// One thread's place in a ring. Each slot has a `full` barrier that consumers wait on, and an `empty` one that
/// producers wait on. A barrier flips its parity each time that all have arrived, so a thread's own parity flips each
/// lap.
class Ring {
 public:
  static constexpr int kSlotBytes = 16, kEmpty = 8;

  __device__ Ring(SharedAddress barriers, int slots) : barriers_(barriers), slots_(slots) {}

  /// One thread calls this for its share of the slots.
  __device__ void init(int first, int stride, int producers, int consumers) const {
#pragma unroll 1
    for (int slot = first; slot < slots_; slot += stride) {
      ptx::init_barrier(barriers_ + slot * kSlotBytes, producers);
      ptx::init_barrier(barriers_ + slot * kSlotBytes + kEmpty, consumers);
    }
  }

  __device__ int slot() const { return slot_; }
  __device__ SharedAddress full(int slot) const { return barriers_ + slot * kSlotBytes; }
  __device__ SharedAddress full() const { return full(slot_); }
  __device__ SharedAddress empty() const { return full() + kEmpty; }
  __device__ void wait_until_full() const { ptx::wait(full(), parity_); }
  /// Passes at once on the first lap.
  __device__ void wait_until_empty() const { ptx::wait(empty(), parity_ ^ 1); }
  /// Waits for the consumers to be done with this lap's contents.
  __device__ void wait_until_released() const { ptx::wait(empty(), parity_); }
  /// From the start, past at most a whole lap.
  __device__ void skip(int slots) {
    slot_ = slots - 1;
    advance();
  }
  __device__ void advance() {
    if (++slot_ == slots_) slot_ = 0, parity_ ^= 1;
  }

 private:
  SharedAddress barriers_;
  int slots_, slot_ = 0, parity_ = 0;
};

/// This block's share of the work, and its shared memory.
struct Block {
  __device__ Block(const Params& params, const Variant& variant)
      : params(params),
        gathers(variant.gathers() && params.gathered.rows),
        cuts_k(variant.cuts_k() && params.schedule.steps_in_group) {
    extern __shared__ __align__(1024) char shared_memory[];
    base = ptx::shared_address(shared_memory);
    rank = blockIdx.x;
    entries = params.schedule.entries;
    first_stages = blockIdx.y < params.first_loads.entries ? params.first_loads.stages : 0;
  }

  __device__ Ring stage_ring() const { return {base + params.shared.barriers, params.shared.stages}; }
  __device__ Ring header_ring() const {
    return {base + params.shared.barriers + params.shared.stages * Ring::kSlotBytes, params.shared.header_slots};
  }
  __device__ SharedAddress exchange_barrier(int index = 0) const {
    return base + params.shared.barriers - 8 * (1 + index);
  }
  __device__ SharedAddress stage(int slot) const { return base + slot * params.shared.stage_bytes; }
  __device__ SharedAddress header(int slot) const {
    return base + params.shared.headers + slot * params.shared.header_bytes;
  }
  __device__ SharedAddress step_scales(int slot) const {
    return base + params.shared.step_scales + slot * params.shared.step_scales_bytes;
  }
  __device__ int sharers() const { return params.schedule.sharers; }

  /// Whether the block has others in its cluster. Unless they multicast, they exchange sums or maxima in their
  /// epilogue.
  __device__ bool clustered() const { return gridDim.x > 1; }

  __device__ WorkItem item(unsigned index) const { return params.schedule.item(index, rank, entries, cuts_k); }
  __device__ WorkItem first_item() const { return item(blockIdx.y); }

  /// Calls `body(item, next)` for each of this block's items, of which there is always one. `next()` gives the item
  /// that follows, unless this one is the last.
  template <class Body>
  __device__ __forceinline__ void for_each_item(Body&& body) const {
    const unsigned stride = params.schedule.clusters;
    unsigned index = blockIdx.y;
#pragma unroll 1
    do body(item(index), [&] { return item(index + stride); });
    while ((index += stride) < entries);
  }

  const Params& params;
  bool gathers, cuts_k;
  SharedAddress base;
  int rank;          // within the cluster
  int entries;       // in the schedule's list
  int first_stages;  // that the consumers fill before the producers take over
};

/// A tile's batch coordinate in a tensor map.
__device__ __forceinline__ int map_batch(const Params& params, const Tile& tile, MapIndex map) {
  return tile.batch ? params.problem.batch.offset(tile.batch, params.batch_steps[map]) : 0;
}

/// A weight row of a tile: which projection it is in, and where. Rows past the edge repeat the last.
struct WeightRow {
  __device__ WeightRow(const Params& params, const Tile& tile, int index) {
    const int columns = params.schedule.tile_n;
    side = params.problem.gated() && index >= columns;
    row = min(tile.col + index - side * columns, params.problem.n - 1);
  }
  int side, row;
};

}  // namespace gemm8::detail::hopper

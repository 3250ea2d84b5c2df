// The producers of the tokens and the weights.
#pragma once

#include "cuda/hopper/first_loads.cuh"

namespace gemm8::detail::hopper {

/// A box's place for one tile.
template <class V>
struct PlacedBox {
  __device__ ptx::Coordinates at(int k) const { return at_k<V>(start, k, weights); }

  const CUtensorMap& map;
  ptx::Coordinates start;
  int offset;
  bool weights;
};

/// One operand's loads for one tile.
template <class V>
struct Feed {
  __device__ Feed(const Block& block, const Tile& tile, bool weights)
      : source(block.params.sources[weights]),
        last(!weights && tile.row >= block.params.last_tile_row),
        multicast(!V::variant().skinny() && source.multicast),
        receivers(source.box[multicast ? block.rank : 0].receivers),
        both(source.boxes == 2 && !multicast),
        bytes(last ? block.params.last_tile_bytes : source.bytes),
        policy(source.read_once ? ptx::kEvictFirst : ptx::kEvictNormal),
        first(place(block.params, tile, weights, multicast ? block.rank : 0)),
        second(place(block.params, tile, weights, 1)) {}

  /// Calls `use(load)` with the one `load(stage, k, barrier)` that fits, so that a loop in it has no choice to make.
  template <class Use>
  __device__ __forceinline__ void with_loader(Use&& use) const {
    const auto load = [&](const PlacedBox<V>& box, SharedAddress stage, int k, SharedAddress barrier) {
      ptx::load_box(stage + box.offset, box.map, box.at(k), barrier, policy);
    };
    if (multicast)
      use([&](SharedAddress stage, int k, SharedAddress barrier) {
        ptx::multicast_box(stage + first.offset, first.map, first.at(k), barrier, receivers, policy);
      });
    else if (both)
      use([&](auto... where) { load(first, where...), load(second, where...); });
    else
      use([&](auto... where) { load(first, where...); });
  }

  const Source& source;
  bool last, multicast;
  std::uint16_t receivers;
  bool both;
  int bytes;
  std::uint64_t policy;
  PlacedBox<V> first, second;

 private:
  __device__ PlacedBox<V> place(const Params& params, const Tile& tile, bool weights, int index) const {
    const Box& box = source.box[index];
    const MapIndex map = last ? kLastTokenMap : box.map;
    return {
        params.maps[map],
        {box.col, box.row + (weights ? tile.col : min(tile.row, params.last_tile_row)), map_batch(params, tile, map)},
        box.offset,
        weights};
  }
};

/// Until the previous kernel has ended and the first stage is whole, promised weights keep memory busy: first they fill
/// the ring, and then they go to L2. They are asked for no faster than memory delivers them. A burst would fill L2's
/// queues, and the few loads that the kernels ahead are waiting for would stand behind it.
template <class V>
__device__ __forceinline__ void read_ahead(const Block& block, const Feed<V>& feed, Ring& ring, int& k, int end_k) {
  const FirstLoads& first_loads = block.params.first_loads;
#pragma unroll 1
  for (int step = block.first_stages, ahead = k; step < first_loads.early_steps && ahead < end_k;
       ++step, ahead += V::variant().step_k()) {
    __nanosleep(16 * first_loads.pause_16ns);
    if (ptx::has_completed(ring.full(0), 0)) return;
    const bool has_room = step < block.params.shared.stages;
    const auto request = [&](const PlacedBox<V>& box) {
      if (has_room)
        ptx::load_box(block.stage(step) + box.offset, box.map, box.at(ahead), ring.full(), feed.policy);
      else
        ptx::prefetch_box(box.map, box.at(ahead));
    };
    if (ptx::elect_one()) {
      if (has_room) ptx::arrive_expecting(ring.full(), feed.bytes);
      request(feed.first);
      if (feed.both) request(feed.second);
    }
    if (has_room) k += V::variant().step_k(), ring.advance();
  }
}

/// One warp streams the weights, and another the tokens. A narrow tile's step lasts only some 200 cycles, so the loop
/// is kept free of choices, and the whole warp runs it, which keeps it in the uniform registers that TMA reads.
template <class V, bool Weights>
__device__ __forceinline__ void load_operand(const Block& block) {
  constexpr int kStepK = V::variant().step_k();
  const Params& params = block.params;
  Ring ring = block.stage_ring();
  ring.skip(block.first_stages);

  block.for_each_item([&](const WorkItem& item, auto) {
    const Feed<V> feed(block, item.tile, Weights);
    const int first_k = item.steps.first * kStepK, end_k = first_k + item.steps.count * kStepK;
    int k = first_k;
    if (item.first) {
      k += block.first_stages * kStepK;
      if (!feed.source.constant) {
        ptx::wait_for_previous_kernel();
        // If all blocks filled their rings at once, a late block's first load would wait at the end of a long queue.
        if (params.first_loads.paces && block.first_stages > 0) block.stage_ring().wait_until_full();
      } else if constexpr (Weights && V::variant().skinny()) {
        read_ahead(block, feed, ring, k, end_k);
      }
    }
    const bool releases = !Weights && params.release_step >= 0 && item.last;
    const int release_k = releases ? max(k, first_k + params.release_step * kStepK) : -1;
    if (releases && k == end_k) ptx::let_next_kernel_start();
    feed.with_loader([&](auto load) {
#pragma unroll 1
      for (; k < end_k; k += kStepK, ring.advance()) {
        ring.wait_until_empty();
        if (ptx::elect_one()) {
          ptx::arrive_expecting(ring.full(), feed.bytes);
          load(block.stage(ring.slot()), k, ring.full());
        }
        if (!Weights && k == release_k) ptx::let_next_kernel_start();
      }
    });
  });
  // The partner's consumers arrive on this block's barriers, which must still exist when they do.
  if (Weights && !V::variant().skinny() && block.sharers() > 1)
    for (int i = 0; i < params.shared.stages; ++i, ring.advance()) ring.wait_until_empty();
}

}  // namespace gemm8::detail::hopper

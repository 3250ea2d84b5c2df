// The producer of scales that vary along K.
#pragma once

#include "cuda/hopper/vectors.cuh"
#include "cuda/ptx/dependent_launch.cuh"

namespace gemm8::detail::hopper {

/// Where a step's scales lie within its slot, in floats.
template <class V>
struct StepScales {
  static constexpr int kGranule = V::variant().scale_granule();
  static constexpr int kTokens = V::variant().tile_m, kWeights = V::variant().tile_n / kGranule;
  static constexpr int kFirstToken = V::variant().wide() ? 0 : V::variant().row_scales();
  static constexpr int kFirstWeight = V::variant().wide() ? V::variant().row_scales() : 0;
};

/// Scales that are numbers are written once, by the consumers.
template <class V>
__device__ __forceinline__ void fill_constant_step_scales(const Block& block) {
  using Scales = StepScales<V>;
  const Vector* vectors = block.params.terms.vectors;
  const auto fill = [&](const Vector& scale, int index) {
    if (scale.data) return;
    for (int slot = 0; slot < block.params.shared.stages; ++slot)
      ptx::shared_pointer<float>(block.step_scales(slot))[index] = scale.value;
  };
  if (threadIdx.x < Scales::kTokens) fill(vectors[kTokenScales], Scales::kFirstToken + threadIdx.x);
  if (threadIdx.x < Scales::kWeights)
    fill(vectors[kWeightScales + WeightRow(block.params, {}, threadIdx.x * Scales::kGranule).side],
         Scales::kFirstWeight + threadIdx.x);
}

/// One row's scales along K. By default there is nothing to load.
struct ScaleStream {
  ScaleStream() = default;
  __device__ ScaleStream(const Vector& scale, std::int64_t entry, int row, int first_group)
      : next(address_in(scale, entry, row) + first_group * scale.group_pitch),
        stride(scale.group_pitch),
        live(scale.data) {}

  __device__ void copy(SharedAddress to) const {
    if (live) ptx::copy_word_async(to, next);
  }

  const char* next = nullptr;
  std::int64_t stride = 0;
  bool live = false;
};

/// Word by word, so that any strides will do and no grid is ever copied.
template <class V>
__device__ __forceinline__ void load_step_scales(const Block& block) {
  using Scales = StepScales<V>;
  constexpr int kTokenLoads = ceil_div(Scales::kTokens, 32), kWeightLoads = ceil_div(Scales::kWeights, 32);
  constexpr int kStepsPerGroup = V::variant().steps_per_group();
  const Params& params = block.params;
  const Vector* vectors = params.terms.vectors;
  const GatheredRows& gathered = params.gathered;
  const int lane = lane_index();
  Ring ring = block.stage_ring();

  block.for_each_item([&](const WorkItem& item, auto) {
    const Tile& tile = item.tile;
    const int first_group = item.steps.first / kStepsPerGroup;
    const EntryOffsets entry(params, tile.batch);
    const std::int64_t token_entry = entry[kTokenScales];
    ScaleStream tokens[kTokenLoads], weights[kWeightLoads];
#pragma unroll
    for (int i = 0; i < kTokenLoads; ++i) {
      const int index = 32 * i + lane;
      const int row = tile.row + index;
      if (index < Scales::kTokens && row < tile.end)
        tokens[i] = ScaleStream(vectors[kTokenScales], token_entry, gathered.rows ? gathered[row] : row, first_group);
    }
#pragma unroll
    for (int i = 0; i < kWeightLoads; ++i) {
      const int index = (32 * i + lane) * Scales::kGranule;
      const WeightRow at(params, tile, index);
      const std::int64_t weight_entry = entry[kWeightScales + at.side];
      if (index < params.weight_rows)
        weights[i] = ScaleStream(vectors[kWeightScales + at.side], weight_entry, at.row, first_group);
      if (weights[i].live) ptx::prefetch_to_l2(weights[i].next);
    }
    const std::int64_t token_stride = vectors[kTokenScales].group_pitch;
    ptx::wait_for_previous_kernel();
#pragma unroll 1
    for (int step = item.steps.first; step < item.steps.first + item.steps.count; ring.advance()) {
      const SharedAddress to = block.step_scales(ring.slot()) + 4 * lane;
      ring.wait_until_empty();
#pragma unroll
      for (int i = 0; i < kTokenLoads; ++i) tokens[i].copy(to + 4 * (Scales::kFirstToken + 32 * i));
#pragma unroll
      for (int i = 0; i < kWeightLoads; ++i) weights[i].copy(to + 4 * (Scales::kFirstWeight + 32 * i));
      ptx::arrive_after_copies(ring.full());
      if (++step % kStepsPerGroup != 0) continue;
#pragma unroll
      for (ScaleStream& stream : tokens) stream.next += token_stride;
#pragma unroll
      for (ScaleStream& stream : weights) stream.next += stream.stride;
    }
  });
}

}  // namespace gemm8::detail::hopper

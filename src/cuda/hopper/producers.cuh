// The producer warpgroup. Each warp feeds the consumers one thing, so that none waits for another: weights can stream
// in while the tokens still wait for the kernel that writes them.
#pragma once

#include "cuda/hopper/pipeline.cuh"
#include "cuda/ptx/dependent_launch.cuh"
#include "cuda/ptx/tma.cuh"

namespace gemm8::detail::hopper {

enum class Producer { weights, tokens, step_scales, headers };

/// The boxes of one operand that this block loads.
class BoxLoader {
 public:
  __device__ BoxLoader(const Block& block, const Source& source)
      : params_(block.params),
        source_(source),
        first_(source.box[source.multicast ? block.rank : 0]),
        second_(source.box[1]),
        both_(source.boxes == 2 && !source.multicast) {
    ptx::prefetch_map(params_.maps[first_.map]);
    if (both_) ptx::prefetch_map(params_.maps[second_.map]);
  }

  __device__ void seek(int batch_index, int row) {
    first_at_ = {first_.col, first_.row + row, params_.problem.batch.offset(batch_index, first_.batch_steps)};
    if (both_)
      second_at_ = {second_.col, second_.row + row, params_.problem.batch.offset(batch_index, second_.batch_steps)};
  }

  __device__ void prefetch(int k) const {
    ptx::prefetch_box(params_.maps[first_.map], at(first_at_, k));
    if (both_) ptx::prefetch_box(params_.maps[second_.map], at(second_at_, k));
  }

  __device__ void load(int k, SharedAddress stage, SharedAddress full) const {
    const std::uint64_t policy = source_.read_once ? ptx::kEvictFirst : ptx::kEvictNormal;
    ptx::arrive_expecting(full, source_.bytes);
    if (source_.multicast)
      ptx::load_box_to_pair(stage + first_.offset, params_.maps[first_.map], at(first_at_, k), full, policy);
    else
      ptx::load_box(stage + first_.offset, params_.maps[first_.map], at(first_at_, k), full, policy);
    if (both_) ptx::load_box(stage + second_.offset, params_.maps[second_.map], at(second_at_, k), full, policy);
  }

 private:
  __device__ static ptx::Coordinates at(ptx::Coordinates start, int k) {
    return {start.col + k, start.row, start.batch};
  }

  const Params& params_;
  const Source& source_;
  const Box &first_, &second_;
  bool both_;
  ptx::Coordinates first_at_{}, second_at_{};
};

/// One thread streams the weights, and another the tokens.
template <class V>
__device__ __forceinline__ void load_operand(const Block& block, bool weights) {
  constexpr int kStepK = V::variant().step_k();
  const Params& params = block.params;
  const bool constant = weights && params.problem.constant_b;
  BoxLoader loader(block, weights ? params.weights : params.tokens);
  Ring ring = block.stage_ring();

  block.for_each_item([&](unsigned item) {
    const Tile tile = params.schedule.tile(item, block.rank);
    loader.seek(tile.batch, weights ? tile.col : tile.row);
    if (item == blockIdx.y) {
      if (weights && tile.row < block.params.schedule.tile_m * (params.weights.multicast ? 2 : 1)) {
        const int first = constant ? params.shared.stages : 0, end = min(first + params.prefetch_steps, block.steps);
#pragma unroll 1
        for (int step = first; step < end; ++step) loader.prefetch((block.first_step + step) * kStepK);
      }
      if (!constant) ptx::wait_for_previous_kernel();
    }
#pragma unroll 1
    for (int step = 0; step < block.steps; ++step, ring.advance()) {
      ring.wait_until_empty();
      loader.load((block.first_step + step) * kStepK, block.base + ring.slot() * params.shared.stage_bytes,
                  ring.full());
    }
  });
  // A block must outlive its partner's arrivals on its barriers.
  if (weights && block.paired())
    for (int i = 0; i < params.shared.stages; ++i, ring.advance()) ring.wait_until_empty();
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

/// Where a step's scales lie within its slot, in floats.
template <class V>
struct StepScales {
  static constexpr int kGranule = V::variant().scale_granule();
  static constexpr int kTokens = V::variant().tile_m, kWeights = V::variant().tile_n / kGranule;
  static constexpr int kFirstToken = V::variant().skinny() ? kWeights : 0;
  static constexpr int kFirstWeight = V::variant().skinny() ? 0 : kTokens;
};

/// Scales that are numbers are written once, before the block's first barrier.
template <class V>
__device__ __forceinline__ void fill_constant_step_scales(const Block& block) {
  using Scales = StepScales<V>;
  const Problem& problem = block.params.problem;
  const auto fill = [&](const ScaleGrid& scale, int index) {
    if (scale.present) return;
    for (int slot = 0; slot < block.params.shared.stages; ++slot)
      ptx::shared_pointer<float>(block.step_scales(slot))[index] = scale.value;
  };
  if (threadIdx.x < Scales::kTokens) fill(problem.scale_a, Scales::kFirstToken + threadIdx.x);
  if (threadIdx.x < Scales::kWeights)
    fill(problem.weights[WeightRow(block.params, {}, threadIdx.x * Scales::kGranule).side].scale,
         Scales::kFirstWeight + threadIdx.x);
}

/// Word by word, so that any strides will do and no grid is ever copied.
template <class V>
__device__ __forceinline__ void load_step_scales(const Block& block) {
  using Scales = StepScales<V>;
  constexpr int kTokenLoads = ceil_div(Scales::kTokens, 32), kWeightLoads = ceil_div(Scales::kWeights, 32);
  constexpr int kStepsPerGroup = kGroup / V::variant().step_k();
  const Params& params = block.params;
  const Problem& problem = params.problem;
  const int lane = lane_index();
  Ring ring = block.stage_ring();

  block.for_each_item([&](unsigned item) {
    const Tile tile = params.schedule.tile(item, block.rank);
    const int first_group = block.first_step / kStepsPerGroup;
    const float *token_scales[kTokenLoads], *weight_scales[kWeightLoads];  // null where there is nothing to load
#pragma unroll
    for (int i = 0; i < kTokenLoads; ++i) {
      const int index = 32 * i + lane;
      const bool live = problem.scale_a.present && index < Scales::kTokens && tile.row + index < problem.m;
      token_scales[i] = live ? problem.scale_a.row(problem.batch, tile.batch, tile.row + index) : nullptr;
    }
#pragma unroll
    for (int i = 0; i < kWeightLoads; ++i) {
      const int index = (32 * i + lane) * Scales::kGranule;
      const WeightRow at(params, tile, index);
      const ScaleGrid& scale = problem.weights[at.side].scale;
      weight_scales[i] =
          scale.present && index < params.weight_rows ? scale.row(problem.batch, tile.batch, at.row) : nullptr;
      if (weight_scales[i]) ptx::prefetch_to_l2(weight_scales[i] + first_group * scale.col_stride);
    }
    ptx::wait_for_previous_kernel();
#pragma unroll 1
    for (int step = 0; step < block.steps; ++step, ring.advance()) {
      const int group = (block.first_step + step) / kStepsPerGroup;
      const SharedAddress to = block.step_scales(ring.slot()) + 4 * lane;
      ring.wait_until_empty();
#pragma unroll
      for (int i = 0; i < kTokenLoads; ++i)
        if (token_scales[i])
          ptx::copy_word_async(to + 4 * (Scales::kFirstToken + 32 * i),
                               token_scales[i] + group * problem.scale_a.col_stride);
#pragma unroll
      for (int i = 0; i < kWeightLoads; ++i) {
        const int side = WeightRow(params, tile, (32 * i + lane) * Scales::kGranule).side;
        const std::int64_t stride = side ? problem.weights[1].scale.col_stride : problem.weights[0].scale.col_stride;
        if (weight_scales[i])
          ptx::copy_word_async(to + 4 * (Scales::kFirstWeight + 32 * i), weight_scales[i] + group * stride);
      }
      ptx::arrive_after_copies(ring.full());
    }
  });
}

__device__ __forceinline__ void stage_scale(SharedAddress to, const Problem& problem, const ScaleGrid& scale,
                                            int batch_index, int row) {
  if (scale.present)
    ptx::copy_word_async(to, scale.row(problem.batch, batch_index, row));
  else
    *ptx::shared_pointer<float>(to) = scale.value;
}

__device__ __forceinline__ void prefetch_addend(const Params& params, const Tile& tile) {
  const Problem& problem = params.problem;
  if (problem.addend.col_stride != 1) return;
  const int bytes = min(params.schedule.tile_n, problem.n - tile.col) * size_of(problem.addend.dtype);
#pragma unroll 1
  for (int row = tile.row + lane_index(); row < min(tile.row + params.schedule.tile_m, problem.m); row += 32) {
    const char* start = problem.addend.address(problem.batch, tile.batch, row, tile.col);
#pragma unroll 1
    for (int byte = 0; byte < bytes; byte += 128) ptx::prefetch_to_l2(start + byte);
  }
}

/// Does the epilogue's address arithmetic and global reads while the tile's products run.
__device__ __forceinline__ void load_headers(const Block& block) {
  const Params& params = block.params;
  const Problem& problem = params.problem;
  const SharedLayout& shared = params.shared;
  const int lane = lane_index();
  Ring ring = block.header_ring();
  if (params.stores_by_tma) ptx::prefetch_map(params.maps[kOutMap]);

  block.for_each_item([&](unsigned item) {
    const Tile tile = params.schedule.tile(item, block.rank);
    const SharedAddress header = block.header(ring.slot());
    ptx::wait_for_previous_kernel();
    ring.wait_until_empty();
    if (shared.token_scales) {
#pragma unroll 1
      for (int i = lane; i < params.weight_rows; i += 32) {
        const WeightRow at(params, tile, i);
        stage_scale(header + shared.weight_scales + 4 * i, problem, problem.weights[at.side].scale, tile.batch, at.row);
      }
#pragma unroll 1
      for (int i = lane; i < min(params.schedule.tile_m, problem.m - tile.row); i += 32)
        stage_scale(header + shared.token_scales + 4 * i, problem, problem.scale_a, tile.batch, tile.row + i);
    }
    ptx::arrive_after_copies(ring.full());
    if (shared.bias) {
      const auto bias_of = [&](int i) -> const Matrix& {
        return problem.weights[WeightRow(params, tile, i).side].bias;
      };
      // The second loop waits for each load in turn, so let them all miss together first.
#pragma unroll 1
      for (int i = lane; i < params.weight_rows; i += 32)
        if (bias_of(i).present)
          ptx::prefetch_to_l2(bias_of(i).address(problem.batch, tile.batch, 0, WeightRow(params, tile, i).row));
#pragma unroll 1
      for (int i = lane; i < params.weight_rows; i += 32)
        ptx::shared_pointer<float>(header + shared.bias)[i] =
            vector_element(bias_of(i), problem.batch, tile.batch, WeightRow(params, tile, i).row);
    }
    if (lane == 0)
      *ptx::shared_pointer<TileHeader>(header) = {Destination(problem, tile.batch), tile,
                                                  problem.batch.offset(tile.batch, params.out_batch_steps)};
    ptx::arrive(ring.full());
    prefetch_addend(params, tile);
    ring.advance();
  });
}

template <class V>
__device__ __forceinline__ void produce(const Block& block, Producer role) {
  if (role == Producer::weights) {
    if (ptx::elect_one()) load_operand<V>(block, true);
  } else if (role == Producer::tokens) {
    if (ptx::elect_one()) load_operand<V>(block, false);
  } else if (role == Producer::headers) {
    load_headers(block);
  } else if constexpr (V::variant().scales_steps()) {
    load_step_scales<V>(block);
  }
}

}  // namespace gemm8::detail::hopper

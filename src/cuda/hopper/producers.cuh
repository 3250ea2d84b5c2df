// The producer warpgroup. Each warp feeds the consumers one thing, so that none waits for another: weights can stream
// in while the tokens still wait for the kernel that writes them.
#pragma once

#include "cuda/hopper/pipeline.cuh"
#include "cuda/ptx/dependent_launch.cuh"
#include "cuda/ptx/tma.cuh"

namespace gemm8::detail::hopper {

enum class Producer { weights, tokens, step_scales, headers };

/// A box's place for one tile.
struct BoxAt {
  __device__ BoxAt(const Params& params, const CUtensorMap& map, const Box& box, int batch_index, int row)
      : map(map),
        start{box.col, box.row + row, params.problem.batch.offset(batch_index, box.batch_steps)},
        offset(box.offset) {}
  __device__ ptx::Coordinates at(int k) const { return {start.col + k, start.row, start.batch}; }

  const CUtensorMap& map;
  ptx::Coordinates start;
  int offset;
};

/// One warp streams the weights, and another the tokens. A narrow tile's step lasts only some 200 cycles, so the loop
/// is kept free of choices, and the whole warp runs it, which keeps it in the uniform registers that TMA reads.
template <class V, bool Weights>
__device__ __forceinline__ void load_operand(const Block& block) {
  constexpr int kStepK = V::variant().step_k();
  const Params& params = block.params;
  const Source& source = Weights ? params.weights : params.tokens;
  const bool constant = Weights && params.problem.constant_b, multicast = !V::variant().skinny() && source.multicast;
  const bool both = source.boxes == 2 && !multicast, only_second = multicast && block.rank == 1;
  const std::uint64_t policy = Weights && source.read_once ? ptx::kEvictFirst : ptx::kEvictNormal;
  Ring ring = block.stage_ring();

  block.for_each_item([&](unsigned item) {
    const Tile tile = params.schedule.tile(item, block.rank);
    const bool last = !Weights && tile.row >= params.last_tile_row;
    const int row = Weights ? tile.col : min(tile.row, params.last_tile_row), first_k = block.first_step * kStepK;
    const int bytes = last ? params.last_tile_bytes : source.bytes;
    const CUtensorMap& first_map = params.maps[Weights ? kWeightMap : last ? kLastTokenMap : kTokenMap];
    const CUtensorMap& second_map = Weights && params.problem.gated() ? params.maps[kUpMap] : first_map;
    const BoxAt first(params, only_second ? second_map : first_map, source.box[only_second], tile.batch, row);
    const BoxAt second(params, second_map, source.box[1], tile.batch, row);
    if (item == blockIdx.y) {
      if (Weights && tile.row < params.schedule.tile_m * (multicast ? 2 : 1)) {
        const int begin = constant ? params.shared.stages : 0, end = min(begin + params.prefetch_steps, block.steps);
#pragma unroll 1
        for (int k = first_k + begin * kStepK; k < first_k + end * kStepK; k += kStepK) {
          if (!ptx::elect_one()) continue;
          ptx::prefetch_box(first.map, first.at(k));
          if (both) ptx::prefetch_box(second.map, second.at(k));
        }
      }
      if (last) ptx::prefetch_map(first_map);
      if (!constant) ptx::wait_for_previous_kernel();
    }
    const auto stream = [&](auto load) {
      int k = first_k;
#pragma unroll 1
      do {
        const SharedAddress stage = block.base + ring.slot() * params.shared.stage_bytes;
        ring.wait_until_empty();
        if (ptx::elect_one()) {
          ptx::arrive_expecting(ring.full(), bytes);
          load(stage, k);
        }
        ring.advance();
      } while ((k += kStepK) < first_k + block.steps * kStepK);
    };
    const auto load = [&](const BoxAt& box, SharedAddress stage, int k) {
      ptx::load_box(stage + box.offset, box.map, box.at(k), ring.full(), policy);
    };
    if (multicast)
      stream([&](SharedAddress stage, int k) {
        ptx::load_box_to_pair(stage + first.offset, first.map, first.at(k), ring.full(), policy);
      });
    else if (both)
      stream([&](SharedAddress stage, int k) { load(first, stage, k), load(second, stage, k); });
    else
      stream([&](SharedAddress stage, int k) { load(first, stage, k); });
  });
  // A block must outlive its partner's arrivals on its barriers.
  if (Weights && !V::variant().skinny() && block.paired())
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
    if (item == blockIdx.y &&
        8 * lane < params.weight_rows) {  // these come from memory, and a short tile would wait for them
      const WeightRow at(params, tile, 8 * lane);
      const Projection& weight = problem.weights[at.side];
      if (weight.scale.present) ptx::prefetch_to_l2(weight.scale.row(problem.batch, tile.batch, at.row));
    }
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
    load_operand<V, true>(block);
  } else if (role == Producer::tokens) {
    load_operand<V, false>(block);
  } else if (role == Producer::headers) {
    load_headers(block);
  } else if constexpr (V::variant().scales_steps()) {
    load_step_scales<V>(block);
  }
}

}  // namespace gemm8::detail::hopper

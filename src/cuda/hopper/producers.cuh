// The producer warpgroup. Each warp feeds the consumers one thing, so that none waits for another: weights can stream
// in while the tokens still wait for the kernel that writes them.
#pragma once

#include "cuda/hopper/pipeline.cuh"
#include "cuda/ptx/dependent_launch.cuh"
#include "cuda/ptx/tma.cuh"

namespace gemm8::detail::hopper {

enum class Producer { weights, tokens, step_scales, headers };

/// A box's place for one tile.
template <bool RowMajor>
struct BoxAt {
  __device__ BoxAt(const Params& params, const CUtensorMap& map, const Box& box, int batch_index, int row)
      : map(map),
        start{box.col, box.row + row, params.problem.batch.offset(batch_index, box.batch_steps)},
        offset(box.offset) {}
  /// The map of a row-major weight has a strip's columns, K and the strips as its axes.
  __device__ ptx::Coordinates at(int k) const {
    return RowMajor ? ptx::Coordinates{0, k, start.row / kStrip}
                    : ptx::Coordinates{start.col + k, start.row, start.batch};
  }

  const CUtensorMap& map;
  ptx::Coordinates start;
  int offset;
};

/// Sends the first steps of the block's weights to L2, so that memory is busy while the block sets itself up and the
/// previous kernel ends. L2 is coherent, so this needs no promise. One warp calls it.
template <class V>
__device__ __forceinline__ void prefetch_weights(const Block& block) {
  const Params& params = block.params;
  const Source& source = params.weights;
  if (params.problem.grouped()) return;  // which weights is not known yet
  const Tile tile = params.schedule.dense_tile(blockIdx.y, block.rank);
  if (tile.row > 0) return;  // the first row of tiles does it for all
  // Promised weights go straight to the stages, and this takes the steps after those.
  const int begin = params.problem.constant_b ? params.shared.stages : 0,
            end = min(begin + params.prefetch_steps, block.steps);
#pragma unroll 1
  for (int i = 0; i < source.boxes; ++i) {
    const BoxAt<V::variant().row_major> box(params, params.maps[i && params.problem.gated() ? kUpMap : kWeightMap],
                                            source.box[i], tile.batch, tile.col);
#pragma unroll 1
    for (int step = begin; step < end; ++step)
      if (ptx::elect_one()) ptx::prefetch_box(box.map, box.at((block.first_step + step) * V::variant().step_k()));
  }
}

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
    using Placed = BoxAt<Weights && V::variant().row_major>;
    const Placed first(params, only_second ? second_map : first_map, source.box[only_second], tile.batch, row);
    const Placed second(params, second_map, source.box[1], tile.batch, row);
    if (item == blockIdx.y) {
      if (last) ptx::prefetch_map(first_map);
      if (!constant) ptx::wait_for_previous_kernel();
    }
    const bool releases = !Weights && params.release_step >= 0 && item + params.schedule.clusters >= block.items;
    const int release_k = releases ? first_k + params.release_step * kStepK : -1;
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
        if (!Weights && k == release_k) ptx::let_next_kernel_start();
        ring.advance();
      } while ((k += kStepK) < first_k + block.steps * kStepK);
    };
    const auto load = [&](const Placed& box, SharedAddress stage, int k) {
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
      const bool live = problem.scale_a.present && index < Scales::kTokens && tile.row + index < tile.end;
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

/// A tile's share of a vector. Entries past `last` repeat it.
struct Span {
  int first, count, last;
};

__device__ __forceinline__ void stage_scales(SharedAddress to, const ScaleGrid& scale, const Batch& batch,
                                             int batch_index, Span rows) {
  if (!scale.present) {
    for (int i = lane_index(); i < rows.count; i += 32) ptx::shared_pointer<float>(to)[i] = scale.value;
    return;
  }
  const float* entry = scale.entry(batch, batch_index);
#pragma unroll 4
  for (int i = lane_index(); i < rows.count; i += 32)
    ptx::copy_word_async(to + 4 * i, entry + scale.row_offset(min(rows.first + i, rows.last)));
}

/// Up to 128 columns, whose loads are in flight together.
__device__ __forceinline__ void stage_bias(SharedAddress to, const Matrix& bias, const Batch& batch, int batch_index,
                                           Span cols) {
  constexpr int kEach = 4;
  float values[kEach]{};
  if (bias.present)
    with_wide_type(bias.dtype, [&](auto type) {
      constexpr DType kType = decltype(type)::value;
      const auto* entry = reinterpret_cast<const Bits<kType>*>(bias.address(batch, batch_index));
#pragma unroll
      for (int i = 0; i < kEach; ++i)
        values[i] = decode<kType>(entry[min(cols.first + 32 * i + lane_index(), cols.last) * bias.col_stride]);
    });
#pragma unroll
  for (int i = 0; i < kEach; ++i)
    if (32 * i + lane_index() < cols.count) ptx::shared_pointer<float>(to)[32 * i + lane_index()] = values[i];
}

__device__ __forceinline__ void prefetch_addend(const Params& params, const Tile& tile) {
  const Problem& problem = params.problem;
  if (problem.addend.col_stride != 1) return;
  const int bytes = min(params.schedule.tile_n, problem.n - tile.col) * size_of(problem.addend.dtype);
#pragma unroll 1
  for (int row = tile.row + lane_index(); row < min(tile.row + params.schedule.tile_m, tile.end); row += 32) {
    const char* start = problem.addend.address(problem.batch, tile.batch, row, tile.col);
#pragma unroll 1
    for (int byte = 0; byte < bytes; byte += 128) ptx::prefetch_to_l2(start + byte);
  }
}

/// Does the epilogue's address arithmetic and global reads while the tile's products run.
template <class V>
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
    if constexpr (!V::variant().scales_steps())
      stage_scales(header + shared.token_scales, problem.scale_a, problem.batch, tile.batch,
                   {tile.row, min(params.schedule.tile_m, tile.end - tile.row), tile.end - 1});
    const Span cols{tile.col, params.schedule.tile_n, problem.n - 1};
#pragma unroll 1
    for (int side = 0; side < problem.projections(); ++side) {
      const Projection& weight = problem.weights[side];
      const SharedAddress vectors = header + 4 * side * cols.count;
      if constexpr (!V::variant().scales_steps())
        stage_scales(vectors + shared.weight_scales, weight.scale, problem.batch, tile.batch, cols);
#pragma unroll 1
      for (int done = 0; shared.bias && done < cols.count; done += 128)
        stage_bias(vectors + shared.bias + 4 * done, weight.bias, problem.batch, tile.batch,
                   {cols.first + done, cols.count - done, cols.last});
    }
    ptx::arrive_after_copies(ring.full());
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
    load_headers<V>(block);
  } else if constexpr (V::variant().scales_steps()) {
    load_step_scales<V>(block);
  }
}

}  // namespace gemm8::detail::hopper

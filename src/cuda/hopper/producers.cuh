// The producer warpgroup. Each warp feeds the consumers one thing, so that none waits for another: weights can stream
// in while the tokens still wait for the kernel that writes them.
#pragma once

#include "cuda/hopper/opening.cuh"
#include "cuda/hopper/wide_plain.cuh"
#include "cuda/ptx/dependent_launch.cuh"
#include "cuda/ptx/tma.cuh"

namespace gemm8::detail::hopper {

enum class Producer { weights, tokens, step_scales, headers };

/// A box's place for one tile.
struct PlacedBox {
  __device__ ptx::Coordinates at(int k) const { return at_k(start, k, row_major); }

  const CUtensorMap& map;
  ptx::Coordinates start;
  int offset;
  bool row_major;
};

/// One operand's loads for one tile.
template <class V>
struct Feed {
  __device__ Feed(const Block& block, const Tile& tile, bool weights)
      : source(block.params.sources[weights]),
        last(!weights && tile.row >= block.params.last_tile_row),
        multicast(!V::variant().skinny() && source.multicast),
        both(source.boxes == 2 && !multicast),
        bytes(last ? block.params.last_tile_bytes : source.bytes),
        policy(source.read_once ? ptx::kEvictFirst : ptx::kEvictNormal),
        first(place(block.params, tile, weights, multicast ? block.rank : 0)),
        second(place(block.params, tile, weights, 1)) {}

  /// Calls `use(load)` with the one `load(stage, k, barrier)` that fits, so that a loop in it has no choice to make.
  template <class Use>
  __device__ __forceinline__ void with_loader(Use&& use) const {
    const auto load = [&](const PlacedBox& box, SharedAddress stage, int k, SharedAddress barrier) {
      ptx::load_box(stage + box.offset, box.map, box.at(k), barrier, policy);
    };
    if (multicast)
      use([&](SharedAddress stage, int k, SharedAddress barrier) {
        ptx::load_box_to_pair(stage + first.offset, first.map, first.at(k), barrier, policy);
      });
    else if (both)
      use([&](auto... where) { load(first, where...), load(second, where...); });
    else
      use([&](auto... where) { load(first, where...); });
  }

  const Source& source;
  bool last, multicast, both;
  int bytes;
  std::uint64_t policy;
  PlacedBox first, second;

 private:
  __device__ PlacedBox place(const Params& params, const Tile& tile, bool weights, int index) const {
    const Box& box = source.box[index];
    const MapIndex map = last ? kLastTokenMap : box.map;
    return {params.maps[map],
            {box.col, box.row + (weights ? tile.col : min(tile.row, params.last_tile_row)),
             tile.batch ? params.problem.batch.offset(tile.batch, params.batch_steps[map]) : 0},
            box.offset,
            V::variant().row_major && weights};
  }
};

/// One warp streams the weights, and another the tokens. A narrow tile's step lasts only some 200 cycles, so the loop
/// is kept free of choices, and the whole warp runs it, which keeps it in the uniform registers that TMA reads.
template <class V, bool Weights>
__device__ __forceinline__ void load_operand(const Block& block) {
  constexpr int kStepK = V::variant().step_k();
  const Params& params = block.params;
  const int first_k = block.first_step * kStepK, end_k = first_k + block.steps * kStepK;
  Ring ring = block.stage_ring();
  ring.skip(block.first_stages);

  block.for_each_item([&](unsigned item) {
    const Feed<V> feed(block, params.schedule.tile(item, block.rank), Weights);
    int k = first_k;
    if (item == blockIdx.y) {
      k += block.first_stages * kStepK;
      if (!feed.source.constant) {
        ptx::wait_for_previous_kernel();
        // If all blocks filled their rings at once, a late block's first load would wait at the end of a long queue.
        if (params.opening.paces && block.first_stages > 0) block.stage_ring().wait_until_full();
      }
    }
    const bool releases = !Weights && params.release_step >= 0 && block.is_last(item);
    const int release_k = releases ? max(k, first_k + params.release_step * kStepK) : -1;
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

/// Scales that are numbers are written once, by the consumers.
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

/// One row's scales along K. By default there is nothing to load.
struct ScaleStream {
  ScaleStream() = default;
  __device__ ScaleStream(const ScaleGrid& scale, const Batch& batch, int batch_index, int row, int first_group)
      : next(scale.row(batch, batch_index, row) + first_group * scale.col_stride),
        stride(scale.col_stride),
        live(scale.present) {}

  __device__ void copy(SharedAddress to) const {
    if (live) ptx::copy_word_async(to, next);
  }

  const float* next = nullptr;
  std::int64_t stride = 0;
  bool live = false;
};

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
    ScaleStream tokens[kTokenLoads], weights[kWeightLoads];
#pragma unroll
    for (int i = 0; i < kTokenLoads; ++i) {
      const int index = 32 * i + lane;
      if (index < Scales::kTokens && tile.row + index < tile.end)
        tokens[i] = ScaleStream(problem.scale_a, problem.batch, tile.batch, tile.row + index, first_group);
    }
#pragma unroll
    for (int i = 0; i < kWeightLoads; ++i) {
      const int index = (32 * i + lane) * Scales::kGranule;
      const WeightRow at(params, tile, index);
      if (index < params.weight_rows)
        weights[i] = ScaleStream(problem.weights[at.side].scale, problem.batch, tile.batch, at.row, first_group);
      if (weights[i].live) ptx::prefetch_to_l2(weights[i].next);
    }
    const std::int64_t token_stride = problem.scale_a.col_stride;
    ptx::wait_for_previous_kernel();
#pragma unroll 1
    for (int step = block.first_step; step < block.first_step + block.steps; ring.advance()) {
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
  struct {
    Ring ring;
    ptx::Coordinates at;
    int rows;
  } staged{ring, {}, 0};  // the tile before
  if (params.stores_by_tma) ptx::prefetch_map(params.maps[kOutMap]);
  if (!V::variant().skinny() && V::variant().tile_n % kChunk && params.shortcut == Shortcut::plain)
    ptx::prefetch_map(params.maps[kNarrowOutMap]);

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
    const int out_batch = problem.batch.offset(tile.batch, params.batch_steps[kOutMap]);
    const int plain_rows = V::variant().skinny() ? 0 : plain_rows_of(params, tile);
    if (lane == 0)
      *ptx::shared_pointer<TileHeader>(header) = {Destination(problem, tile.batch), tile, out_batch, plain_rows};
    // The header also tells the consumers that their boxes are free again.
    if (staged.rows > 0) {
      staged.ring.wait_until_released();
      store_tile<V>(block, staged.at, staged.rows);
    }
    staged = {ring, {tile.col, tile.row, out_batch}, plain_rows};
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

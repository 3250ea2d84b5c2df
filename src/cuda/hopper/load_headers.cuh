// The producer of what each tile's epilogue needs.
#pragma once

#include "cuda/hopper/outboxes.cuh"
#include "cuda/ptx/dependent_launch.cuh"

namespace gemm8::detail::hopper {

/// A tile's share of a vector. Entries past `last` repeat it.
struct Span {
  int first, count, last;
};

__device__ __forceinline__ void copy_scales(SharedAddress to, const ScaleGrid& scale, const Batch& batch,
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
__device__ __forceinline__ void copy_bias(SharedAddress to, const Matrix& bias, const Batch& batch, int batch_index,
                                          Span cols) {
  constexpr int kEach = 4;
  float values[kEach]{};
  if (bias.present)
    with_unquantized_type(bias.dtype, [&](auto type) {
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

/// Does the epilogue's address arithmetic and global reads while the tile's products run, and stores the tile before.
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
  } previous{ring, {}, 0};  // the tile that is in the outboxes
  constexpr bool kWide = !V::variant().skinny();
  const Output& output = params.output;
  if (kWide && output.aligned) ptx::prefetch_map(params.maps[kOutMap]);
  if (kWide && (output.holds_addend || output.tma_boxes > output.whole_boxes))
    ptx::prefetch_map(params.maps[kAddendMap]);

  block.for_each_item([&](const WorkItem& item, auto) {
    const Tile& tile = item.tile;
    const SharedAddress header = block.header(ring.slot());
    // The weights' scales come from memory, and a short first tile would end before they had.
    if (item.first && 8 * lane < params.weight_rows) {
      const WeightRow at(params, tile, 8 * lane);
      const Projection& weight = problem.weights[at.side];
      if (weight.scale.present) ptx::prefetch_to_l2(weight.scale.row(problem.batch, tile.batch, at.row));
    }
    ptx::wait_for_previous_kernel();
    ring.wait_until_empty();
    if constexpr (!V::variant().scales_steps())
      copy_scales(header + shared.token_scales, problem.scale_a, problem.batch, tile.batch,
                  {tile.row, min(params.schedule.tile_m, tile.end - tile.row), tile.end - 1});
    const Span cols{tile.col, params.schedule.tile_n, problem.n - 1};
#pragma unroll 1
    for (int side = 0; side < problem.projections(); ++side) {
      const Projection& weight = problem.weights[side];
      const SharedAddress vectors = header + 4 * side * cols.count;
      if constexpr (!V::variant().scales_steps())
        copy_scales(vectors + shared.weight_scales, weight.scale, problem.batch, tile.batch, cols);
#pragma unroll 1
      for (int done = 0; shared.bias && done < cols.count; done += 128)
        copy_bias(vectors + shared.bias + 4 * done, weight.bias, problem.batch, tile.batch,
                  {cols.first + done, cols.count - done, cols.last});
    }
    ptx::arrive_after_copies(ring.full());
    const int out_batch = problem.batch.offset(tile.batch, params.batch_steps[kOutMap]);
    const int tma_rows = kWide ? tma_rows_of(params, tile) : 0;
    if (lane == 0)
      *ptx::shared_pointer<TileHeader>(header) = {Destination(problem, tile.batch), tile, out_batch, tma_rows};
    // A full header also tells the consumers that their outboxes are free again, or hold this tile's addend.
    if (kWide && output.stores_in_flight && !item.first) {
      previous.ring.wait_until_released();
      store_tile(block, previous.at, previous.rows);
    }
    previous = {ring, {tile.col, tile.row, out_batch}, tma_rows};
    if (kWide && output.holds_addend)
      load_addend(block, {tile.col, tile.row, problem.batch.offset(tile.batch, params.batch_steps[kAddendMap])},
                  min(params.schedule.tile_m, tile.end - tile.row), ring.full());
    ptx::arrive(ring.full());
    if (!output.holds_addend) prefetch_addend(params, tile);
    ring.advance();
  });
}

}  // namespace gemm8::detail::hopper

// The producer of what each tile's epilogue needs. A short product ends some 4000 cycles after it starts, and one warp
// takes about ten cycles for an instruction that it has not fetched before. So this code is kept short, and the host
// works out all that it can.
#pragma once

#include "cuda/hopper/outboxes.cuh"
#include "cuda/hopper/vectors.cuh"
#include "cuda/ptx/dependent_launch.cuh"

namespace gemm8::detail::hopper {

/// A tile's share of a vector. Entries past `last` repeat it.
struct Span {
  int first, count, last;
};

/// Calls `body(i, index)` for the `i`th of this lane's entries, which is the span's `index`th. `Most` bounds its count.
template <int Most, class Body>
__device__ __forceinline__ void for_each_entry(Span span, Body&& body) {
#pragma unroll
  for (int i = 0; i < ceil_div(Most, 32); ++i)
    if (const int index = 32 * i + lane_index(); index < span.count) body(i, index);
}

template <int Most>
__device__ __forceinline__ void copy_scales(SharedAddress to, const Vector& scale, std::int64_t entry, Span rows) {
  if (!scale.data) {
    const float value = scale.value;
    return for_each_entry<Most>(rows, [&](int, int index) { ptx::shared_pointer<float>(to)[index] = value; });
  }
#pragma unroll
  for (int i = 0; i < ceil_div(Most, 32); ++i) {
    const int index = 32 * i + lane_index();
    const char* from = address_in(scale, entry, min(rows.first + index, rows.last));
    ptx::settle(from);  // inside the branch, each copy would read the vector's fields anew
    if (index < rows.count) ptx::copy_word_async(to + 4 * index, from);
  }
}

/// An absent bias is -0, which changes no sum, not even the sign of a zero.
template <int Most>
__device__ __forceinline__ void copy_bias(SharedAddress to, const Vector& bias, std::int64_t entry, Span cols) {
  float values[ceil_div(Most, 32)];
#pragma unroll
  for (float& value : values) value = -0.F;
  if (bias.data)
    with_unquantized_type(bias.dtype, [&](auto type) {
      constexpr DType kType = decltype(type)::value;
#pragma unroll  // with no branch between them, the loads are in flight together
      for (int i = 0; i < ceil_div(Most, 32); ++i) {
        const char* from = bias.data + entry + min(cols.first + 32 * i + lane_index(), cols.last) * bias.row_pitch;
        values[i] = decode<kType>(*reinterpret_cast<const Bits<kType>*>(from));
      }
    });
  for_each_entry<Most>(cols, [&](int i, int index) { ptx::shared_pointer<float>(to)[index] = values[i]; });
}

/// For an addend that the consumers read from global memory themselves.
__device__ __forceinline__ void prefetch_addend(const Params& params, const Tile& tile, const char* addend) {
  const Destination& destination = params.terms.destination;
  const int size = size_of(destination.addend_dtype);
  const int bytes =
      destination.addend_col_stride == 1 ? min(params.schedule.tile_n, params.problem.n - tile.col) * size : 0;
#pragma unroll 1
  for (int row = tile.row + lane_index(); row < min(tile.row + params.schedule.tile_m, tile.end); row += 32) {
    const char* start = addend + (row * destination.addend_row_stride + tile.col) * size;
#pragma unroll 1
    for (int byte = 0; byte < bytes; byte += 128) ptx::prefetch_to_l2(start + byte);
  }
}

/// Does the epilogue's address arithmetic and global reads while the tile's products run, and stores the tile before.
template <class V>
__device__ __forceinline__ void load_headers(const Block& block) {
  constexpr Variant kVariant = V::variant();
  constexpr bool kHasOutboxes = !kVariant.skinny(), kScales = !kVariant.scales_steps();
  constexpr int kBiasesAtOnce = kVariant.tile_n < 128 ? kVariant.tile_n : 128;  // a producer has few registers
  const Params& params = block.params;
  const Terms& terms = params.terms;
  const SharedLayout& shared = params.shared;
  const Output& output = params.output;
  Ring ring = block.header_ring();
  struct {
    Ring ring;
    ptx::Coordinates at;
    int rows;
  } previous{ring, {}, 0};  // the tile that is in the outboxes
  if (kHasOutboxes && output.aligned) ptx::prefetch_map(params.maps[kOutMap]);
  if (kHasOutboxes && (output.holds_addend || output.has_narrow_box)) ptx::prefetch_map(params.maps[kAddendMap]);

  block.for_each_item([&](const WorkItem& item, auto) {
    const Tile& tile = item.tile;
    const EntryOffsets entry(params, tile.batch);
    const SharedAddress start = block.header(ring.slot());
    const Span cols{tile.col, params.schedule.tile_n, params.problem.n - 1};
    ring.wait_until_empty();
    ptx::wait_for_previous_kernel();
    // The weights' vectors go first, since they come from memory and the tokens' from L2.
#pragma unroll 1
    for (int side = 0; side < params.problem.projections(); ++side)
      if constexpr (kScales)
        copy_scales<kVariant.tile_n>(start + shared.weight_scales + 4 * side * cols.count,
                                     terms.vectors[kWeightScales + side], entry[kWeightScales + side], cols);
    if (kScales && !block.gathers)
      copy_scales<kVariant.tile_m>(start + shared.token_scales, terms.vectors[kTokenScales], entry[kTokenScales],
                                   {tile.row, min(kVariant.tile_m, tile.end - tile.row), tile.end - 1});
    ptx::arrive_after_copies(ring.full());

    TileHeader header{terms.destination, tile, map_batch(params, tile, kOutMap),
                      kHasOutboxes ? tma_rows_of(params, tile) : 0};
    header.destination.out += entry[kOut];
    header.destination.addend += entry[kAddend];
    if (terms.out_scale) header.destination.inverse_scale = 1 / *terms.out_scale;
    if (lane_index() == 0) *ptx::shared_pointer<TileHeader>(start) = header;
#pragma unroll 1
    for (int side = 0; shared.bias && side < params.problem.projections(); ++side)
#pragma unroll 1
      for (int done = 0; done < cols.count; done += kBiasesAtOnce)
        copy_bias<kBiasesAtOnce>(start + shared.bias + 4 * (side * cols.count + done), terms.vectors[kBiases + side],
                                 entry[kBiases + side], {cols.first + done, cols.count - done, cols.last});

    // A full header also tells the consumers that their outboxes are free again, or hold this tile's addend.
    if (kHasOutboxes && output.stores_in_flight && !item.first) {
      previous.ring.wait_until_released();
      store_tile<V>(block, previous.at, previous.rows);
    }
    previous = {ring, {tile.col, tile.row, header.out_batch}, header.tma_rows};
    if (kHasOutboxes && output.holds_addend)
      load_addend<V>(block, {tile.col, tile.row, map_batch(params, tile, kAddendMap)},
                     min(kVariant.tile_m, tile.end - tile.row), ring.full());
    ptx::arrive(ring.full());
    if (terms.destination.addend && !output.holds_addend)
      prefetch_addend(params, tile, terms.destination.addend + entry[kAddend]);
    ring.advance();
  });
}

/// Sends the first tile's weight scales to L2, so that they are there when the previous kernel ends.
__device__ __forceinline__ void prefetch_weight_scales(const Block& block) {
  const Params& params = block.params;
  const Tile tile = block.first_item().tile;
  const WeightRow at(params, tile, 8 * lane_index());
  const Vector& scale = params.terms.vectors[kWeightScales + at.side];
  const std::int64_t entry = EntryOffsets(params, tile.batch)[kWeightScales + at.side];
  if (8 * lane_index() < params.weight_rows && scale.data) ptx::prefetch_to_l2(address_in(scale, entry, at.row));
}

}  // namespace gemm8::detail::hopper

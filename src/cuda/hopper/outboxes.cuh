// A tile's way out of `wide` and `turned`. The consumers write it to outboxes in shared memory, 128 bytes of each row
// to an outbox, and TMA takes them from there. In `wide` an outbox has one warp's 16 rows, and in `turned` all the
// rows.
//
// All blocks end their tiles at about the same time, and if they all stored at once, memory would hold them up for
// thousands of cycles. So the outboxes hold a whole tile where they can. The consumers go straight on to the next tile,
// and a producer warp spreads the stores over that tile's time.
#pragma once

#include "cuda/hopper/pipeline.cuh"
#include "cuda/ptx/tma.cuh"

namespace gemm8::detail::hopper {

__device__ __forceinline__ SharedAddress outbox_of(const Block& block, int row, int slot) {
  return block.base + block.params.shared.epilogue + row * kRowBytes + slot * block.params.shared.outbox_pitch;
}

/// An outbox is swizzled as TMA expects, which also keeps a warp's stores out of each other's banks.
__device__ __forceinline__ SharedAddress in_outbox(SharedAddress outbox, int row, int byte) {
  return outbox + row * kRowBytes + (byte ^ row % 8 * 16);
}

/// How many of a tile's first rows TMA may store. It clips a box at the output's edge only in whole pieces of 16 bytes,
/// and not at all where a segment ends.
__device__ __forceinline__ int tma_rows_of(const Params& params, const Tile& tile) {
  const int columns = min(params.schedule.tile_n, params.problem.n - tile.col);
  if (!params.output.aligned || columns * params.output.element_bytes % 16 != 0) return -1;
  const int rows = min(params.schedule.tile_m, tile.end - tile.row);
  return params.schedule.lists_rows() ? rows / kWarpRows * kWarpRows : rows;
}

/// Where the `box`th outbox of a tile's `row` lies in the output or the addend.
__device__ __forceinline__ ptx::Coordinates outbox_place(const Params& params, ptx::Coordinates tile, int row,
                                                         int box) {
  return {tile.col + box * params.output.box_columns, tile.row + row, tile.batch};
}

/// One thread calls this. Only a box that follows the whole ones is `narrow`.
__device__ __forceinline__ void store_outbox(const Block& block, ptx::Coordinates tile, int row, int box,
                                             bool narrow = false) {
  const Params& params = block.params;
  ptx::store_box(params.maps[narrow ? kNarrowOutMap : kOutMap], outbox_place(params, tile, row, box),
                 outbox_of(block, row, box % kOutboxSlots));
}

/// A producer warp stores a tile that another follows, a few outboxes at a time: the next tile's loads would otherwise
/// queue behind them all. Where K is short the consumers wait for these stores, so the inner loop has no choice of map.
template <class V>
__device__ __forceinline__ void store_tile(const Block& block, ptx::Coordinates tile, int rows) {
  const Output& output = block.params.output;
  const int most_in_flight = output.stores_in_flight;
  int in_flight = 0;
  const auto store_rows = [&](int box, bool narrow) {
#pragma unroll 1
    for (int row = 0; row < rows; row += outbox_rows(V::variant())) {
      if (in_flight++ == most_in_flight) ptx::wait_for_store_reads<0>(), in_flight = 1;
      if (ptx::elect_one()) store_outbox(block, tile, row, box, narrow);
      ptx::commit_stores();
    }
  };
  ptx::order_before_tma();
#pragma unroll 1
  for (int box = 0; box < output.whole_boxes; ++box) store_rows(box, false);
  if (V::variant().tile_n % kChunk != 0 && output.has_narrow_box) store_rows(output.whole_boxes, true);
  ptx::wait_for_store_reads<0>();
  __syncwarp();
}

/// A producer warp brings a tile's addend into the outboxes while the tile is multiplied. The epilogue then finds each
/// addend where its result will go, and never waits for memory. `barrier` counts the bytes.
template <class V>
__device__ __forceinline__ void load_addend(const Block& block, ptx::Coordinates tile, int rows,
                                            SharedAddress barrier) {
  const Params& params = block.params;
  const int columns = min(params.schedule.tile_n, params.problem.n - tile.col);  // negative in a pair's spare tile
  const int boxes = (max(columns, 0) * params.output.element_bytes + kRowBytes - 1) / kRowBytes;
#pragma unroll 1
  for (int row = 0; row < rows; row += outbox_rows(V::variant())) {
    __nanosleep(params.output.addend_pause_ns);  // leaves most of the bandwidth to the operands
    if (!ptx::elect_one()) continue;
    ptx::expect_bytes(barrier, boxes * outbox_rows(V::variant()) * kRowBytes);
#pragma unroll 1
    for (int box = 0; box < boxes; ++box)
      ptx::load_box(outbox_of(block, row, box), params.maps[kAddendMap], outbox_place(params, tile, row, box), barrier,
                    ptx::kEvictFirst);
  }
  __syncwarp();
}

/// A warp copies `rows` x `columns` of an outbox with ordinary stores, where TMA would write too much or cannot write.
/// `Vectors` says that the rows are known to be aligned, and whole multiples of 16 bytes.
template <bool Vectors = false>
__device__ __forceinline__ void copy_outbox(const Output& output, SharedAddress outbox, const Destination& destination,
                                            Place at, int rows, int columns) {
  const int size = output.element_bytes, lane = ptx::lane_index_here();
  char* out = destination.out + (at.row * destination.row_stride + at.col * destination.col_stride) * size;
  const std::int64_t pitch = destination.row_stride * size;
  if (Vectors || (output.aligned && columns * size % 16 == 0)) {
    const int byte = lane % 8 * 16;
#pragma unroll
    for (int i = 0, row = lane / 8; i < kWarpRows / 4; ++i, row += 4)
      if (row < rows && byte < columns * size)
        *reinterpret_cast<uint4*>(out + row * pitch + byte) = *ptx::shared_pointer<uint4>(in_outbox(outbox, row, byte));
    return;
  }
  const auto copy_elements = [&]<class Element>(Element) {
#pragma unroll 1
    for (int column = lane; column < columns; column += 32)
#pragma unroll 4
      for (int row = 0; row < rows; ++row)
        reinterpret_cast<Element*>(out + row * pitch)[column * destination.col_stride] =
            *ptx::shared_pointer<Element>(in_outbox(outbox, row, column * sizeof(Element)));
  };
  size == 1 ? copy_elements(std::uint8_t{}) : size == 2 ? copy_elements(std::uint16_t{}) : copy_elements(0U);
}

}  // namespace gemm8::detail::hopper

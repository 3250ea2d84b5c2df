// `wide`'s commonest output: scaled, perhaps biased, and 16 bits wide. The whole tile is staged at once, with a box for
// each warp and chunk, so the consumers never wait for TMA.
#pragma once

#include "cuda/hopper/pipeline.cuh"
#include "cuda/ptx/tma.cuh"

namespace gemm8::detail::hopper {

__device__ __forceinline__ SharedAddress staging_box(const Block& block, int warp, int box) {
  return block.base + block.params.shared.epilogue + warp * kStagingBytes + box * block.params.shared.box_pitch;
}

/// A box has 16 rows of `Pitch` bytes, swizzled as TMA expects, which also keeps stores off each other's banks.
template <int Pitch>
__device__ __forceinline__ SharedAddress in_box(SharedAddress box, int row, int byte) {
  return box + row * Pitch + (byte ^ (row * Pitch >> 3 & (Pitch - 16)));
}

/// This thread's two entries of one of a header's vectors, among the eight from `column` on.
__device__ __forceinline__ float2 pair_of(SharedAddress vector, int column) {
  return ptx::load_pair(vector + 4 * column + lane_index() % 4 * 8);
}

/// The scales of this thread's two rows.
template <class V>
__device__ __forceinline__ float2 row_scales_of(const Block& block, SharedAddress header, int warp) {
  if constexpr (V::variant().scales_steps()) return {1, 1};
  const float* scales = ptx::shared_pointer<float>(header + block.params.shared.token_scales);
  const int row = warp * kWarpRows + lane_index() / 4;
  return {scales[row], scales[row + 8]};
}

/// TMA clips a box at the output's edge in whole pieces of 16 bytes, and not at all where a group ends.
__device__ __forceinline__ int plain_rows_of(const Params& params, const Tile& tile) {
  if (params.shortcut != Shortcut::plain || min(params.schedule.tile_n, params.problem.n - tile.col) % 8 != 0) return 0;
  const int rows = min(params.schedule.tile_m, tile.end - tile.row);
  return params.problem.grouped() ? rows / kWarpRows * kWarpRows : rows;
}

/// Stages one warp's rows, from the first column to the last. The vectors are read a piece ahead of their use.
template <class V, bool Biased>
class PlainWriter {
  static constexpr int kWidth = V::variant().tile_n, kPiece = 16;
  static constexpr bool kScales = !V::variant().scales_steps();

 public:
  __device__ PlainWriter(const Block& block, SharedAddress header, int warp)
      : block_(block),
        header_(header),
        warp_(warp),
        row_scales_(row_scales_of<V>(block, header, warp)),
        next_(vectors_at(0)) {}

  template <int First, int End, class Accumulator>
  __device__ __forceinline__ void stage(const Accumulator (&total)[kWidth / 2]) {
#pragma unroll
    for (int column = First; column < End; column += kPiece) {
      const Vectors vectors = next_;
      if (column + kPiece < kWidth) next_ = vectors_at(column + kPiece);
      std::uint32_t packed[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const Accumulator* sums = total + column / 2 + 2 * i;
        const float row_scale = i % 2 ? row_scales_.y : row_scales_.x;
        const float2 scale = vectors.scales[i / 2], bias = vectors.bias[i / 2];
        packed[i] = encode_pair<V::variant().usual_output()>(fmaf(sums[0] * row_scale, scale.x, bias.x),
                                                             fmaf(sums[1] * row_scale, scale.y, bias.y));
      }
      const int chunk = column / kChunk, pitch = 2 * min(kChunk, kWidth - chunk * kChunk);
      const int row = lane_index() % 16, byte = column % kChunk * 2 + lane_index() / 16 * 16;
      const SharedAddress box = staging_box(block_, warp_, chunk);
      ptx::store_matrices(pitch == kRowBytes ? in_box<kRowBytes>(box, row, byte) : box + row * pitch + byte, packed);
    }
  }

 private:
  struct Vectors {
    float2 scales[2], bias[2];
  };

  __device__ __forceinline__ Vectors vectors_at(int column) const {
    const SharedLayout& shared = block_.params.shared;
    Vectors vectors;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      vectors.scales[i] = kScales ? pair_of(header_ + shared.weight_scales, column + 8 * i) : float2{1, 1};
      vectors.bias[i] = Biased ? pair_of(header_ + shared.bias, column + 8 * i) : float2{-0.F, -0.F};
    }
    return vectors;
  }

  const Block& block_;
  SharedAddress header_;
  int warp_;
  float2 row_scales_;
  Vectors next_;
};

/// Calls `use(writer)`, compiled with and without a bias.
template <class V, class Use>
__device__ __forceinline__ void with_plain_writer(const Block& block, SharedAddress header, int warp, Use&& use) {
  if (block.params.shared.bias)
    use(PlainWriter<V, true>(block, header, warp));
  else
    use(PlainWriter<V, false>(block, header, warp));
}

/// One thread calls this.
template <class V>
__device__ __forceinline__ void store_chunk(const Block& block, ptx::Coordinates tile, int warp, int chunk) {
  constexpr int kWidth = V::variant().tile_n;
  ptx::store_box(block.params.maps[kWidth % kChunk != 0 && chunk == kWidth / kChunk ? kNarrowOutMap : kOutMap],
                 {tile.col + chunk * kChunk, tile.row + warp * kWarpRows, tile.batch}, staging_box(block, warp, chunk));
}

/// A producer warp stores a tile that another follows, since a store blocks its warp while TMA's queue is full. It
/// spreads them over the next tile's time, whose loads would otherwise queue behind them.
template <class V>
__device__ __forceinline__ void store_tile(const Block& block, ptx::Coordinates tile, int rows) {
  ptx::publish_to_tma();
  int in_flight = 0;
#pragma unroll 1
  for (int chunk = 0; chunk * kChunk < V::variant().tile_n; ++chunk)
#pragma unroll 1
    for (int warp = 0; warp * kWarpRows < rows; ++warp) {
      if (in_flight++ == block.params.stores_in_flight) ptx::wait_for_store_reads<0>(), in_flight = 1;
      if (ptx::elect_one()) store_chunk<V>(block, tile, warp, chunk);
      ptx::commit_stores();
    }
  ptx::wait_for_store_reads<0>();
  __syncwarp();
}

/// A consumer warp's whole plain epilogue. If it `stores` the tile itself, as it does the block's last, something is
/// waiting for that, so the first chunk leaves at once.
template <class V, class Accumulator>
__device__ __forceinline__ void finish_plain(const Block& block, const Accumulator (&total)[V::variant().tile_n / 2],
                                             SharedAddress header_address, int warp, bool stores) {
  constexpr int kWidth = V::variant().tile_n, kFirstColumns = kWidth < kChunk ? kWidth : kChunk;
  const TileHeader& header = *ptx::shared_pointer<TileHeader>(header_address);
  const ptx::Coordinates tile{header.tile.col, header.tile.row, header.out_batch};
  const auto send = [&](int first, int end) {
    ptx::publish_to_tma();
    __syncwarp();
    if (ptx::elect_one()) {
#pragma unroll
      for (int chunk = first; chunk < end; ++chunk) store_chunk<V>(block, tile, warp, chunk);
    }
    ptx::commit_stores();
  };
  with_plain_writer<V>(block, header_address, warp, [&](auto writer) {
    writer.template stage<0, kFirstColumns>(total);
    if (stores) send(0, 1);
    writer.template stage<kFirstColumns, kWidth>(total);
  });
  if (kWidth > kChunk && stores) send(1, ceil_div(kWidth, kChunk));
}

}  // namespace gemm8::detail::hopper

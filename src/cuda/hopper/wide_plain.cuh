// `wide`'s commonest output: scaled, perhaps biased, and of 16 bits. It is straight code with no branch, so that it
// can run between the wgmmas that open the next tile.
#pragma once

#include "cuda/hopper/fragments.cuh"
#include "cuda/hopper/outboxes.cuh"

namespace gemm8::detail::hopper {

/// The scales of this thread's two rows.
template <class V>
__device__ __forceinline__ float2 row_scales_of(const Block& block, SharedAddress header, int warp,
                                                int lane = lane_index()) {
  if constexpr (V::variant().scales_steps()) return {1, 1};
  const float* scales = ptx::shared_pointer<float>(header + block.params.shared.token_scales);
  const int row = warp * kWarpRows + lane / 4;
  return {scales[row], scales[row + 8]};
}

/// Fills one warp's outboxes, from the first column to the last. The vectors are read a piece ahead of their use.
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
  __device__ __forceinline__ void write(const Accumulator (&total)[kWidth / 2]) {
#pragma unroll
    for (int column = First; column < End; column += kPiece) {
      const Vectors vectors = next_;
      if (column + kPiece < kWidth) next_ = vectors_at(column + kPiece);
      float values[kPiece / 2];
      finish_run<plain_recipe(Biased ? When::always : When::never)>(
          block_.params.finishing(), Run<Accumulator>{total + column / 2, row_scales_, vectors}, values);
      const auto packed = Packet<V::variant().usual_output(), kPiece / 2>::of(values);
      const int chunk = column / kChunk, pitch = 2 * min(kChunk, kWidth - chunk * kChunk);
      const int row = lane_index() % 16, byte = column % kChunk * 2 + lane_index() / 16 * 16;
      const SharedAddress box = outbox_of(block_, warp_ * kWarpRows, chunk);
      ptx::store_matrices(pitch == kRowBytes ? in_outbox(box, row, byte) : box + row * pitch + byte, packed.words);
    }
  }

 private:
  struct Vectors {
    float2 scales[2], bias[2];
  };

  /// This thread's share of a piece: two columns of two rows, twice.
  template <class Accumulator>
  struct Run {
    using Values = float[kPiece / 2];

    __device__ static constexpr bool fuses_bias(int) { return true; }
    __device__ __forceinline__ void sums(int, Values& values) const {
#pragma unroll
      for (int i = 0; i < kPiece / 2; ++i) values[i] = total[i] * (i & 2 ? row_scales.y : row_scales.x);
    }
    __device__ __forceinline__ void scales(int, Values& values) const {
      spread(values, [&](int i) { return vectors.scales[i]; });
    }
    __device__ __forceinline__ void biases(int, Values& values) const {
      spread(values, [&](int i) { return vectors.bias[i]; });
    }

    const Accumulator* total;
    float2 row_scales;
    const Vectors& vectors;
  };

  __device__ __forceinline__ Vectors vectors_at(int column) const {
    const SharedLayout& shared = block_.params.shared;
    Vectors vectors;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      vectors.scales[i] = kScales ? pair_of(header_ + shared.weight_scales, column + 8 * i) : float2{1, 1};
      vectors.bias[i] = Biased ? pair_of(header_ + shared.bias, column + 8 * i) : float2{};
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

/// A consumer warp's whole plain epilogue. If it `stores` the tile itself, as it does the block's last, something is
/// waiting for that, so the first chunk leaves at once.
template <class V, class Accumulator>
__device__ __forceinline__ void finish_plain(const Block& block, const Accumulator (&total)[V::variant().tile_n / 2],
                                             SharedAddress header_address, int warp, bool stores) {
  constexpr int kWidth = V::variant().tile_n, kFirstColumns = kWidth < kChunk ? kWidth : kChunk;
  const TileHeader& header = *ptx::shared_pointer<TileHeader>(header_address);
  const ptx::Coordinates tile{header.tile.col, header.tile.row, header.out_batch};
  const auto send = [&](int first, int end) {
    ptx::order_before_tma();
    __syncwarp();
    if (ptx::elect_one()) {
#pragma unroll
      for (int chunk = first; chunk < end; ++chunk)
        store_outbox(block, tile, warp * kWarpRows, chunk, chunk == kWidth / kChunk);
    }
    ptx::commit_stores();
  };
  with_plain_writer<V>(block, header_address, warp, [&](auto writer) {
    writer.template write<0, kFirstColumns>(total);
    if (stores) send(0, 1);
    writer.template write<kFirstColumns, kWidth>(total);
  });
  if (kWidth > kChunk && stores) send(1, ceil_div(kWidth, kChunk));
}

/// The rows at the end of a segment, fewer than a box, that TMA leaves to this warp. Most warps have none.
__device__ __forceinline__ int rows_left_to(const TileHeader& header, int warp) {
  return header.tma_rows == warp * kWarpRows ? header.tile.end - header.tile.row - header.tma_rows : 0;
}

/// Copies those rows from the warp's outboxes, which must all be whole ones.
__device__ __forceinline__ void copy_rows_left(const Block& block, const TileHeader& header, int warp) {
  const Params& params = block.params;
  const int rows = rows_left_to(header, warp),
            columns = min(params.schedule.tile_n, params.problem.n - header.tile.col);
  __syncwarp();
#pragma unroll 1
  for (int first = 0; first < columns; first += kChunk)
    copy_outbox<true>(params.output, outbox_of(block, warp * kWarpRows, first / kChunk), header.destination,
                      {header.tile.row + warp * kWarpRows, header.tile.col + first, true}, rows,
                      min(columns - first, kChunk));
}

}  // namespace gemm8::detail::hopper

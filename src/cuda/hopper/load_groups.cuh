// The producer of 4-bit weights' scales and zero points. They keep their own bits. N is their contiguous axis, so a
// tile's share of one group is a *run* of whole 16 bytes, and a lane copies the same piece of every run.
#pragma once

#include "cuda/hopper/gather_tokens.cuh"

namespace gemm8::detail::hopper {

class RunPiece {
 public:
  static constexpr int kBytes = 16;

  __device__ RunPiece(const Params& params, const Tile& tile, int byte, bool zeros) {
    const int size = zeros ? 1 : params.groups.scale_bytes, index = byte / size;
    const int columns = params.schedule.tile_n, side = index >= columns, row = tile.col + index - side * columns;
    const GroupScales& groups = params.problem.groups[side];
    const Matrix& grid = zeros ? groups.zeros : groups.scales;
    bytes_ = index < params.weight_rows && grid.present ? min(params.problem.n - row, kBytes) * size : 0;
    first_ = grid.data + std::int64_t{row} * size;
    if (tile.batch) first_ += params.problem.batch.offset(tile.batch, grid.batch_strides) * size;
    pitch_ = static_cast<unsigned>(grid.col_stride * size / kBytes);
  }

  __device__ void copy(SharedAddress to, unsigned group) const {
    if (bytes_ > 0) ptx::copy_piece(to, first_ + std::uint64_t{group} * pitch_ * kBytes, bytes_);
  }

 private:
  const char* first_;
  unsigned pitch_;  // in pieces
  int bytes_;
};

template <class V>
__device__ __forceinline__ void load_groups(const Block& block) {
  constexpr int kRows = V::variant().tile_n, kStepK = V::variant().step_k(), kWarpBytes = 32 * RunPiece::kBytes;
  const Params& params = block.params;
  const GroupLayout& layout = params.groups;
  const int byte = lane_index() * RunPiece::kBytes;
  Ring ring = block.stage_ring(), headers = block.header_ring();

  block.for_each_item([&](const WorkItem& item, auto) {
    const RunPiece scales(params, item.tile, byte, false), zeros(params, item.tile, byte, true),
        later_scales(params, item.tile, kWarpBytes + byte, false);  // of 256 rows in fp32
    if (!params.sources[1].constant) ptx::wait_for_previous_kernel();
    int k = item.steps.first * kStepK;
#pragma unroll 1
    for (int left = item.steps.count; left > 0; --left, ring.advance()) {
      const SharedAddress slot = block.step_scales(ring.slot()) + byte;
      ring.wait_until_empty();
#pragma unroll 1
      for (int run = 0; run < layout.runs; ++run, k += layout.run_k) {
        // Past the end of K the tokens are zeros, and any finite scale will do.
        const unsigned group = min(k, params.problem.k - 1) >> layout.shift;
        const SharedAddress to = slot + run * kRows * layout.scale_bytes;
        scales.copy(to, group);
        if constexpr (4 * kRows > kWarpBytes) later_scales.copy(to + kWarpBytes, group);
        zeros.copy(slot + layout.zeros + run * kRows, group);
      }
      ptx::arrive_after_copies(ring.full());
    }
    if (block.gathers) gather_token_scales<V>(block, item.tile, headers);
  });
}

}  // namespace gemm8::detail::hopper

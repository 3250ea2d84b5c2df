// The producer of tokens whose rows lie apart, as an expert's do. TMA loads only rectangles, so the warp copies 16
// bytes in each lane, four rows at a time, to where TMA's swizzle would have put them.
#pragma once

#include "cuda/hopper/vectors.cuh"
#include "cuda/ptx/async_copy.cuh"
#include "cuda/ptx/dependent_launch.cuh"

namespace gemm8::detail::hopper {

template <class V>
__device__ __forceinline__ void gather_tokens(const Block& block) {
  constexpr Variant kVariant = V::variant();
  constexpr int kTokens = kVariant.tile_m, kPiece = 16, kRowsAtOnce = 32 * kPiece / kRowBytes;
  constexpr int kBoxes = kVariant.token_boxes();
  const Params& params = block.params;
  const Matrix& tokens = params.problem.a;
  const auto pitch = static_cast<unsigned>(tokens.row_stride * size_of(kVariant.a) / kPiece);
  const std::int64_t row_bytes = std::int64_t{params.problem.k} * size_of(kVariant.a);
  const int lane = lane_index(), own_row = lane / 8, own_byte = lane % 8 * kPiece;
  Ring ring = block.stage_ring();

  block.for_each_item([&](const WorkItem& item, auto) {
    const int live = __reduce_max_sync(~0U, min(kTokens, item.tile.end - item.tile.row));
    // A producer has too few registers for an address for each copy. The eight lanes of a row each keep where some
    // rows start, in pieces, and lend that to each other.
    unsigned rows[ceil_div(kTokens, 32)];
#pragma unroll
    for (int i = 0; i < ceil_div(kTokens, 32); ++i)
      rows[i] = pitch * params.gathered[item.tile.row + min(32 * i + lane % 8 * kRowsAtOnce + own_row, live - 1)];
    if (item.last && params.release_step >= 0) ptx::let_next_kernel_start();
    std::int64_t byte = std::int64_t{item.steps.first} * kBoxes * kRowBytes + own_byte;
#pragma unroll 1
    for (int left = item.steps.count; left > 0; --left, ring.advance()) {
      ring.wait_until_empty();
#pragma unroll 1
      for (int box = 0; box < kBoxes; ++box, byte += kRowBytes) {
        const SharedAddress to = block.stage(ring.slot()) + params.shared.tokens_in_stage +
                                 (box * kTokens + own_row) * kRowBytes + (own_byte ^ own_row * kPiece);
        const auto place = [&](int first) { return (to ^ first % 8 * kPiece) + first * kRowBytes; };
        const auto* from = reinterpret_cast<const uint4*>(tokens.data + byte);
        if (byte - own_byte + kRowBytes <= row_bytes) [[likely]] {
#pragma unroll
          for (int first = 0; first < kTokens; first += kRowsAtOnce) {
            if (first % (kTokens > 64 ? 32 : 16) == 0 && first >= live) break;
            const unsigned row = __shfl_sync(~0U, rows[first / 32], first % 32 / kRowsAtOnce, 8);
            ptx::copy_async<kPiece>(place(first), from + row);
          }
        } else {  // zeros follow the end of K, since a NaN there would spoil the sum
          const int bytes = max(min(row_bytes - byte, std::int64_t{kPiece}), std::int64_t{0});
#pragma unroll 2
          for (int first = 0; first + own_row < live; first += kRowsAtOnce) {
            const unsigned row = pitch * params.gathered[item.tile.row + first + own_row];
            if (bytes % kPiece == 0)
              ptx::copy_or_clear(place(first), (bytes > 0 ? from : reinterpret_cast<const uint4*>(tokens.data)) + row,
                                 bytes > 0);
            else
              ptx::copy_row_end(place(first), from + row, bytes);
          }
        }
      }
      ptx::hold_for_copies(ring.full());
      __syncwarp();
      if (ptx::elect_one()) ptx::arrive(ring.full());
    }
  });
}

/// Their scales go to the tile's header. The headers' own producer has no registers to spare for it.
template <class V>
__device__ __forceinline__ void gather_token_scales(const Block& block, const Tile& tile, Ring& headers) {
  const Params& params = block.params;
  const Vector& scale = params.terms.vectors[kTokenScales];
  const SharedAddress to = block.header(headers.slot()) + params.shared.token_scales;
  headers.wait_until_empty();
#pragma unroll 1
  for (int index = lane_index(); index < min(V::variant().tile_m, tile.end - tile.row); index += 32) {
    const char* from = scale.data ? address_in(scale, 0, params.gathered[tile.row + index]) : nullptr;
    ptx::shared_pointer<float>(to)[index] = from ? *reinterpret_cast<const float*>(from) : scale.value;
  }
  ptx::arrive(headers.full());
  headers.advance();
}

}  // namespace gemm8::detail::hopper

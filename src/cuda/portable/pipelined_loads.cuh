// Fills the stages of a `pipelined` kernel with cp.async.
#pragma once

#include "cuda/portable/pipelined.h"
#include "cuda/portable/tile.cuh"
#include "cuda/ptx/async_copy.cuh"

namespace gemm8::detail::portable {

using ptx::SharedAddress;

constexpr int kPieceBytes = 16;

/// Where a byte of a row lies. Eight rows put the same piece in eight different places, as ldmatrix needs. Two
/// neighbours also differ in bits 0 and 2 of the piece's index, so that their four lanes can each read four
/// neighbouring pieces, or every other one, without meeting in a bank.
__device__ __forceinline__ int swizzled(int row, int pitch, int byte) {
  return row * pitch + (byte ^ (row % 2 * 5 ^ (row & 6)) * kPieceBytes);
}

template <Shape S, DType Tokens, DType Weights>
class StageLoader {
 public:
  __device__ StageLoader(const PipelinedJob& job, const Tile& tile, const Header& header)
      : layout_(job.layout), tile_(tile), problem_(tile.problem), header_(header) {}

  __device__ __forceinline__ void load(SharedAddress stage, int first_k) const {
    constexpr int kChunk = 32;  // 4-bit rows are padded to so many elements
    const int left = min(tile_.end_k - first_k, S.stage_k());
    copy_rows<Weights>(stage, S.weight_pitch(Weights), header_.starts, S.weight_rows, first_k,
                       is_four_bit(Weights) ? round_up(left, kChunk) : left);
    copy_rows<Tokens>(stage + layout_.tokens, S.stage_k() * size_of(Tokens), header_.starts + S.weight_rows, tile_.rows,
                      first_k, left);
    if constexpr (is_four_bit(Weights)) {
      copy_groups(stage + layout_.scales, &GroupScales::scales, first_k);
      if (problem_.groups[0].zeros.present) copy_groups(stage + layout_.zeros, &GroupScales::zeros, first_k);
    } else if (problem_.scales_vary_along_k()) {
      copy_step_scales(stage + layout_.scales, first_k);
    }
  }

 private:
  static constexpr int kScalesInStep = S.weight_rows + S.tokens;

  __device__ static int own() { return threadIdx.x - kConsumers; }

  /// Zeros follow the `left` elements that there are.
  template <DType Type>
  __device__ __forceinline__ static void copy_rows(SharedAddress to, int pitch, const char* const* starts, int rows,
                                                   int first_k, int left) {
    constexpr Format kFormat = format_of(Type);
    constexpr int kPieces = kFormat.bytes_of(S.stage_k()) / kPieceBytes, kRowsAtOnce = kLoaders / kPieces;
    constexpr int kBatch = kRowsAtOnce > 8 ? 2 : 8;  // of addresses that are read before the first is used
    const int byte = own() % kPieces * kPieceBytes;
    const int bytes = min(max(static_cast<int>(kFormat.bytes_of(left)) - byte, 0), kPieceBytes);
    const std::int64_t offset = bytes > 0 ? kFormat.bytes_of(first_k) + byte : 0;
    if (bytes % kPieceBytes != 0) [[unlikely]] {
#pragma unroll 1
      for (int row = own() / kPieces; row < rows; row += kRowsAtOnce)
        ptx::copy_row_end(to + swizzled(row, pitch, byte), starts[row] + offset, bytes);
      return;
    }
#pragma unroll 1
    for (int first = own() / kPieces; first < rows; first += kBatch * kRowsAtOnce) {
      const char* from[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) from[i] = starts[first + i * kRowsAtOnce] + offset;
#pragma unroll
      for (int i = 0; i < kBatch; ++i)
        if (first + i * kRowsAtOnce < rows)
          ptx::copy_or_clear(
              to + first * pitch + i * kRowsAtOnce * pitch + swizzled((own() / kPieces + i * kRowsAtOnce) % 8, 0, byte),
              from[i], bytes > 0);
    }
  }

  /// As [step][weight rows, and then tokens].
  __device__ __forceinline__ void copy_step_scales(SharedAddress to, int first_k) const {
#pragma unroll 1
    for (int index = own(); index < kScalesInStep * S.warps_k; index += kLoaders) {
      const int row = index % kScalesInStep,
                group = min(first_k / kGroup + index / kScalesInStep, (tile_.end_k - 1) / kGroup);
      const ScaleGrid& grid = row < S.weight_rows ? tile_.projection(row).scale : problem_.scale_a;
      if (const float* scales = header_.scales[row])
        ptx::copy_async<4>(to + 4 * index, scales + group * grid.col_stride);
      else
        ptx::shared_pointer<float>(to)[index] = grid.value;
    }
  }

  /// As [run][weight row], in their own bits. Past the end of K the tokens are zeros, and any finite scale will do.
  __device__ __forceinline__ void copy_groups(SharedAddress to, Matrix GroupScales::* member, int first_k) const {
    const int shift = problem_.groups[0].shift, size_shift = size_of((problem_.groups[0].*member).dtype) / 2;
#pragma unroll 1
    for (int byte = own() * kPieceBytes; byte < layout_.runs * S.weight_rows << size_shift;
         byte += kLoaders * kPieceBytes) {
      const int run = (byte >> size_shift) / S.weight_rows, row = (byte >> size_shift) % S.weight_rows;
      const int across = row & (tile_.width - 1), group = min((first_k >> shift) + run, (problem_.k - 1) >> shift);
      const Matrix& grid = problem_.groups[row >= tile_.width].*member;
      if (across < tile_.cols)
        ptx::copy_piece(to + byte, grid.address(problem_.batch, tile_.batch, tile_.col + across, group),
                        (tile_.cols - across) << size_shift);
    }
  }

  const StageLayout& layout_;
  const Tile& tile_;
  const Problem& problem_;
  const Header& header_;
};

}  // namespace gemm8::detail::portable

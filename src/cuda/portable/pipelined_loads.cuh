// Fills the stages of a `pipelined` kernel with cp.async.
#pragma once

#include "core/four_bits.h"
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

__device__ __forceinline__ int loader_index() { return threadIdx.x - kConsumers; }

/// A loader's piece of each of its rows of one operand. A warp runs one instruction in about five cycles, which would
/// bound the kernel, so the addresses stay in registers and a copy costs only an addition.
template <DType Type, int StageK, int Rows>
class RowPieces {
 public:
  /// `to` counts from a stage's start.
  __device__ RowPieces(const char* const* starts, int rows, int to, int pitch) : pitch_(pitch) {
    const int first = loader_index() / kPieces;
    rows_left_ = rows - first;
#pragma unroll
    for (int i = 0; i < kEach; ++i) from_[i] = starts[min(first + i * kRowsAtOnce, rows - 1)] + byte();
#pragma unroll
    for (int i = 0; i < kPlaces; ++i) to_[i] = to + swizzled(first + i * kRowsAtOnce, pitch, byte());
  }

  /// Zeros follow the `left` elements that there are.
  __device__ __forceinline__ void copy(SharedAddress stage, int first_k, int left) const {
    const unsigned offset = first_k / kGroup * unsigned{kBytes * kGroup / StageK};
    if (left == StageK) [[likely]]
      return for_each_row(stage,
                          [&](SharedAddress to, const char* row) { ptx::copy_async<kPieceBytes>(to, row + offset); });
    const int bytes = min(static_cast<int>(format_of(Type).bytes_of(left)) - byte(), kPieceBytes);
    for_each_row(stage, [&](SharedAddress to, const char* row) {
      if (bytes > 0)
        ptx::copy_piece(to, row + offset, bytes);
      else
        *ptx::shared_pointer<uint4>(to) = {};
    });
  }

 private:
  static constexpr int kBytes = format_of(Type).bytes_of(StageK), kPieces = kBytes / kPieceBytes;
  static constexpr int kRowsAtOnce = kLoaders / kPieces, kEach = ceil_div(Rows, kRowsAtOnce);
  static constexpr int kPlaces = ceil_div(8, kRowsAtOnce);  // the swizzle repeats after eight rows

  __device__ static int byte() { return loader_index() % kPieces * kPieceBytes; }

  template <class Body>
  __device__ __forceinline__ void for_each_row(SharedAddress stage, Body&& body) const {
#pragma unroll
    for (int i = 0; i < kEach; ++i)
      if (i * kRowsAtOnce < rows_left_)
        body(stage + to_[i % kPlaces] + i / kPlaces * kPlaces * kRowsAtOnce * pitch_, from_[i]);
  }

  const char* from_[kEach];
  int to_[kPlaces], pitch_, rows_left_;
};

/// A loader's piece of 4-bit weights' scales or zero points. They lie as [run][weight row], in their own bits, and no
/// stage has more pieces than there are loaders.
template <Shape S>
class GroupPiece {
 public:
  __device__ GroupPiece(const Tile& tile, int runs, Matrix GroupScales::* member) {
    const Problem& problem = tile.problem;
    const int size_shift = size_of((problem.groups[0].*member).dtype) / 2;
    const int index = loader_index() * kPieceBytes >> size_shift, row = index % S.weight_rows;
    const int across = row & (tile.width - 1);
    const Matrix& grid = problem.groups[row >= tile.width].*member;
    run_ = index / S.weight_rows;
    bytes_ = grid.present && run_ < runs ? max(tile.cols - across, 0) << size_shift : 0;
    first_ = grid.address(problem.batch, tile.batch, tile.col + across);
    pitch_ = grid.col_stride << size_shift;
  }

  /// Past the end of K the tokens are zeros, and any finite scale will do.
  __device__ __forceinline__ void copy(SharedAddress to, int first_group, int last_group) const {
    if (bytes_ > 0)
      ptx::copy_piece(to + loader_index() * kPieceBytes, first_ + min(first_group + run_, last_group) * pitch_, bytes_);
  }

 private:
  const char* first_;
  std::int64_t pitch_;
  int run_, bytes_;
};

template <Shape S, DType Tokens, DType Weights>
class StageLoader {
 public:
  __device__ StageLoader(const PipelinedJob& job, const Tile& tile, const Header& header)
      : layout_(job.layout),
        tile_(tile),
        problem_(tile.problem),
        header_(header),
        weights_(header.starts, S.weight_rows, 0, S.weight_pitch(Weights)),
        tokens_(header.starts + S.weight_rows, tile.rows, job.layout.tokens, S.stage_k() * size_of(Tokens)),
        scales_(tile, job.layout.runs, &GroupScales::scales),
        zeros_(tile, job.layout.runs, &GroupScales::zeros) {}

  __device__ __forceinline__ void load(SharedAddress stage, int first_k) const {
    const int left = min(tile_.end_k - first_k, S.stage_k());
    weights_.copy(stage, first_k, is_four_bit(Weights) ? round_up(left, kChunkCodes) : left);
    tokens_.copy(stage, first_k, left);
    if constexpr (is_four_bit(Weights)) {
      const int shift = problem_.groups[0].shift;
      scales_.copy(stage + layout_.scales, first_k >> shift, (problem_.k - 1) >> shift);
      zeros_.copy(stage + layout_.zeros, first_k >> shift, (problem_.k - 1) >> shift);
    } else if (problem_.scales_vary_along_k()) {
      copy_step_scales(stage + layout_.scales, first_k);
    }
  }

 private:
  static constexpr int kScalesInStep = S.weight_rows + S.tokens;

  /// As [step][weight rows, and then tokens].
  __device__ __forceinline__ void copy_step_scales(SharedAddress to, int first_k) const {
#pragma unroll 1
    for (int index = loader_index(); index < kScalesInStep * S.warps_k; index += kLoaders) {
      const int row = index % kScalesInStep,
                group = min(first_k / kGroup + index / kScalesInStep, (tile_.end_k - 1) / kGroup);
      const ScaleGrid& grid = row < S.weight_rows ? tile_.projection(row).scale : problem_.scale_a;
      if (const float* scales = header_.scales[row])
        ptx::copy_async<4>(to + 4 * index, scales + group * grid.col_stride);
      else
        ptx::shared_pointer<float>(to)[index] = grid.value;
    }
  }

  const StageLayout& layout_;
  const Tile& tile_;
  const Problem& problem_;
  const Header& header_;
  RowPieces<Weights, S.stage_k(), S.weight_rows> weights_;
  RowPieces<Tokens, S.stage_k(), S.tokens> tokens_;
  GroupPiece<S> scales_, zeros_;
};

}  // namespace gemm8::detail::portable

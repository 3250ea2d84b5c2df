// The parameters of the `stream` kernel. Its code and parameters are cold in every launch, so the host flattens the
// problem and works out all that it can.
#pragma once

#include <cuda.h>

#include "core/problem.h"

namespace gemm8::detail::stream {

constexpr int kWarps = 8, kConsumers = 32 * kWarps, kThreads = kConsumers + 32;  // and one warp that loads weights
constexpr int kTileRows = 16;                                                    // the weight rows of one mma.sync
constexpr int kMaxTokens = 8;                                                    // and its tokens
constexpr int kMaxStages = 15;
constexpr int kTokenBytes = 2;  // in shared memory, whatever the tokens' own type

/// The start of a block's shared memory.
struct alignas(128) Header {
  std::uint64_t full[kMaxStages], empty[kMaxStages];
  std::uint64_t started;  // completes once the consumers have asked for the tokens
  float token_scales[kMaxTokens];
  float parts[4][kWarps][2];  // for each reduction over a token, what each warp found
};
/// Each warp's sums for the values that the block finishes at a time, which are one for each consumer.
using Sums = float[kWarps][kConsumers];
/// The weights' scales for one stage, where they vary along K.
using StageScales = float[kWarps][kTileRows];

/// Offsets into a block's shared memory.
struct SharedLayout {
  int stages, stage_bytes;  // the ring follows the header
  int tokens, token_pitch;
  int group_scales;  // [token][step]
  int sums;
  int norm_weight, norm_bias;  // dead before the first sum is there, so they lie in the sums' place
  int bytes;
};

/// Without data, every scale is `value`.
struct Scales {
  static Scales of(const ScaleGrid& grid) {
    return {grid.present ? reinterpret_cast<const float*>(grid.data) : nullptr,
            grid.row_stride,
            grid.col_stride,
            grid.first_row,
            grid.row_shift,
            grid.value};
  }
  GEMM8_INLINE const float* of_row(int row) const { return data + ((first_row + row) >> row_shift) * row_stride; }

  const float* data;
  std::int64_t row_stride, group_stride;
  int first_row, row_shift;
  float value;
};

/// A matrix with strides in bytes. It is null if it is absent.
struct Elements {
  static Elements of(const Matrix& matrix) {
    const int size = size_of(matrix.dtype);
    return {matrix.present ? matrix.data : nullptr, matrix.row_stride * size, matrix.col_stride * size, matrix.dtype};
  }
  GEMM8_INLINE char* at(int row, int col) const { return data + row * row_pitch + col * col_pitch; }

  char* data;
  std::int64_t row_pitch, col_pitch;
  DType dtype;
};

/// Where the tokens' scales come from.
enum class TokenScaling : std::uint8_t { given, tensor, row, group };

/// What a block does to the tokens before it multiplies them.
struct TokenJob {
  Elements source;
  const char *norm_weight, *norm_bias;  // of the source's type, or null
  NormKind norm;
  bool quantizes;
  TokenScaling scaling;
  float eps;
  Scales scales;  // if given
};

struct Job {
  CUtensorMap weights[2];  // the second is a gated activation's up projection
  int m, n, k;
  int token_shift;                    // 2^token_shift is the first power of two that is at least m
  int steps, steps_in_stage;          // a stage has a step for each warp, or fewer if K is short
  int tile_rows;                      // a gated tile has so many rows of each projection
  int tiles_in_block, longer_blocks;  // the first blocks have one more
  int stages_in_flight;               // the most, once the kernel before has ended
  int prefetch_stages, pause_ns;      // sent to L2 until then, with so long between two
  int release_stage;                  // whose load lets the next kernel start; negative for none
  std::uint32_t zero;                 // which the compiler cannot know
  bool constant_weights;
  bool weight_scales_vary, token_scales_vary;  // along K
  bool sums_integers, exact;
  SharedLayout shared;
  TokenJob tokens;
  Scales weight_scales[2];
  Elements biases[2], addend, out;
  Scales out_scale;
  Nonlinearity activation;
};

/// The kernel for these types, which are those of the tokens in shared memory and of the weights.
const void* function_for(DType tokens, DType weights, bool scales_vary);

}  // namespace gemm8::detail::stream

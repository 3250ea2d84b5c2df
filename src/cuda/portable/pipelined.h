// The `pipelined` kernels: their shapes and their parameters. pipelined.cu says how they work.
#pragma once

#include "cuda/portable/finish_pass.h"
#include "cuda/portable/tiling.h"

namespace gemm8::detail::portable {

constexpr int kConsumerWarps = 8, kConsumers = 32 * kConsumerWarps, kLoaders = 128, kMostStages = 8;
constexpr int kLineBytes = 128;  // of shared memory's banks, within which a row's pieces are swizzled

/// A tile, and how the warps share it.
struct Shape {
  int tokens, weight_rows;
  int warps_n, warps_m, warps_k;  // along the weight's rows, the tokens and K

  /// A stage has a step for each warp along K.
  GEMM8_INLINE constexpr int stage_k() const { return warps_k * kGroup; }
  GEMM8_INLINE constexpr int weight_pitch(DType type) const {
    const auto bytes = static_cast<int>(format_of(type).bytes_of(stage_k()));
    return bytes < kLineBytes ? kLineBytes : bytes;
  }
  /// Of the sums in shared memory, as [part of K][token][weight row]. The padding spreads a warp's stores over all
  /// banks.
  GEMM8_INLINE constexpr int sums_pitch() const { return weight_rows + 4; }
  /// Converting them would take the largest tile longer than its products do.
  GEMM8_INLINE constexpr bool takes_fp8_tokens() const { return tokens <= 64; }
};

/// Those that do not split K come first: they round alike, and so serve batch invariance. A thread holds each
/// sum twice, as a step's and as a total, and has no registers for a tile of more than 96 tokens.
constexpr Shape kShapes[]{{96, 128, 4, 2, 1}, {64, 128, 4, 2, 1}, {48, 64, 2, 2, 2}, {16, 32, 2, 1, 4}};

/// The start of a block's shared memory. The ring follows.
struct alignas(kLineBytes) Header {
  // Of each of the tile's weight rows, and then each token.
  const char* starts[kConsumers];
  const float* scales[kConsumers];  // null if there is only a number
  std::uint64_t full[kMostStages], empty[kMostStages];
};

/// Offsets into a stage, which starts with the weights.
struct StageLayout {
  int tokens, scales, zeros, bytes;
  int runs;  // of a 4-bit row's elements that share a scale
};

struct PipelinedJob {
  Tiling tiling;
  StageLayout layout;
  int stages;
  StoredSums split;  // where blocks split K: blockIdx.y is a block's part
};

const void* pipelined_function(int shape);
void add_pipelined_kernels(KernelTable& table);

}  // namespace gemm8::detail::portable

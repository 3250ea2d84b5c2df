// The parameters of `stream_experts`, for one of a mixture's two products.
#pragma once

#include "cuda/stream/job.h"

namespace gemm8::detail::stream {

constexpr int kMostChoices = 32;  // of one token: a lane for each
constexpr int kSlots = 5;         // in each warp's ring

/// One step of one tile.
struct alignas(16) Slot {
  std::uint8_t weights[kTileRows][kGroup];
  float scales[kTileRows];
};

/// The start of a block's shared memory. The tokens follow, then their scales, and then the sums.
struct alignas(128) ExpertsHeader {
  Slot rings[kWarps][kSlots];
  float maxima[kMostChoices];  // of each row of tokens
};

/// Half of a tile's rows. Under a gated activation the halves are the gate and the up projection.
struct TileHalf {
  Elements weights, bias;
  Scales scales;
  std::int64_t weights_pitch, bias_pitch, scales_stride;  // from one expert to the next
  int first_row;                                          // within the tile's columns
};

struct ExpertsJob {
  Elements ids;
  int experts, top_k;
  int n, k, steps;
  int tile_columns, tiles, tiles_in_block;
  int part_shift, steps_in_part;  // K is cut into 2^part_shift parts, for as many neighbouring warps
  int release_lead;               // the next kernel starts when a warp has so many steps left to ask for
  TokenJob tokens;
  int run_bytes;           // of eight of a token's values in shared memory: 16, or 32 for those that arrive in fp32
  int token_scales, sums;  // offsets into shared memory
  TileHalf halves[2];
  Elements out, addend, expert_weights;
  Scales out_scale;
  Nonlinearity activation;
};

/// The kernel for these types, as in `function_for`. The down product `mixes` a token's experts.
const void* experts_function_for(DType tokens, DType weights, bool mixes);

}  // namespace gemm8::detail::stream

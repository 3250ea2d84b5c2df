// What the host tells a Hopper kernel.
#pragma once

#include <cuda.h>

#include "core/epilogue.h"
#include "cuda/hopper/schedule.h"
#include "cuda/hopper/variant.h"

namespace gemm8::detail::hopper {

constexpr int kChunk = 64;           // output columns that `wide`'s epilogue finishes at a time
constexpr int kWarpRows = 16;        // of a wgmma's 64
constexpr int kStagingBytes = 2048;  // a warp's 16 rows of 128 bytes; each warp has two
constexpr int kOctet = 8;            // tokens that one block of a split finishes together

/// Words between tokens in `skinny`'s staged sums. The padding spreads a fragment's stores over all banks.
GEMM8_INLINE constexpr int exchange_pitch(const Variant& variant) { return variant.tile_n + 4; }

/// Outputs common enough for an epilogue without branches. All have aligned rows, and no addend or amax.
enum class Shortcut : std::uint8_t { none, plain, activated, activated_to_e4m3, gated, fp32 };

/// What the epilogue needs for one tile. The scales and the bias follow it in shared memory.
struct alignas(16) TileHeader {
  Destination destination;
  Tile tile;
  int out_batch;  // the coordinate in the output's tensor map
};

/// Byte offsets into a block's shared memory.
struct SharedLayout {
  int stages, stage_bytes;  // from offset 0: the weights, then the tokens
  int tokens_in_stage;
  int epilogue;                        // the staging buffers; in `skinny`, 0 reuses the stages
  int received;                        // the sums that the blocks of a split send to this one
  int maxima;                          // of each token, from each block that holds a part of an output's group
  int step_scales, step_scales_bytes;  // for each stage: wgmma's rows' scales, then its columns'
  int headers, header_bytes, header_slots;
  int token_scales, weight_scales, bias;  // within a header's slot; 0 if absent
  int barriers;
  int bytes;
};

/// A tensor map's batch axis steps by the greatest common divisor of the batch strides, so any broadcast is one number.
using BatchSteps = int[kMaxBatchRank];

/// One TMA load in every step.
struct Box {
  int row, col;  // added to the tile's and the step's
  int offset;    // within the stage
  BatchSteps batch_steps;
};

/// How one operand arrives. It has two boxes when it is a gate and an up projection, when each block of a pair loads
/// half for both, or when 16-bit tokens meet 8-bit weights.
struct Source {
  int boxes, bytes;
  bool multicast, read_once;
  Box box[2];
};

enum MapIndex : std::uint8_t { kTokenMap, kWeightMap, kUpMap, kLastTokenMap, kOutMap, kMaps };

struct Params {
  CUtensorMap maps[kMaps];
  Schedule schedule;
  SharedLayout shared;
  int weight_rows;  // in a tile: twice its columns if gated
  int prefetch_steps;
  int release_step;  // of a block's last tile, after which the next kernel may start; negative for none
  bool releases_at_once;
  int last_tile_row, last_tile_bytes;  // where the tokens take kLastTokenMap
  bool stores_by_tma;
  Shortcut shortcut;

  Source tokens, weights;
  BatchSteps out_batch_steps;
  Problem problem;
};

}  // namespace gemm8::detail::hopper

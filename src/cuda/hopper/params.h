// What the host tells a Hopper kernel.
#pragma once

#include <cuda.h>

#include "core/epilogue.h"
#include "cuda/hopper/schedule.h"
#include "cuda/hopper/variant.h"

namespace gemm8::detail::hopper {

constexpr int kChunk = 64;            // output columns that `wide`'s epilogue finishes at a time
constexpr int kWarpRows = 16;         // of a wgmma's 64
constexpr int kStagingBytes = 2048;   // a box: a warp's 16 rows of 128 bytes
constexpr int kOctet = 8;             // tokens that one block of a split finishes together
constexpr int kExchangeBarriers = 4;  // one for each of the warps that a block of `wide`'s split owns

/// Words between tokens in `skinny`'s staged sums. The padding spreads a fragment's stores over all banks.
GEMM8_INLINE constexpr int exchange_pitch(const Variant& variant) { return variant.tile_n + 4; }

/// Outputs common enough for an epilogue without branches. All have aligned rows, and no addend or amax.
enum class Shortcut : std::uint8_t { none, plain, activated, activated_to_e4m3, gated, fp32 };

/// What the epilogue needs for one tile. The scales and the bias follow it in shared memory.
struct alignas(16) TileHeader {
  Destination destination;
  Tile tile;
  int out_batch;   // the coordinate in the output's tensor map
  int plain_rows;  // from the tile's first, that take `wide`'s plain path
};

/// Byte offsets into a block's shared memory.
struct SharedLayout {
  int stages, stage_bytes;  // from offset 0: the weights, then the tokens
  int tokens_in_stage;
  bool boxes_in_stages;                // whether `wide` stages a block's only tile where each warp's own tokens were
  int box_pitch;                       // between a warp's boxes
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

enum MapIndex : std::uint8_t { kTokenMap, kWeightMap, kUpMap, kLastTokenMap, kOutMap, kNarrowOutMap, kMaps };

/// One TMA load in every step.
struct Box {
  std::int16_t row, col;  // added to the tile's and the step's
  std::uint16_t offset;   // within the stage
  MapIndex map;
};

/// How one operand arrives. It has two boxes when it is a gate and an up projection, when each block of a pair loads
/// half for both, or when 16-bit tokens meet 8-bit weights.
struct Source {
  int bytes;
  std::uint8_t boxes;
  bool multicast, read_once, constant;
  Box box[2];
};

/// One box of a block's first stages. Its row is a sum of products, which takes few instructions to work out.
struct alignas(16) FirstBox {
  int row, row_per_down, row_per_across, row_per_rank;
  int col, batch_step, offset;
  int bytes;  // that it announces: the whole operand's, or none for a second box
  MapIndex map;
  bool present, multicast, read_once, constant;
  int last_tile_row;  // from which it takes kLastTokenMap
};

/// How the blocks start. Those past `items`, whose first tile is not so easy to find, leave it all to the producers.
struct Opening {
  unsigned items;
  SmallDivisor entry, band;          // the items in each
  int stages;                        // that the consumers load
  int prefetch_begin, prefetch_end;  // steps
  bool paces;                        // whether the other stages wait for the first to arrive
  bool releases_at_once;
};

/// Parameters start cold in the constant cache, so those that the first load needs stand together.
struct Params {
  CUtensorMap maps[kMaps];
  Opening opening;
  int last_tile_bytes;
  SharedLayout shared;
  Schedule schedule;
  FirstBox first_boxes[2][4];  // for each block of a pair: the tokens' two boxes, then the weights'

  Source sources[2];     // the tokens, then the weights
  int last_tile_row;     // from which the tokens take kLastTokenMap
  int release_step;      // of a block's last tile, after which the next kernel may start; negative for none
  int weight_rows;       // in a tile: twice its columns if gated
  int stores_in_flight;  // of the producer that stores plain tiles; 0 leaves them all to the consumers
  bool stores_by_tma, fills_step_scales;
  Shortcut shortcut;
  BatchSteps batch_steps[kMaps];
  Problem problem;
};

}  // namespace gemm8::detail::hopper

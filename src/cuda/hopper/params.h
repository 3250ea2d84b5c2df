// What the host tells a Hopper kernel. docs/architecture.md has a glossary, and a picture of the barriers.
#pragma once

#include <cuda.h>

#include "core/destination.h"
#include "cuda/hopper/schedule.h"
#include "cuda/hopper/variant.h"

namespace gemm8::detail::hopper {

constexpr int kChunk = 64;          // output columns that `wide`'s epilogue finishes at a time
constexpr int kWarpRows = 16;       // that each of a warpgroup's four warps holds, of a wgmma's 64
constexpr int kOutboxSlots = 4;     // for each warp, at most: 64 KB in a block
constexpr int kMulticastRanks = 4;  // at most, in a cluster
constexpr int kOctet = 8;           // tokens that one block of `skinny`'s split finishes together
// In `wide`'s split, a block adds up the sums of at most four warps, with a barrier for each. A last one tells it that
// its partner has room for its own.
constexpr int kExchangeBarriers = 5;

/// Words from one token to the next, where `skinny` puts its sums in shared memory. Without the padding, the four
/// tokens that a warp stores at once would all fall in the same banks.
GEMM8_INLINE constexpr int exchange_pitch(const Variant& variant) { return variant.tile_n + 4; }

GEMM8_INLINE constexpr int outbox_rows(const Variant& variant) { return variant.wide() ? kWarpRows : variant.tile_m; }

/// Outputs that are common enough to have an instance of `finish_run` with few branches or none. All are aligned, and
/// of the variant's usual type unless their name says otherwise. Any may have a bias.
enum class Shortcut : std::uint8_t { none, plain, residual, activated, activated_to_e4m3, gated };

/// How results leave the block. `skinny` has no boxes.
struct Output {
  bool aligned;  // whether every row of every tile starts on 16 bytes, with its columns contiguous
  Shortcut shortcut;
  bool scaled;          // whether there is an `out_scale`
  bool addend_alike;    // whether there is an addend of the output's type, and aligned as it must be
  bool holds_addend;    // whether TMA brings the addend into the outboxes
  bool reuses_slots;    // whether a tile's row has more boxes than there are slots
  bool has_narrow_box;  // whether TMA stores a narrower box after the whole ones, as it may for a plain output
  int element_bytes, box_columns;
  int whole_boxes;       // of 128 bytes, in a tile's row. A narrower one may follow.
  int stores_in_flight;  // that a producer keeps going when it stores a tile; with 0, the consumers store it
  int addend_pause_ns;   // before each row of the addend's boxes is loaded

  GEMM8_INLINE bool plain() const { return shortcut == Shortcut::plain; }
};

/// What the epilogue needs for one tile. A producer works it out while the tile is multiplied, and puts the tile's
/// scales and bias after it in shared memory.
struct alignas(16) TileHeader {
  Destination destination;
  Tile tile;
  int out_batch;  // the batch coordinate in the output's tensor map
  int tma_rows;   // how many of the tile's first rows TMA may store; negative unless a row is whole 16-byte pieces
};

/// Where things lie in a block's shared memory, in bytes.
struct SharedLayout {
  int stages, stage_bytes;  // the ring starts at 0
  int tokens_in_stage;      // a stage has one step's weights, and then from here its tokens
  // A block with only one tile is done with its stages by the time that it has results, so its outboxes need no memory
  // of their own. In `wide`, each warp reuses the rows where its own tokens were, which no other warpgroup reads. In
  // `turned`, all wait for each other, and then reuse the ring from its start.
  bool outboxes_in_stages;
  int outbox_pitch;  // from one of a row's outboxes to its next
  int epilogue;      // the outboxes, or `skinny`'s sums. In `skinny`, 0 means that they reuse the stages.
  int received;      // the sums that the other blocks of a split send to this one. In `wide`, 0 reuses the stages.
  int maxima;        // each token's amax, from each block that holds a part of an output's group
  int step_scales, step_scales_bytes;  // for each stage: the scales of wgmma's rows, then those of its columns
  int headers, header_bytes, header_slots;
  int token_scales, weight_scales, bias;  // from the start of a header's slot; 0 if absent
  int barriers;
  int bytes;  // in all
};

/// 4-bit weights' scales in a stage: for each of `runs` stretches of K, one for each weight row. Any zero points follow
/// in the same order.
struct GroupLayout {
  Codes codes;
  bool scales_are_fp16;
  int runs, run_k, shift;  // the last as in `GroupScales`
  int scale_bytes;
  int zeros;  // from the first scale, or 0 if there are none
  int bytes;  // in all
};

/// A tensor map has one batch axis, but a product may have six, some of them broadcast. So the map's axis steps by the
/// greatest common divisor of the batch strides, and these are the strides in units of that.
using BatchSteps = int[kMaxBatchRank];

enum MapIndex : std::uint8_t {
  kTokenMap,
  kWeightMap,
  kUpMap,         // a gated activation's second weight
  kLastTokenMap,  // a smaller box, for a last row of tiles that has fewer tokens
  kOutMap,
  kNarrowOutMap,               // a plain tile's last box, if that has fewer than 128 bytes
  kAddendMap = kNarrowOutMap,  // which no plain tile has
  kMaps
};

/// A rectangle that one TMA instruction loads in every step.
struct Box {
  std::int16_t row, col;  // added to the tile's row and the step's column
  std::uint16_t offset;   // where it lands in the stage
  MapIndex map;
  std::uint8_t receivers;  // a bit for each rank, if it is multicast
};

/// How one operand arrives. A block loads two boxes when it is a gate and an up projection, or for a variant's two
/// `token_boxes`. If it is multicast, each block loads the one box of its rank.
struct Source {
  int bytes;  // that arrive in each step, from this block's loads and its partners'
  std::uint8_t boxes;
  bool multicast;
  bool read_once;  // no block needs it later, so L2 may drop it first
  bool constant;   // promised, so that it may be loaded before the previous kernel has ended
  Box box[kMulticastRanks];
};

/// A `Box` of a block's first tile, prepared so that finding it takes only three multiply-adds: its row is
/// `row + down * row_per_down + across * row_per_across + rank * row_per_rank`.
struct alignas(16) FirstBox {
  int row, row_per_down, row_per_across, row_per_rank;
  int col, batch_step, offset;
  int bytes;  // that it tells the stage's barrier to expect: the whole operand's, or none for a second box
  MapIndex map;
  std::uint8_t receivers;  // a bit for each rank, if it is multicast
  bool present, read_once, constant;
  int last_tile_row;  // from this row on, it takes kLastTokenMap
};

/// How a block issues its first loads. Clusters with an index below `entries` can find their first tile with two cheap
/// divisions, so their consumer warps issue its loads at once. The others wait for the producer warps.
struct FirstLoads {
  unsigned entries;
  SmallDivisor batch_entry, band;  // the schedule's entries in a batch entry, and in one column of a band
  int stages;                      // how many the consumers fill
  int prefetch_steps;              // of weights, that go to L2 while the previous kernel ends
  bool paces;                      // whether the producers hold back the other stages until the first has arrived
  bool releases_at_once;           // whether the next kernel may start as soon as this one has
  // For `read_ahead`: the step at which it stops, and what memory takes to deliver one to the whole grid.
  std::uint8_t early_steps;
  std::uint8_t pause_16ns;
};

/// The tensors that only the epilogue and the scales' producer touch. A pair is the gate's and the up projection's.
enum Term : std::uint8_t {
  kTokenScales,
  kWeightScales,
  kBiases = kWeightScales + 2,
  kOut = kBiases + 2,
  kAddend,
  kTerms
};

/// A scale or a bias for each token or weight row, in the first batch entry. Without data, each is `value`.
struct Vector {
  const char* data;
  std::int64_t row_pitch, group_pitch;  // in bytes
  int first_row;                        // these two as in `ScaleGrid`
  std::uint8_t row_shift;
  DType dtype;
  float value;
};

/// The row of the tokens and their scales for each row of the product. It is null unless they are gathered.
struct GatheredRows {
  GEMM8_INLINE int operator[](int row) const {
    const int index = rows[row];
    return index < 0 ? 0 : index < last ? index : last;
  }

  const int* rows;
  int last;
};

/// What the producers need of those tensors, in five lines of the constant cache where the `Problem` takes twenty.
struct Terms {
  Vector vectors[kOut];
  Destination destination;       // of the first batch entry
  const float* out_scale;        // if it is on the device
  std::uint16_t places[kTerms];  // of each one's `Matrix` in the `Problem`, in bytes, for its batch strides
};

/// A kernel's parameters start cold in the constant cache, and every 64 bytes that a warp touches are another miss.
/// So those that the first loads need stand together, ahead of the rest.
struct Params {
  CUtensorMap maps[kMaps];
  FirstLoads first_loads;
  int last_tile_bytes;  // of tokens in a step, under kLastTokenMap
  SharedLayout shared;
  Schedule schedule;
  GatheredRows gathered;
  FirstBox first_boxes[kMulticastRanks]
                      [4];  // for each block of a cluster that multicasts: the tokens' two boxes, then the weights' two
  BatchSteps batch_steps[kMaps];

  Source sources[2];       // the tokens, then the weights
  int last_tile_row;       // from this row on, the tokens take kLastTokenMap
  int release_step;        // of a block's last tile, after which the next kernel may start; negative for none
  int weight_rows;         // in a tile: twice its output's columns if gated
  bool fills_step_scales;  // whether an operand's scale is a number, which is written to every stage once
  Output output;
  Terms terms;
  GroupLayout groups;
  Problem problem;

  /// Says whether there is a bias from `shared`, which is in the constant cache already.
  GEMM8_INLINE Finishing finishing() const {
    Finishing asked = problem.finishing();
    asked.biased = shared.bias != 0;
    return asked;
  }
};

}  // namespace gemm8::detail::hopper

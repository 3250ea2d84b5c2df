// What a variant and a configuration come to for one problem: the tiles, the grid and the shared memory.
#pragma once

#include "cuda/hopper/params.h"
#include "plan/kernel.h"

namespace gemm8::detail::hopper {

constexpr int kSharedBytesLimit = 227 * 1024;
constexpr int kSwizzleRows = 8;  // a box starts on a multiple of these
constexpr int kMaxSplits = 8;    // the largest cluster that every Hopper allows
constexpr int kMaxClusters = 65535, kMaxStages = 32;

// Enough loads in flight to cover memory's latency. More only make the first stage queue behind later ones.
constexpr int kBytesInFlight = 9 << 20;

/// Whether the time that counts is that of a chain of products, each of which mostly waits for its weights.
inline bool decodes_in_a_chain(const Problem& problem) {
  return problem.chained && problem.batch.rank == 0 && problem.m <= 32;
}

/// What a tile has of each projection is a multiple of these. A run of zero points comes in pieces of 16 bytes.
inline int row_granule(const Variant& variant) { return variant.four_bits() ? 16 : kSwizzleRows; }

/// Of the whole grid, counting once those that several blocks read.
inline int weight_bytes_in_step(const Variant& variant, const Config& config) {
  return std::max(1, config.blocks / config.band) * config.tile_n * variant.weight_row_bytes();
}

/// Counted in 64 bits, since a problem may have more items than a `Schedule` can hold.
struct Items {
  Items(const Variant& variant, const Problem& problem, const Config& config);

  int down, across;  // tiles in each
  int along_m, along_n;
  std::int64_t count;
  int cluster;  // blocks for each
};

/// The tiles that are not split, where a pair splits only those of the last wave. Otherwise 0.
std::int64_t whole_tiles(const Variant& variant, const Items& items, const Config& config);
/// Whether the epilogue sees all that shares one of the output's group scales.
bool holds_whole_groups(const Variant& variant, const Problem& problem, const Config& config);
/// What follows from the output's types and strides. A plan cannot know whether its addresses are aligned, and assumes
/// so.
Output describe_output(const Variant& variant, const Problem& problem, const Config& config);
Schedule make_schedule(const Variant& variant, const Problem& problem, const Config& config);
GroupLayout make_group_layout(const Variant& variant, const Problem& problem);
SharedLayout make_shared_layout(const Variant& variant, const Problem& problem, const Config& config);
/// The deepest pipeline that fits in `budget` bytes; the configuration's own depth is ignored.
int stages_that_fit(const Variant& variant, const Problem& problem, Config config, int budget);
bool is_legal(const Variant& variant, const Problem& problem, const Config& config);

/// With `resident` blocks on each multiprocessor. A cluster must lie within one GPC. An H100's have 16 or 18
/// multiprocessors, but for one of 8 and some pairs that stand alone, so clusters of 4 reach only 120 of its 132.
int clusters_that_fit(const DeviceInfo& device, int size, int resident = 1);

/// Whether a tensor map can describe the matrix. It needs a contiguous last axis and 16-byte alignment too.
bool within_tma_limits(const Matrix& matrix, const Batch& batch);

/// The stride of a tensor map's batch axis in elements, and how many of them the last batch entry lies from the first.
struct BatchAxis {
  BatchAxis(const Matrix& matrix, const Batch& batch);

  std::int64_t stride = 0, last = 0;
};

}  // namespace gemm8::detail::hopper

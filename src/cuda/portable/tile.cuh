// What the kernels for any GPU share: which tile a block takes, and how it finishes the tile's sums.
#pragma once

#include "core/column_terms.h"
#include "cuda/common/amax.cuh"
#include "cuda/portable/tiling.h"

namespace gemm8::detail::portable {

/// A tile's weight rows are its columns; under a gated activation, the gate's and then the up projection's.
struct Tile {
  __device__ Tile(const Tiling& tiling, std::int64_t index, int part = 0)
      : problem(tiling.problem), width(tiling.weight_rows / problem.projections()) {
    // Blocks that run together stay within a band of rows, whose tokens L2 can hold.
    constexpr int kBand = 16;
    const int tiles_m = tiling.row_tiles(tiling.listed()), strips = ceil_div(problem.n, tiling.strip_width());
    // No matrix that fits in memory has 2^32 tiles, and a division of 64 bits takes a hundred instructions.
    const unsigned in_entry = tiles_m * strips, in_band = kBand * strips;
    const int place = index < in_entry ? 0 : index / in_entry;
    const auto own = static_cast<unsigned>(index - std::int64_t{place} * in_entry);
    const int first = own / in_band * kBand, rest = own % in_band;
    const int height = min(kBand, tiles_m - first), down = first + rest % height;
    cuda::Listed at = problem.segmented() ? tiling.list[down] : cuda::Listed{place, down * tiling.tokens, problem.m};
    if (problem.cuts_k()) {
      const cuda::Listed groups = tiling.list[place];
      at.entry = groups.entry;
      begin_k = groups.begin * kGroup, end_k = min(std::int64_t{groups.end} * kGroup, std::int64_t{problem.k});
    }
    batch = at.entry;
    row = at.begin;
    col = rest / height * tiling.strip_width() + part * width;
    rows = min(tiling.tokens, at.end - row);
    cols = min(width, problem.n - col);
  }

  // Rows past an edge repeat the last, and their sums are never stored.
  __device__ int token(int i) const { return problem.row_of_a(row + min(i, rows - 1)); }
  __device__ const Projection& projection(int i) const { return problem.weights[i >= width]; }
  __device__ int weight_row(int i) const { return col + min(i & (width - 1), cols - 1); }

  const Problem& problem;
  int width, batch, row, col, rows, cols;
  int begin_k = 0, end_k = problem.k;
};

constexpr int kRun = 4;
using Run = float[kRun];

struct TileRun : TermsRun<kRun> {
  __device__ static constexpr bool fuses_bias(int side) { return side == 1; }  // the other may stop before its bias
};

/// Calls `body(row, col)` for each of this thread's runs of a tile.
template <class Body>
__device__ __forceinline__ void for_each_run(const Tile& tile, Body&& body) {
  const int col = threadIdx.x * kRun & (tile.width - 1), stride = blockDim.x * kRun / tile.width;
#pragma unroll 1
  for (int row = threadIdx.x * kRun / tile.width; row < tile.rows && col < tile.cols; row += stride) body(row, col);
}

/// `load(sums, row, side, col)` reads a run's sums. `use(values, row, col)` gets it with every step before the output's
/// scale done.
template <class Load, class Use>
__device__ __forceinline__ void finish_tile(const Tile& tile, const Destination& destination, Load&& load, Use&& use) {
  const Problem& problem = tile.problem;
  float amax = 0;
  ColumnTerms<kRun> terms;
  terms.load(problem, tile.batch, tile.weight_row(threadIdx.x * kRun));
  for_each_run(tile, [&](int row, int col) {
    Run unscaled[2]{}, values;
    load(unscaled[0], row, 0, col);
    if (problem.gated()) load(unscaled[1], row, 1, col);
    const RowRun place{problem, destination, tile.batch, tile.row + row, tile.col + col, tile.cols - col};
    finish_run<TileRun::kRecipe>(problem.finishing(), TileRun{{place, terms, unscaled}}, values, amax);
    use(values, row, col);
  });
  if (problem.amax.present) publish_amax(problem, amax);
}

/// The same for an output without group scales, which it stores.
template <class Load>
__device__ __forceinline__ void finish_and_store(const Tile& tile, Load&& load) {
  const Destination destination(tile.problem, tile.batch);
  finish_tile(tile, destination, load, [&](Run& values, int row, int col) {
    destination.store(values, tile.row + row, tile.col + col, tile.cols - col, destination.inverse_scale);
  });
}

/// A run of sums as they lie in memory: fp32, or int32 where `sums_integers`.
using StoredRun = Packet<DType::fp32, kRun>;

/// Adds up `count` runs that lie `stride` apart.
__device__ __forceinline__ StoredRun add_runs(const std::uint32_t* first, int count, int stride, bool integers) {
  auto sums = *reinterpret_cast<const StoredRun*>(first);
  for (int part = 1; part < count; ++part) {
    const auto run = *reinterpret_cast<const StoredRun*>(first + part * stride);
#pragma unroll
    for (int i = 0; i < kRun; ++i)
      sums.words[i] = integers ? sums.words[i] + run.words[i]
                               : __float_as_uint(__uint_as_float(sums.words[i]) + __uint_as_float(run.words[i]));
  }
  return sums;
}

__device__ __forceinline__ void to_floats(Run& sums, const StoredRun& run, bool integers) {
#pragma unroll
  for (int i = 0; i < kRun; ++i)
    sums[i] = integers ? static_cast<float>(static_cast<int>(run.words[i])) : __uint_as_float(run.words[i]);
}

}  // namespace gemm8::detail::portable

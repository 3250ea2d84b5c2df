// The small kernels of a two-way cast: they cut segments into bands, and combine what the tiles found.
#include <cub/block/block_scan.cuh>

#include "cuda/common/amax.cuh"
#include "cuda/common/runtime.h"
#include "cuda/ptx/dependent_launch.cuh"
#include "cuda/quantize/two_way_job.cuh"

namespace gemm8::detail::cuda {
namespace {

constexpr int kThreads = 256, kWarps = kThreads / 32;

/// Bad offsets are clamped as a grouped product clamps them, so that both see the same segments.
__global__ void __launch_bounds__(kThreads) cut_into_bands(const __grid_constant__ TwoWayJob job) {
  using Scan = cub::BlockScan<int, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ Scan::TempStorage for_rows, for_bands;
  const TwoWayCast& cast = job.cast;
  ptx::let_next_kernel_start();
  ptx::wait_for_previous_kernel();

  int rows_done = 0, bands_done = 0;
  for (int first = 0; first < cast.entries; first += kThreads) {
    const int entry = first + threadIdx.x;
    const std::int64_t offset = entry < cast.entries ? index_at(cast.offsets, 0, entry) : 0;
    const int clamped = offset < rows_done ? rows_done : offset > cast.m ? cast.m : offset;
    int begin, furthest, before, bands;
    Scan(for_rows).ExclusiveScan(clamped, begin, rows_done, [](int x, int y) { return max(x, y); }, furthest);
    const int rows = max(clamped - begin, 0), own = ceil_div(rows, kGroup);
    Scan(for_bands).ExclusiveSum(own, before, bands);
    before += bands_done;
    for (int i = 0; i < own; ++i)
      job.bands[before + i] = {entry, begin + i * kGroup, rows - i * kGroup, (before + i) * kGroup};
    if (entry < cast.entries) cast.column_offset(entry) = (before + own) * kGroup;
    __syncthreads();  // the next round reuses the scans' storage
    rows_done = furthest, bands_done += bands;
  }
  for (int band = bands_done + threadIdx.x; band < job.down; band += kThreads) job.bands[band] = {};
}

/// The blocks that combine one set of partials. `split` warps share each line's tiles.
struct Totals {
  Totals() = default;
  Totals(const Partials& partials, int split)
      : split(split), each(ceil_div(partials.count, kThreads / split)), blocks(each * partials.entries) {}

  int split = 1;
  unsigned each = 0, blocks = 0;  // for an entry, and for all
};

struct CombineJob {
  Totals rows, columns;
  TwoWayJob job;
};

/// Combines the partial values of some lines in a fixed order, and calls `finish(entry, line, total)`.
template <class Combine, class Finish>
__device__ __forceinline__ void combine_tiles(const TwoWayCast& cast, const Partials& partials, const Totals& totals,
                                              unsigned block, Combine combine, Finish finish) {
  __shared__ float of_thread[kThreads];
  const int entry = block / totals.each, lines = kThreads / totals.split;
  const std::int64_t line = std::int64_t{block - entry * totals.each} * lines + threadIdx.x % lines;
  std::int64_t first = std::int64_t{entry} * partials.tiles, end = first + partials.tiles;
  if (partials.segmented)
    first = entry > 0 ? cast.column_offset(entry - 1) / kGroup : 0, end = cast.column_offset(entry) / kGroup;
  float total = 0;
#pragma unroll 8
  for (std::int64_t tile = first + threadIdx.x / lines; tile < end; tile += totals.split)
    total = combine(total, line < partials.count ? partials.at(tile, line) : 0);
  of_thread[threadIdx.x] = total;
  __syncthreads();
  if (threadIdx.x >= lines || line >= partials.count) return;
  for (int other = threadIdx.x + lines; other < kThreads; other += lines) total = combine(total, of_thread[other]);
  finish(entry, static_cast<int>(line), total);
}

__global__ void __launch_bounds__(kThreads) find_line_scales(const __grid_constant__ CombineJob combine) {
  const TwoWayJob& job = combine.job;
  const bool of_rows = blockIdx.x < combine.rows.blocks;
  const Cast& way = of_rows ? job.cast.by_rows : job.cast.by_columns;
  ptx::let_next_kernel_start();
  ptx::wait_for_previous_kernel();
  combine_tiles(
      job.cast, of_rows ? job.row_maxima : job.column_maxima, of_rows ? combine.rows : combine.columns,
      of_rows ? blockIdx.x : blockIdx.x - combine.rows.blocks, [](float x, float y) { return fmaxf(x, y); },
      [&](int entry, int line, float amax) { *scale_of_line(way, entry, line) = way.scale_for(amax); });
}

__global__ void __launch_bounds__(kThreads) find_tensor_scale(const __grid_constant__ TwoWayJob job) {
  ptx::let_next_kernel_start();
  ptx::wait_for_previous_kernel();
  float amax = 0;
#pragma unroll 8
  for (std::int64_t tile = threadIdx.x; tile < job.tile_maxima.tiles; tile += kThreads)
    amax = fmaxf(amax, job.tile_maxima.at(tile, 0));
  amax = block_max<kThreads>(amax);
  const Cast& way = threadIdx.x == 0 ? job.cast.by_rows : job.cast.by_columns;
  if (threadIdx.x < 2 && way.out.present) *scale_of_line(way, 0, 0) = job.cast.tensor_scale(amax);
}

__global__ void __launch_bounds__(kThreads) add_column_sums(const __grid_constant__ CombineJob combine) {
  const TwoWayCast& cast = combine.job.cast;
  ptx::let_next_kernel_start();
  ptx::wait_for_previous_kernel();
  combine_tiles(
      cast, combine.job.column_sums, combine.columns, blockIdx.x, [](float x, float y) { return x + y; },
      [&](int entry, int col, float sum) {
        *reinterpret_cast<float*>(cast.column_sums.address({}, 0, entry, col)) = sum;
      });
}

template <class Job>
void start(void (*kernel)(Job), unsigned blocks, const Job& job, const Context& context) {
  if (blocks > 0)
    launch_kernel(reinterpret_cast<const void*>(kernel), {.blocks = blocks, .threads = kThreads}, &job, context);
}

/// A thread takes a whole line where that has so few tiles that all their loads are in flight at once.
Totals totals_of(const Partials& partials) {
  const int tiles = partials.segmented ? partials.tiles / partials.entries : partials.tiles;
  return {partials, tiles <= 16 ? 1 : kWarps};
}

}  // namespace

void list_bands(const TwoWayJob& job, const Context& context) { start(cut_into_bands, 1, job, context); }

void combine_maxima(const TwoWayJob& job, const Context& context) {
  if (job.tile_maxima.count) return start(find_tensor_scale, 1, job, context);
  const CombineJob combine{totals_of(job.row_maxima), totals_of(job.column_maxima), job};
  start(find_line_scales, combine.rows.blocks + combine.columns.blocks, combine, context);
}

void combine_column_sums(const TwoWayJob& job, const Context& context) {
  const CombineJob combine{{}, {job.column_sums, kWarps}, job};
  start(add_column_sums, combine.columns.blocks, combine, context);
}

}  // namespace gemm8::detail::cuda

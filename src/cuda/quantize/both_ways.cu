// Quantises a matrix and its transpose together. A block holds a 128 x 128 tile in registers, 8 x 8 to a thread, so
// each thread has whole runs in both directions. A tile knows its own group and block scales. For row and tensor scales
// a survey leaves each tile's maxima in the scratch memory, and a small kernel combines them.
#include <algorithm>

#include "cuda/common/runtime.h"
#include "cuda/ptx/dependent_launch.cuh"
#include "cuda/quantize/patch.cuh"
#include "cuda/quantize/two_way_job.cuh"
#include "plan/backends.h"

namespace gemm8::detail::cuda {
namespace {

constexpr int kThreads = 2 * kGroup;
constexpr int kDelayedSurveyBlocks = 256;  // few, since they nearly always return at once

__device__ __forceinline__ Band band_at(const TwoWayJob& job, unsigned index) {
  if (job.cast.segmented()) return job.bands[index];
  const int entry = job.cast.entries > 1 ? index / job.down : 0, first_row = (index - entry * job.down) * kGroup;
  return {entry, first_row, job.cast.m - first_row, first_row};
}

/// A tile. Each thread holds a patch of it, and also stands for one line: the first 128 for a row, the rest for a
/// column.
template <DType In>
class Tile {
 public:
  __device__ Tile(const TwoWayJob& job, unsigned index)
      : job_(job),
        down_(index / job.across),
        across_(index - down_ * job.across),
        cols_(job.cast.k - across_ * kGroup),
        band_(band_at(job, down_)) {
    const TwoWayCast& cast = job.cast;
    const Matrix& x = cast.by_rows.x;
    const int height = band_.rows - high() * kRun, width = cols_ - low() * kRun;
    if (!cast.source_rows.present) {
      patch_.load(address_in(x, band_.entry, row(high() * kRun), col(low() * kRun)), x, job.aligned.x, height, width);
      return;
    }
    // A half warp holds the same eight rows, so each lane looks up one of them.
    const int own = low() % kRun < height ? cast.source_of(row(high() * kRun + low() % kRun)) : -1;
    int sources[kRun];
#pragma unroll
    for (int i = 0; i < kRun; ++i) sources[i] = __shfl_sync(~0U, own, i, kRunsInGroup);
    patch_.gather(address_in(x, 0, 0, col(low() * kRun)), sources, x, job.aligned.x, width);
  }

  __device__ bool is_empty() const { return band_.rows == 0; }
  __device__ __forceinline__ float own_amax() const { return patch_.amax(); }

  __device__ __forceinline__ void survey_lines() const {
    const float amax = line_amax();
    const Partials& maxima = is_column() ? job_.column_maxima : job_.row_maxima;
    const std::int64_t tile_of_row = std::int64_t{job_.cast.segmented() ? 0 : band_.entry} * job_.across + across_;
    if (maxima.count && line_is_live()) maxima.at(is_column() ? down_ : tile_of_row, line()) = amax;
  }

  template <DType Out>
  __device__ __forceinline__ void quantize() const {
    const TwoWayCast& cast = job_.cast;
    if (cast.computes(Scaling::row) || cast.computes(Scaling::group) || cast.given_column_scales)
      quantize_by_lines<Out>();
    else
      quantize_alike<Out>();
    sum_columns();
  }

 private:
  __device__ static int high() { return threadIdx.x / kRunsInGroup; }
  __device__ static int low() { return threadIdx.x % kRunsInGroup; }
  __device__ std::int64_t row(int in_tile) const { return std::int64_t{band_.first_row} + in_tile; }
  __device__ std::int64_t col(int in_tile) const { return std::int64_t{across_} * kGroup + in_tile; }

  __device__ static bool is_column() { return threadIdx.x >= kGroup; }
  __device__ const Cast& own_way() const { return is_column() ? job_.cast.by_columns : job_.cast.by_rows; }
  __device__ int line() const { return (is_column() ? across_ * kGroup : band_.first_row) + threadIdx.x % kGroup; }
  __device__ bool line_is_live() const {
    return static_cast<int>(threadIdx.x % kGroup) < (is_column() ? cols_ : band_.rows);
  }
  __device__ float& line_scale() const {
    const int group = is_column() ? band_.first_column / kGroup : across_;
    return scale_of_line(own_way(), band_.entry, line())[group * own_way().scale.col_stride];
  }

  /// Takes a value for each row and each column of every patch, and gives the sum or the largest for this thread's
  /// line.
  __device__ __forceinline__ static float along_line(const Run& of_rows, const Run& of_columns, bool adds) {
    __shared__ alignas(16) float values[2][kRunsInGroup][kGroup + 4];  // the padding spreads the stores over the banks
    using Eight = Packet<DType::fp32, kRun>;
    reinterpret_cast<Eight&>(values[0][low()][high() * kRun]) = Eight::of(of_rows);
    reinterpret_cast<Eight&>(values[1][high()][low() * kRun]) = Eight::of(of_columns);
    __syncthreads();
    float total = 0;
#pragma unroll
    for (const auto& patches : values[is_column()]) {
      const float value = patches[threadIdx.x % kGroup];
      total = adds ? total + value : fmaxf(total, value);
    }
    return total;
  }

  __device__ __forceinline__ float line_amax() const {
    Run of_rows, of_columns;
    patch_.maxima(of_rows, of_columns);
    return along_line(of_rows, of_columns, false);
  }

  __device__ __forceinline__ void sum_columns() const {
    if (!job_.column_sums.count) return;
    Run sums;
    patch_.column_sums(sums);
    __syncthreads();
    const float sum = along_line(sums, sums, true);
    if (is_column() && line_is_live()) job_.column_sums.at(down_, line()) = sum;
  }

  /// Under one scale for the whole tile, both ways have the same bytes.
  template <DType Out>
  __device__ __forceinline__ void quantize_alike() const {
    const TwoWayCast& cast = job_.cast;
    const ScaleGrid& given = cast.by_rows.out.present ? cast.by_rows.scale : cast.by_columns.scale;
    const bool by_block = cast.computes(Scaling::block);
    float scale = by_block ? 0 : given.at({}, 0, 0);
    if (by_block || cast.amax.present) {
      const float amax = block_max<kThreads>(patch_.amax());
      if (cast.amax.present && threadIdx.x == 0) raise_atomically(cast.amax.data, amax);
      if (by_block) scale = cast.by_rows.scale_for(amax);
      if (by_block && threadIdx.x % kGroup == 0 && own_way().out.present) line_scale() = scale;
    }
    const Divider divider(scale);
    Patch<Out> bytes;
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      Run values;
      patch_.rows[i].widen(values);
      bytes.rows[i] = divider.quantize<Out>(values);
    }
    if (cast.by_rows.out.present) store_rows(bytes);
    if (cast.by_columns.out.present) store_columns(bytes.transposed());
  }

  template <DType Out>
  __device__ __forceinline__ void quantize_by_lines() const {
    __shared__ alignas(16) Divider dividers[2][kRunsInGroup][kRun + 2];  // the padding spreads the loads over the banks
    const TwoWayCast& cast = job_.cast;
    const bool has_scale = own_way().out.present && line_is_live();
    float scale = 1;
    if (cast.computes(Scaling::group)) {
      const float amax = line_amax();
      if (has_scale) line_scale() = scale = cast.by_rows.scale_for(amax);
    } else if (has_scale) {
      scale = line_scale();
    }
    dividers[is_column()][threadIdx.x % kGroup / kRun][threadIdx.x % kRun] = Divider(scale);
    __syncthreads();
    Patch<Out> bytes;
    Run values;
    if (cast.by_rows.out.present) {
#pragma unroll
      for (int i = 0; i < kRun; ++i) {
        patch_.rows[i].widen(values);
        bytes.rows[i] = Divider(dividers[0][high()][i]).quantize<Out, true>(values);
      }
      store_rows(bytes);
    }
    if (cast.by_columns.out.present) {
#pragma unroll
      for (int j = 0; j < kRun; ++j) {
        patch_.widen_column(j, values);
        bytes.rows[j] = Divider(dividers[1][low()][j]).quantize<Out>(values);  // the scales may be the caller's
      }
      store_columns(bytes);
    }
  }

  template <DType Out>
  __device__ __forceinline__ void store_rows(const Patch<Out>& bytes) const {
    const Matrix& out = job_.cast.by_rows.out;
    bytes.store(address_in(out, band_.entry, row(high() * kRun), col(low() * kRun)), out, job_.aligned.by_rows,
                band_.rows - high() * kRun, cols_ - low() * kRun);
  }

  /// The patches change hands in shared memory, so that a half warp stores a whole line.
  template <DType Out>
  __device__ __forceinline__ void store_columns(Patch<Out> bytes) const {
    __shared__ Packet<Out, kRun> turned[kRunsInGroup][kRun][kRunsInGroup];  // swizzled by the first index
#pragma unroll
    for (int j = 0; j < kRun; ++j) turned[low()][j][high() ^ low()] = bytes.rows[j];
    __syncthreads();
#pragma unroll
    for (int j = 0; j < kRun; ++j) bytes.rows[j] = turned[high()][j][high() ^ low()];
    const Matrix& out = job_.cast.by_columns.out;
    const int width = job_.cast.segmented() ? kGroup : band_.rows;  // a segment's padding is written too
    bytes.store(address_in(out, band_.entry, col(high() * kRun), std::int64_t{band_.first_column} + low() * kRun), out,
                job_.aligned.by_columns, cols_ - high() * kRun, width - low() * kRun);
  }

  const TwoWayJob& job_;
  int down_, across_;  // the first counts the bands of all entries
  int cols_;           // up to the matrix's edge
  Band band_;
  Patch<In> patch_;
};

template <DType In>
__global__ void __launch_bounds__(kThreads, In == DType::fp32 ? 2 : 4)
    survey_lines(const __grid_constant__ TwoWayJob job) {
  ptx::let_next_kernel_start();
  ptx::wait_for_previous_kernel();
  const Tile<In> tile(job, blockIdx.x);
  if (!tile.is_empty()) tile.survey_lines();
}

/// A delayed cast with a history reports a maximum of 0, which keeps its static scale.
template <DType In>
__global__ void __launch_bounds__(kThreads, In == DType::fp32 ? 2 : 4)
    survey_tensor(const __grid_constant__ TwoWayJob job) {
  ptx::let_next_kernel_start();
  ptx::wait_for_previous_kernel();
  float remembered = 0, amax = 0;
#pragma unroll 4
  for (unsigned step = threadIdx.x; step < job.cast.history_length; step += kThreads)
    remembered = fmaxf(remembered, job.cast.history_at(step));
  if (!job.cast.delayed() || !__syncthreads_or(remembered > 0)) {
#pragma unroll 1
    for (std::int64_t index = blockIdx.x; index < job.tiles; index += gridDim.x)
      amax = fmaxf(amax, Tile<In>(job, index).own_amax());
  }
  amax = block_max<kThreads>(amax);
  if (threadIdx.x == 0) job.tile_maxima.at(blockIdx.x, 0) = amax;
}

/// Backwards, since the end of x is what the survey, or the kernel that wrote x, left in L2.
template <DType In, DType Out>
__global__ void __launch_bounds__(kThreads, In == DType::fp32 ? 2 : 3)
    quantize_both_ways(const __grid_constant__ TwoWayJob job) {
  ptx::let_next_kernel_start();
  ptx::wait_for_previous_kernel();
  const Tile<In> tile(job, gridDim.x - 1 - blockIdx.x);
  if (!tile.is_empty()) tile.template quantize<Out>();
}

/// The strips' kernel takes rows of whole runs that fit a block's registers. This never looks at an address, so that a
/// plan's scratch memory suits every call.
Strips strips_for(const TwoWayCast& cast) {
  constexpr int kBlocksWanted = 256, kFewestTurns = 2, kMostTurns = 16;
  const Cast& rows = cast.by_rows;
  const std::int64_t threads = ceil_div(std::int64_t{cast.k} * size_of(rows.x.dtype), Strips::kBytesEach);
  if (!cast.computes(Scaling::row) || !cast.by_columns.scale.present || cast.by_columns.out.present ||
      cast.column_sums.present || rows.out.dtype != DType::e4m3 || cast.k % kRun != 0 || cast.k == 0 || cast.m == 0 ||
      cast.entries == 0 || threads > Strips::kMostThreads)
    return {};
  Strips strips{.team_threads = round_up(static_cast<int>(threads), 32)};
  strips.teams = Strips::kMostThreads / strips.team_threads;
  const std::int64_t turns = ceil_div(std::int64_t{cast.m} * cast.entries, strips.teams * kBlocksWanted);
  strips.turns = static_cast<int>(std::clamp<std::int64_t>(turns, kFewestTurns, kMostTurns));
  strips.count = ceil_div(cast.m, strips.teams * strips.turns);
  return strips;
}

}  // namespace

TwoWayJob::TwoWayJob(const TwoWayCast& cast, void* scratch)
    : cast(cast),
      down(ceil_div(cast.segmented() ? cast.by_columns.k : cast.m, kGroup)),
      across(ceil_div(cast.k, kGroup)),
      aligned{has_aligned_runs(cast.by_rows.x, kRun), has_aligned_runs(cast.by_rows.out, kRun),
              has_aligned_runs(cast.by_columns.out, kRun)},
      strips(strips_for(cast)) {
  const int matrices = cast.segmented() ? 1 : cast.entries;
  tiles = std::int64_t{matrices} * down * across;
  const auto take = [&](std::size_t bytes) {
    void* memory = scratch ? static_cast<char*>(scratch) + scratch_bytes : nullptr;
    scratch_bytes += bytes;
    return memory;
  };
  const auto partials = [&](bool needed, int tiles_each, int count, int entries, bool segmented = false) {
    if (!needed) return Partials{};
    void* memory = take(sizeof(float) * (segmented ? 1 : entries) * tiles_each * count);
    return Partials{static_cast<float*>(memory), tiles_each, count, entries, segmented};
  };
  // The bands and the strips' maxima come first, since they are stored as vectors.
  if (cast.segmented()) bands = static_cast<Band*>(take(sizeof(Band) * down));
  const bool by_lines = cast.computes(Scaling::row);
  column_maxima = partials(by_lines && cast.by_columns.scale.present, std::max(down, strips.count), cast.k,
                           cast.entries, cast.segmented());
  row_maxima = partials(by_lines && cast.by_rows.out.present, across, cast.m, matrices);
  const auto surveyors =
      static_cast<int>(std::min<std::int64_t>(tiles, cast.delayed() ? kDelayedSurveyBlocks : INT32_MAX));
  tile_maxima = partials(cast.computes(Scaling::tensor), surveyors, 1, 1);
  column_sums = partials(cast.column_sums.present, down, cast.k, cast.entries, cast.segmented());

  // There is room for either kernel. The addresses decide between them.
  if (!aligned.x || !aligned.by_rows) strips = {};
  column_maxima.tiles = strips.count ? strips.count : down;
  if (strips.count) row_maxima = {};
}

std::size_t scratch_bytes(const TwoWayCast& cast) { return TwoWayJob(cast, nullptr).scratch_bytes; }

void launch(const TwoWayCast& cast, const Context& context) {
  const TwoWayJob job(cast, context.scratch);
  const bool only_rows = !cast.segmented() && !cast.by_columns.scale.present && !cast.column_sums.present;
  if (only_rows && cast.computes(Scaling::row) && job.tiles > 0)
    return launch(cast.by_rows, context);  // needs no survey
  if (job.strips.count) return quantize_strips(job, context), combine_maxima(job, context);

  const auto start = [&](void (*kernel)(TwoWayJob), std::int64_t blocks) {
    if (blocks > 0)
      launch_kernel(reinterpret_cast<const void*>(kernel), {.blocks = blocks_for(blocks), .threads = kThreads}, &job,
                    context);
  };
  if (cast.segmented()) list_bands(job, context);
  with_unquantized_type(cast.by_rows.x.dtype, [&](auto type) {
    constexpr DType kIn = decltype(type)::value;
    if (cast.computes(Scaling::row)) start(survey_lines<kIn>, job.tiles);
    if (cast.computes(Scaling::tensor)) start(survey_tensor<kIn>, job.tile_maxima.tiles);
    combine_maxima(job, context);
    start(cast.by_rows.out.dtype == DType::e4m3 ? quantize_both_ways<kIn, DType::e4m3>
                                                : quantize_both_ways<kIn, DType::e5m2>,
          job.tiles);
  });
  combine_column_sums(job, context);
}

}  // namespace gemm8::detail::cuda

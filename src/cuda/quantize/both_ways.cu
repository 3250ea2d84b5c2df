// Quantises a matrix and its transpose together. A block holds a 128 x 128 tile in registers, 8 x 8 to a thread, so
// each thread has whole runs in both directions. A tile knows its own group and block scales. For row and tensor scales
// a survey leaves each tile's maxima in the scratch memory, and a small kernel combines them.
#include <algorithm>

#include "cuda/ptx/dependent_launch.cuh"
#include "cuda/quantize/patch.cuh"
#include "cuda/runtime.h"
#include "plan/backends.h"

namespace gemm8::detail::cuda {
namespace {

constexpr int kThreads = 2 * kGroup, kWarps = kThreads / 32;

/// One value from each tile, for each of `count` rows or columns.
struct Partials {
  __device__ float& at(std::int64_t tile, std::int64_t index) const { return values[tile * count + index]; }

  float* values = nullptr;
  std::int64_t tiles = 0;
  int count = 0;  // 0 if they are not needed
};

struct Job {
  Job(const TwoWayCast& cast, void* scratch)
      : cast(cast),
        down(ceil_div(cast.m, kGroup)),
        across(ceil_div(cast.k, kGroup)),
        tiles(std::int64_t{down} * across),
        aligned{has_aligned_runs(cast.by_rows.x, kRun), has_aligned_runs(cast.by_rows.out, kRun),
                has_aligned_runs(cast.by_columns.out, kRun)} {
    const auto take = [&](bool needed, std::int64_t tiles_along, int count) {
      if (!needed) return Partials{};
      const Partials partials{scratch ? static_cast<float*>(scratch) + floats : nullptr, tiles_along, count};
      floats += tiles_along * count;
      return partials;
    };
    row_maxima = take(computes(Scaling::row) && cast.by_rows.out.present, across, cast.m);
    column_maxima = take(computes(Scaling::row) && cast.by_columns.out.present, down, cast.k);
    tile_maxima = take(computes(Scaling::tensor), tiles, 1);
    column_sums = take(cast.column_sums.present, down, cast.k);
  }

  GEMM8_INLINE bool computes(Scaling scaling) const {
    return cast.by_rows.computes_scale && cast.by_rows.scaling == scaling;
  }
  GEMM8_INLINE bool surveys() const { return computes(Scaling::row) || computes(Scaling::tensor); }

  TwoWayCast cast;
  int down, across;
  std::int64_t tiles, floats = 0;
  struct {
    bool x, by_rows, by_columns;
  } aligned;
  Partials row_maxima, column_maxima, tile_maxima, column_sums;
};

/// A tile. Each thread holds a patch of it, and also stands for one line: the first 128 for a row, the rest for a
/// column.
template <DType In>
class Tile {
 public:
  __device__ Tile(const Job& job, unsigned index)
      : job_(job),
        index_(index),
        down_(index / job.across),
        across_(index - down_ * job.across),
        rows_(job.cast.m - down_ * kGroup),
        cols_(job.cast.k - across_ * kGroup) {
    const Matrix& x = job.cast.by_rows.x;
    const char* from = x.address({}, 0, row(high() * kRun), col(low() * kRun));
    ptx::let_next_kernel_start();
    ptx::wait_for_previous_kernel();
    patch_.load(from, x, job.aligned.x, rows_ - high() * kRun, cols_ - low() * kRun);
  }

  __device__ __forceinline__ void survey() const {
    if (job_.computes(Scaling::tensor)) {
      const float amax = block_max<kThreads>(patch_.amax());
      if (threadIdx.x == 0) job_.tile_maxima.at(index_, 0) = amax;
    } else {
      const float amax = line_amax();
      const Partials& maxima = is_column() ? job_.column_maxima : job_.row_maxima;
      if (maxima.count && line_is_live()) maxima.at(tile_along_line(), line()) = amax;
    }
    sum_columns();
  }

  template <DType Out>
  __device__ __forceinline__ void quantize() const {
    if (job_.computes(Scaling::row) || job_.computes(Scaling::group))
      quantize_by_lines<Out>();
    else
      quantize_alike<Out>();
    if (!job_.surveys()) sum_columns();
  }

 private:
  __device__ static int high() { return threadIdx.x / kRunsInGroup; }
  __device__ static int low() { return threadIdx.x % kRunsInGroup; }
  __device__ std::int64_t row(int in_tile) const { return std::int64_t{down_} * kGroup + in_tile; }
  __device__ std::int64_t col(int in_tile) const { return std::int64_t{across_} * kGroup + in_tile; }

  __device__ static bool is_column() { return threadIdx.x >= kGroup; }
  __device__ const Cast& own_way() const { return is_column() ? job_.cast.by_columns : job_.cast.by_rows; }
  __device__ int line() const { return (is_column() ? across_ : down_) * kGroup + threadIdx.x % kGroup; }
  __device__ bool line_is_live() const {
    return static_cast<int>(threadIdx.x % kGroup) < (is_column() ? cols_ : rows_);
  }
  __device__ int tile_along_line() const { return is_column() ? down_ : across_; }
  __device__ float& line_scale() const {
    const ScaleGrid& scale = own_way().scale;
    return scale.row({}, 0, line())[tile_along_line() * scale.col_stride];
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
    const bool by_block = job_.computes(Scaling::block);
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
    if (job_.computes(Scaling::group)) {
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
        bytes.rows[j] = Divider(dividers[1][low()][j]).quantize<Out, true>(values);
      }
      store_columns(bytes);
    }
  }

  template <DType Out>
  __device__ __forceinline__ void store_rows(const Patch<Out>& bytes) const {
    const Matrix& out = job_.cast.by_rows.out;
    bytes.store(out.data + row(high() * kRun) * out.row_stride + col(low() * kRun) * out.col_stride, out,
                job_.aligned.by_rows, rows_ - high() * kRun, cols_ - low() * kRun);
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
    bytes.store(out.data + col(high() * kRun) * out.row_stride + row(low() * kRun) * out.col_stride, out,
                job_.aligned.by_columns, cols_ - high() * kRun, rows_ - low() * kRun);
  }

  const Job& job_;
  unsigned index_;
  int down_, across_, rows_, cols_;  // the last two count up to the matrix's edge
  Patch<In> patch_;
};

template <DType In>
__global__ void __launch_bounds__(kThreads, In == DType::fp32 ? 2 : 4) survey_tiles(const __grid_constant__ Job job) {
  Tile<In>(job, blockIdx.x).survey();
}

/// Backwards, since the end of x is what the survey, or the kernel that wrote x, left in L2.
template <DType In, DType Out>
__global__ void __launch_bounds__(kThreads, In == DType::fp32 ? 2 : 3)
    quantize_both_ways(const __grid_constant__ Job job) {
  Tile<In>(job, gridDim.x - 1 - blockIdx.x).template quantize<Out>();
}

/// Combines the partial values of 32 rows or columns in a fixed order, and calls `finish(index, total)`.
template <class Combine, class Finish>
__device__ __forceinline__ void combine_tiles(const Partials& partials, Combine combine, Finish finish) {
  __shared__ float of_warp[kWarps][32];
  const std::int64_t index = std::int64_t{blockIdx.x} * 32 + threadIdx.x % 32;
  float total = 0;
#pragma unroll 8
  for (std::int64_t tile = threadIdx.x / 32; tile < partials.tiles; tile += kWarps)
    total = combine(total, index < partials.count ? partials.at(tile, index) : 0);
  of_warp[threadIdx.x / 32][threadIdx.x % 32] = total;
  __syncthreads();
  if (threadIdx.x >= 32 || index >= partials.count) return;
  for (int warp = 1; warp < kWarps; ++warp) total = combine(total, of_warp[warp][threadIdx.x]);
  finish(index, total);
}

enum Total : unsigned { kRowScales, kColumnScales, kColumnSums, kTotals };

__global__ void __launch_bounds__(kThreads) combine_partials(const __grid_constant__ Job job) {
  ptx::let_next_kernel_start();
  ptx::wait_for_previous_kernel();
  if (blockIdx.y == kColumnSums) {
    const Matrix& sums = job.cast.column_sums;
    return combine_tiles(
        job.column_sums, [](float x, float y) { return x + y; },
        [&](int col, float sum) { *reinterpret_cast<float*>(sums.address({}, 0, 0, col)) = sum; });
  }
  const Cast& cast = blockIdx.y == kRowScales ? job.cast.by_rows : job.cast.by_columns;
  const auto write_scale = [&](int row, float amax) { *cast.scale.row({}, 0, row) = cast.scale_for(amax); };
  if (!job.tile_maxima.count)
    return combine_tiles(
        blockIdx.y == kRowScales ? job.row_maxima : job.column_maxima, [](float x, float y) { return fmaxf(x, y); },
        write_scale);
  if (blockIdx.x > 0 || !cast.out.present) return;
  float amax = 0;
#pragma unroll 8
  for (std::int64_t tile = threadIdx.x; tile < job.tiles; tile += kThreads)
    amax = fmaxf(amax, job.tile_maxima.at(tile, 0));
  amax = block_max<kThreads>(amax);
  if (threadIdx.x == 0) write_scale(0, amax);
}

}  // namespace

std::size_t scratch_bytes(const TwoWayCast& cast) { return Job(cast, nullptr).floats * sizeof(float); }

void launch(const TwoWayCast& cast, const Context& context) {
  const Job job(cast, context.scratch);
  const bool only_rows = !cast.by_columns.out.present && !cast.column_sums.present;
  if (only_rows && job.computes(Scaling::row) && job.tiles > 0)
    return launch(cast.by_rows, context);  // needs no survey
  const auto start = [&](void (*kernel)(Job), dim3 blocks) {
    if (blocks.x > 0)
      launch_kernel(reinterpret_cast<const void*>(kernel), {.blocks = blocks, .threads = kThreads}, &job, context);
  };
  const int longest =
      std::max({job.row_maxima.count, job.column_maxima.count, job.tile_maxima.count, job.column_sums.count});
  const dim3 tiles(blocks_for(job.tiles)), totals(ceil_div(longest, 32), kTotals);
  with_unquantized_type(cast.by_rows.x.dtype, [&](auto type) {
    constexpr DType kIn = decltype(type)::value;
    if (job.surveys()) start(survey_tiles<kIn>, tiles), start(combine_partials, totals);
    start(cast.by_rows.out.dtype == DType::e4m3 ? quantize_both_ways<kIn, DType::e4m3>
                                                : quantize_both_ways<kIn, DType::e5m2>,
          tiles);
    if (!job.surveys()) start(combine_partials, totals);
  });
}

}  // namespace gemm8::detail::cuda

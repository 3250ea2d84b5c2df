// Quantises a matrix and its transpose together. A block holds a 128 x 128 tile in registers, 8 x 8 to a thread, so
// each thread has whole runs in both directions. A tile knows its own group and block scales. For row and tensor scales
// a survey leaves each tile's maxima in the scratch memory, and a small kernel combines them.
#include <algorithm>

#include "cuda/ptx/dependent_launch.cuh"
#include "cuda/quantize/run.cuh"
#include "cuda/runtime.h"
#include "plan/backends.h"

namespace gemm8::detail::cuda {
namespace {

constexpr int kThreads = kRunsInGroup * kRunsInGroup, kWarps = kThreads / 32;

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
        tiles(std::int64_t{down} * across) {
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
  Partials row_maxima, column_maxima, tile_maxima, column_sums;
};

/// A tile, and this thread's 8 x 8 patch of it.
template <DType In>
class Tile {
 public:
  __device__ Tile(const Job& job, std::int64_t index)
      : job_(job),
        index_(index),
        down_(index / job.across),
        across_(index - std::int64_t{down_} * job.across),
        rows_(job.cast.m - down_ * kGroup),
        cols_(job.cast.k - across_ * kGroup) {
    const Matrix& x = job.cast.by_rows.x;
    const char* from = x.address({}, 0, row(patch_row()), col(patch_col()));
#pragma unroll
    for (int i = 0; i < kRun; ++i, from += x.row_stride * size_of(In))
      packets_[i] = patch_row() + i < rows_ ? Packet<In, kRun>::load(from, x.col_stride, cols_ - patch_col())
                                            : Packet<In, kRun>{};
  }

  __device__ void survey() const {
    if (job_.row_maxima.count) {
#pragma unroll
      for (int i = 0; i < kRun; ++i) {
        const float amax = row_amax(i);
        if (patch_col() == 0 && patch_row() + i < rows_) job_.row_maxima.at(across_, row(patch_row() + i)) = amax;
      }
    }
    if (job_.column_maxima.count) {
      const float amax = column_amax();
      if (holds_column()) job_.column_maxima.at(down_, col(threadIdx.x)) = amax;
    }
    if (job_.tile_maxima.count) {
      const float amax = block_max<kThreads>(patch_amax());
      if (threadIdx.x == 0) job_.tile_maxima.at(index_, 0) = amax;
    }
    sum_columns();
  }

  template <DType Out>
  __device__ void quantize() const {
    const TwoWayCast& cast = job_.cast;
    float block_scale = 0;
    if (job_.computes(Scaling::block) || cast.amax.present) {
      const float amax = block_max<kThreads>(patch_amax());
      block_scale = cast.by_rows.scale_for(amax);
      if (cast.amax.present && threadIdx.x == 0) raise_atomically(cast.amax.data, amax);
    }
    if (cast.by_rows.out.present) write_rows<Out>(block_scale);
    if (cast.by_columns.out.present) write_columns<Out>(block_scale);
    if (!job_.surveys()) sum_columns();
  }

 private:
  __device__ static int patch_row() { return threadIdx.x / kRunsInGroup * kRun; }
  __device__ static int patch_col() { return threadIdx.x % kRunsInGroup * kRun; }
  __device__ std::int64_t row(int in_tile) const { return std::int64_t{down_} * kGroup + in_tile; }
  __device__ std::int64_t col(int in_tile) const { return std::int64_t{across_} * kGroup + in_tile; }
  /// Results for whole columns come to the first 128 threads.
  __device__ bool holds_column() const { return static_cast<int>(threadIdx.x) < min(kGroup, cols_); }

  __device__ __forceinline__ void column(int j, Run& values) const {
#pragma unroll
    for (int i = 0; i < kRun; ++i) values[i] = decode<In>(packets_[i].bits(j));
  }
  __device__ __forceinline__ float own_amax(int i) const {
    Run values;
    packets_[i].widen(values);
    return amax_of(values);
  }
  __device__ __forceinline__ float row_amax(int i) const { return group_max(own_amax(i)); }
  __device__ __forceinline__ float patch_amax() const {
    float amax = 0;
#pragma unroll
    for (int i = 0; i < kRun; ++i) amax = fmaxf(amax, own_amax(i));
    return amax;
  }

  /// Reduces each of the patch's columns by `of_run`, then the patches above one another by `combine`.
  template <class OfRun, class Combine>
  __device__ __forceinline__ float reduce_columns(OfRun of_run, Combine combine) const {
    __shared__ alignas(16) float of_warp[kWarps][kGroup];
    Run own;
#pragma unroll
    for (int j = 0; j < kRun; ++j) {
      Run values;
      column(j, values);
      own[j] = of_run(values);
      own[j] = combine(own[j], __shfl_xor_sync(~0U, own[j], kRunsInGroup));
    }
    __syncthreads();
    if (threadIdx.x % 32 < kRunsInGroup)
      reinterpret_cast<Packet<DType::fp32, kRun>&>(of_warp[threadIdx.x / 32][patch_col()]) =
          Packet<DType::fp32, kRun>::of(own);
    __syncthreads();
    float total = 0;
#pragma unroll
    for (int warp = 0; warp < kWarps; ++warp) total = combine(total, of_warp[warp][threadIdx.x % kGroup]);
    return total;
  }
  __device__ __forceinline__ float column_amax() const {
    return reduce_columns([](const Run& values) { return amax_of(values); },
                          [](float x, float y) { return fmaxf(x, y); });
  }
  __device__ __forceinline__ void sum_columns() const {
    if (!job_.column_sums.count) return;
    const auto sum_of = [](const Run& v) { return ((v[0] + v[1]) + (v[2] + v[3])) + ((v[4] + v[5]) + (v[6] + v[7])); };
    const float sum = reduce_columns(sum_of, [](float x, float y) { return x + y; });
    if (holds_column()) job_.column_sums.at(down_, col(threadIdx.x)) = sum;
  }

  template <DType Out>
  __device__ __forceinline__ void write_rows(float block_scale) const {
    const Cast& cast = job_.cast.by_rows;
    const bool by_group = job_.computes(Scaling::group), by_block = job_.computes(Scaling::block);
    float* scale_at = cast.scale.row({}, 0, down_ * kGroup) + across_ * cast.scale.col_stride;
    if (by_block && threadIdx.x == 0) *scale_at = block_scale;
    scale_at += patch_row() * cast.scale.row_stride;
    Run scales;  // all loads first, so that their latencies overlap
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      const bool given = !by_group && !by_block && cast.scale.present && patch_row() + i < rows_;
      scales[i] = given ? scale_at[i * cast.scale.row_stride] : by_block ? block_scale : cast.scale.value;
    }
    char* to = cast.out.address({}, 0, row(patch_row()), col(patch_col()));
#pragma unroll
    for (int i = 0; i < kRun; ++i, to += cast.out.row_stride) {
      const bool live = patch_row() + i < rows_;
      if (by_group) {
        scales[i] = cast.scale_for(row_amax(i));
        if (live && patch_col() == 0) scale_at[i * cast.scale.row_stride] = scales[i];
      }
      Run values;
      packets_[i].widen(values);
      if (live) store_run<Out>(values, Divider(scales[i], Out), to, cast.out.col_stride, cols_ - patch_col());
    }
  }

  /// The runs change hands in shared memory, so that a half warp stores a whole line.
  template <DType Out>
  __device__ __forceinline__ void write_columns(float block_scale) const {
    __shared__ float scales[kGroup];
    __shared__ Packet<Out, kRun> turned[kGroup][kRunsInGroup];  // swizzled by the column's run
    const Cast& cast = job_.cast.by_columns;
    const bool by_group = job_.computes(Scaling::group), by_block = job_.computes(Scaling::block);
    float scale = by_group ? cast.scale_for(column_amax()) : by_block ? block_scale : cast.scale.value;
    if (holds_column() && cast.scale.present) {
      float* scale_at = cast.scale.row({}, 0, col(threadIdx.x)) + down_ * cast.scale.col_stride;
      if (!by_group && !by_block)
        scale = *scale_at;
      else if (by_group || threadIdx.x == 0)
        *scale_at = scale;
    }
    if (threadIdx.x < kGroup) scales[threadIdx.x] = scale;
    __syncthreads();
    const int high = threadIdx.x / kRunsInGroup, low = threadIdx.x % kRunsInGroup;
#pragma unroll
    for (int j = 0; j < kRun; ++j) {
      Run values;
      column(j, values);
      turned[patch_col() + j][high ^ low] = quantize_run<Out>(values, Divider(scales[patch_col() + j], Out));
    }
    __syncthreads();
    char* to = cast.out.address({}, 0, col(high * kRun), row(low * kRun));
#pragma unroll
    for (int j = 0; j < kRun; ++j, to += cast.out.row_stride)
      if (high * kRun + j < cols_)
        turned[high * kRun + j][high ^ low].store(to, cast.out.col_stride, rows_ - low * kRun);
  }

  const Job& job_;
  std::int64_t index_;
  int down_, across_, rows_, cols_;  // the last two count up to the matrix's edge
  Packet<In, kRun> packets_[kRun];
};

template <DType In>
__global__ void __launch_bounds__(kThreads, In == DType::fp32 ? 2 : 4) survey_tiles(const __grid_constant__ Job job) {
  ptx::let_next_kernel_start();
  ptx::wait_for_previous_kernel();
  for (std::int64_t index = blockIdx.x; index < job.tiles; index += gridDim.x) Tile<In>(job, index).survey();
}

/// Backwards, since the end of x is what the survey, or the kernel that wrote x, left in L2.
template <DType In, DType Out>
__global__ void __launch_bounds__(kThreads, In == DType::fp32 ? 2 : 3)
    quantize_both_ways(const __grid_constant__ Job job) {
  ptx::let_next_kernel_start();
  ptx::wait_for_previous_kernel();
  for (std::int64_t index = job.tiles - 1 - blockIdx.x; index >= 0; index -= gridDim.x)
    Tile<In>(job, index).template quantize<Out>();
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
  with_wide_type(cast.by_rows.x.dtype, [&](auto type) {
    constexpr DType kIn = decltype(type)::value;
    if (job.surveys()) start(survey_tiles<kIn>, tiles), start(combine_partials, totals);
    start(cast.by_rows.out.dtype == DType::e4m3 ? quantize_both_ways<kIn, DType::e4m3>
                                                : quantize_both_ways<kIn, DType::e5m2>,
          tiles);
    if (!job.surveys()) start(combine_partials, totals);
  });
}

}  // namespace gemm8::detail::cuda

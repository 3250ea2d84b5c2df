// Quantisation by rows, with the RMS norm and its residual in the same pass. A block holds up to 16384 elements of its
// row in registers, so x is read once; a longer row is read again, from L2.
#include <algorithm>

#include "cuda/ptx/dependent_launch.cuh"
#include "cuda/quantize/kernels.h"
#include "cuda/quantize/run.cuh"
#include "cuda/runtime.h"

namespace gemm8::detail::cuda {
namespace {

constexpr int kMaxThreads = 512, kHeldRuns = 4;
using Held = Run[kHeldRuns];

/// The elements of a row that the block holds at once.
struct Span {
  __device__ std::int64_t col(int run) const { return first + (run * blockDim.x + threadIdx.x) * kRun; }
  __device__ int count(int run) const { return k - col(run); }
  /// Whether any lane of this warp has elements in that run.
  __device__ bool live(int run) const { return first + (run * blockDim.x + threadIdx.x / 32 * 32) * kRun < k; }

  std::int64_t first;
  int k;
};

/// Calls `combine(held value, loaded value)` for each element.
template <class Combine>
__device__ __forceinline__ void load(Held& held, const Matrix& matrix, const char* row, Span span, Combine combine) {
  with_wide_type(matrix.dtype, [&](auto type) {
    constexpr DType kType = decltype(type)::value;
    Packet<kType, kRun> packets[kHeldRuns]{};
#pragma unroll
    for (int run = 0; run < kHeldRuns; ++run)
      if (span.count(run) > 0)
        packets[run] = Packet<kType, kRun>::load(row + span.col(run) * matrix.col_stride * size_of(kType),
                                                 matrix.col_stride, span.count(run));
#pragma unroll
    for (int run = 0; run < kHeldRuns; ++run) {
      if (run > 0 && !span.live(run)) break;
#pragma unroll
      for (int i = 0; i < kRun; ++i) combine(held[run][i], decode<kType>(packets[run].bits(i)));
    }
  });
}

/// Stores the held values, and leaves them rounded as they were stored.
__device__ __forceinline__ void store_residual(Held& held, const Matrix& matrix, char* row, Span span) {
  with_wide_type(matrix.dtype, [&](auto type) {
    constexpr DType kType = decltype(type)::value;
#pragma unroll
    for (int run = 0; run < kHeldRuns; ++run) {
      if (span.count(run) <= 0) break;
      const auto packet = Packet<kType, kRun>::of(held[run]);
      packet.store(row + span.col(run) * matrix.col_stride * size_of(kType), matrix.col_stride, span.count(run));
      packet.widen(held[run]);
    }
  });
}

__device__ float warp_sum(float value) {
#pragma unroll
  for (int distance = 16; distance > 0; distance /= 2) value += __shfl_xor_sync(~0U, value, distance);
  return value;
}

template <bool Norm>
__device__ __forceinline__ void reduce_in_block(float& amax, float& squares) {
  __shared__ float2 of_warp[kMaxThreads / 32];
  const int lane = threadIdx.x % 32;
  const float2 own{warp_max(amax), Norm ? warp_sum(squares) : 0};
  if (lane == 0) of_warp[threadIdx.x / 32] = own;
  __syncthreads();
  const float2 other = lane < blockDim.x / 32 ? of_warp[lane] : float2{};
  amax = warp_max(other.x);
  if (Norm) squares = warp_sum(other.y);
}

template <bool Norm>
__global__ void __launch_bounds__(kMaxThreads, Norm ? 1 : 2) quantize_by_rows(const __grid_constant__ Cast cast) {
  const auto assign = [](float& held, float loaded) { held = loaded; };
  const auto multiply = [](float& held, float loaded) { held *= loaded; };
  const int span_length = blockDim.x * kHeldRuns * kRun;
  const bool has_residual = Norm && cast.residual.present;
  const bool by_row = !Norm || (cast.computes_scale && cast.scaling == Scaling::row);
  ptx::let_next_kernel_start();
  if (Norm && threadIdx.x * 32 < cast.k)
    ptx::prefetch_to_l2(cast.norm_weight.address(cast.batch, 0, 0, threadIdx.x * 32));

  for (std::int64_t index = blockIdx.x; index < std::int64_t{cast.m} * cast.batch.count; index += gridDim.x) {
    const int batch = cast.batch.rank ? index / cast.m : 0, row = index - std::int64_t{batch} * cast.m;
    const char* x = cast.x.address(cast.batch, batch, row);
    char* residual = Norm ? cast.residual.address(cast.batch, batch, row) : nullptr;
    char* out = cast.out.address(cast.batch, batch, row);
    float* scales = cast.scale.row(cast.batch, batch, row);
    if (index != blockIdx.x) __syncthreads();
    ptx::wait_for_previous_kernel();

    // The weight comes before the division by the RMS, so that one reduction gives the RMS and the amax.
    Held held{};
    float amax = 0, squares = 0;
    for (Span span{0, cast.k}; span.first < cast.k; span.first += span_length) {
      load(held, cast.x, x, span, assign);
      if (has_residual) {
        load(held, cast.residual, residual, span, [](float& sum, float loaded) { sum += loaded; });
        store_residual(held, cast.residual, residual, span);
      }
      if (Norm)
        load(held, cast.norm_weight, cast.norm_weight.data, span, [&](float& value, float weight) {
          squares += value * value;
          value *= weight;
        });
#pragma unroll
      for (int run = 0; run < kHeldRuns; ++run)
        if (span.live(run)) amax = fmaxf(amax, amax_of(held[run]));
    }
    reduce_in_block<Norm>(amax, squares);
    const float inverse_rms = Norm ? rsqrtf(squares / cast.k + cast.eps) : 1;
    float scale = by_row ? cast.scale_for(finite_magnitude(amax * inverse_rms)) : cast.scale.value;
    if (by_row && threadIdx.x == 0) *scales = scale;

    for (Span span{0, cast.k}; span.first < cast.k; span.first += span_length) {
      if (cast.k > span_length) {
        load(held, has_residual ? cast.residual : cast.x, has_residual ? residual : x, span, assign);
        if (Norm) load(held, cast.norm_weight, cast.norm_weight.data, span, multiply);
      }
      const auto store = [&](auto type) {
        constexpr DType kOut = decltype(type)::value;
        Divider divider(scale, kOut);
#pragma unroll
        for (int run = 0; run < kHeldRuns; ++run) {
          if (!span.live(run)) break;
          const int count = span.count(run);
#pragma unroll
          for (float& value : held[run]) value *= inverse_rms;
          if (!by_row && cast.scale.present) {
            float* own = scales + span.col(run) / kGroup * cast.scale.col_stride;
            if (cast.computes_scale) {
              scale = cast.scale_for(group_max(amax_of(held[run])));
              if (count > 0 && threadIdx.x % kRunsInGroup == 0) *own = scale;
            } else if (count > 0) {
              scale = *own;
            }
            divider = Divider(scale, kOut);
          }
          store_run<kOut>(held[run], divider, out + span.col(run) * cast.out.col_stride * size_of(kOut),
                          cast.out.col_stride, count);
        }
      };
      if (Norm && cast.out.dtype == DType::fp32)
        store(TypeTag<DType::fp32>{});
      else
        with_8_bit_type(cast.out.dtype, store);
    }
  }
}

}  // namespace

void quantize_rows(const Cast& cast, const Context& context) {
  // Many rows want the most bytes in flight for each thread; a few want the least work for each.
  const std::int64_t rows = std::int64_t{cast.m} * cast.batch.count;
  const int runs_each = rows > context.device.multiprocessors ? kHeldRuns : 2;
  const int threads = std::clamp(round_up(ceil_div(cast.k, kRun * runs_each), 32), 32, kMaxThreads);
  launch_kernel(
      reinterpret_cast<const void*>(cast.norm_weight.present ? quantize_by_rows<true> : quantize_by_rows<false>),
      {.blocks = blocks_for(rows), .threads = threads}, &cast, context);
}

}  // namespace gemm8::detail::cuda

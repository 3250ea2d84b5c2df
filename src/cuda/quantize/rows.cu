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

template <DType Type, class Combine>
__device__ __forceinline__ void combine_runs(Held& held, const Packet<Type, kRun> (&packets)[kHeldRuns], Span span,
                                             Combine combine) {
#pragma unroll
  for (int run = 0; run < kHeldRuns; ++run) {
    if (run > 0 && !span.live(run)) break;
#pragma unroll
    for (int i = 0; i < kRun; ++i) combine(held[run][i], decode<Type>(packets[run].bits(i)));
  }
}

/// A span of a row of any type, stride and alignment. It is read when it is used.
class AnySpan {
 public:
  __device__ AnySpan(const Matrix& matrix, char* row, Span span, bool = true)
      : matrix_(matrix), row_(row), span_(span) {}

  /// Calls `combine(held value, own value)` for each element.
  template <class Combine>
  __device__ __forceinline__ void into(Held& held, Combine combine) const {
    with_unquantized_type(matrix_.dtype, [&](auto type) {
      Packet<decltype(type)::value, kRun> packets[kHeldRuns]{};
#pragma unroll
      for (int run = 0; run < kHeldRuns; ++run)
        if (span_.count(run) > 0)
          packets[run] = load_run<decltype(type)::value, kRun>(at(run), matrix_.col_stride, span_.count(run));
      combine_runs(held, packets, span_, combine);
    });
  }

  /// Stores the held values, and leaves them rounded as they were stored.
  __device__ __forceinline__ void store(Held& held) const {
    with_unquantized_type(matrix_.dtype, [&](auto type) {
#pragma unroll
      for (int run = 0; run < kHeldRuns && span_.count(run) > 0; ++run) {
        const auto packet = Packet<decltype(type)::value, kRun>::of(held[run]);
        store_run(packet, at(run), matrix_.col_stride, span_.count(run));
        packet.widen(held[run]);
      }
    });
  }

 private:
  __device__ char* at(int run) const { return row_ + span_.col(run) * matrix_.col_stride * size_of(matrix_.dtype); }

  const Matrix& matrix_;
  char* row_;
  Span span_;
};

/// The same for whole, aligned runs of bf16, which are read at once so that several spans' latencies overlap.
class UsualSpan {
 public:
  __device__ UsualSpan(const Matrix&, char* row, Span span, bool present = true)
      : row_(reinterpret_cast<Runs*>(row) + threadIdx.x), span_(span) {
#pragma unroll
    for (int run = 0; run < kHeldRuns; ++run)
      if (present && span.count(run) > 0) packets_[run] = row_[run * blockDim.x];
  }

  template <class Combine>
  __device__ __forceinline__ void into(Held& held, Combine combine) const {
    combine_runs(held, packets_, span_, combine);
  }

  __device__ __forceinline__ void store(Held& held) const {
#pragma unroll
    for (int run = 0; run < kHeldRuns && span_.count(run) > 0; ++run) {
      const auto packet = Runs::of(held[run]);
      row_[run * blockDim.x] = packet;
      packet.widen(held[run]);
    }
  }

 private:
  using Runs = Packet<DType::bf16, kRun>;
  Runs *row_, packets_[kHeldRuns]{};
  Span span_;
};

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

/// `Usual` is bf16 to e4m3 with row scales, in one span. Between two products this kernel's time is its latency, which
/// cold instructions add to, and its registers must fit beside theirs.
template <bool Norm, bool Usual>
__global__ void __maxnreg__(Norm ? (Usual ? 96 : 128) : 64) quantize_by_rows(const __grid_constant__ Cast cast) {
  using Source = std::conditional_t<Usual, UsualSpan, AnySpan>;
  const auto assign = [](float& held, float loaded) { held = loaded; };
  const auto multiply = [](float& held, float loaded) { held *= loaded; };
  const int span_length = blockDim.x * kHeldRuns * kRun;
  const bool has_residual = Norm && cast.residual.present;
  const bool by_row = Usual || !Norm || (cast.computes_scale && cast.scaling == Scaling::row);
  ptx::let_next_kernel_start();
  if (Norm && threadIdx.x * 32 < cast.k && blockIdx.x == 0)
    ptx::prefetch_to_l2(cast.norm_weight.address(cast.batch, 0, 0, threadIdx.x * 32));

  for (std::int64_t index = blockIdx.x; index < std::int64_t{cast.m} * cast.batch.count; index += gridDim.x) {
    const int batch = cast.batch.rank ? index / cast.m : 0, row = index - std::int64_t{batch} * cast.m;
    char* x = cast.x.address(cast.batch, batch, row);
    char* residual = Norm ? cast.residual.address(cast.batch, batch, row) : nullptr;
    char* out = cast.out.address(cast.batch, batch, row);
    float* scales = cast.scale.row(cast.batch, batch, row);
    if (index != blockIdx.x) __syncthreads();
    if (Usual && !cast.batch.rank && index + gridDim.x < cast.m && threadIdx.x * 64 < cast.k)
      ptx::prefetch_to_l2(x + 2 * (gridDim.x * cast.x.row_stride + threadIdx.x * 64));
    ptx::wait_for_previous_kernel();

    // The weight comes before the division by the RMS, so that one reduction gives the RMS and the amax.
    Held held{};
    float amax = 0, squares = 0;
    for (Span span{0, cast.k}; span.first < cast.k; span.first += span_length) {
      const Source values(cast.x, x, span), sums(cast.residual, residual, span, has_residual),
          weights(cast.norm_weight, cast.norm_weight.data, span, Norm);
      values.into(held, assign);
      if (has_residual) {
        sums.into(held, [](float& sum, float loaded) { sum += loaded; });
        sums.store(held);
      }
      if (Norm)
        weights.into(held, [&](float& value, float weight) {
          squares += value * value;
          value *= weight;
        });
#pragma unroll
      for (int run = 0; run < kHeldRuns; ++run)
        if (span.live(run)) amax = fmaxf(amax, amax_of(held[run]));
      if (Usual) break;
    }
    reduce_in_block<Norm>(amax, squares);
    const float inverse_rms = Norm ? rsqrtf(squares / cast.k + cast.eps) : 1;
    float scale = by_row ? cast.scale_for(finite_magnitude(amax * inverse_rms)) : cast.scale.value;
    if (by_row && threadIdx.x == 0) *scales = scale;

    for (Span span{0, cast.k}; span.first < cast.k; span.first += span_length) {
      if (!Usual && cast.k > span_length) {
        AnySpan(has_residual ? cast.residual : cast.x, has_residual ? residual : x, span).into(held, assign);
        if (Norm) AnySpan(cast.norm_weight, cast.norm_weight.data, span).into(held, multiply);
      }
      const auto store = [&](auto type) {
        constexpr DType kOut = decltype(type)::value;
        Divider divider(scale);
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
            divider = Divider(scale);
          }
          const auto packet = divider.quantize<kOut, Usual>(held[run]);
          if constexpr (!Usual)
            store_run(packet, out + span.col(run) * cast.out.col_stride * size_of(kOut), cast.out.col_stride, count);
          else if (count > 0)
            reinterpret_cast<Packet<kOut, kRun>*>(out)[run * blockDim.x + threadIdx.x] = packet;
        }
      };
      if constexpr (Usual) {
        store(TypeTag<DType::e4m3>{});
        break;
      } else if (Norm && cast.out.dtype == DType::fp32)
        store(TypeTag<DType::fp32>{});
      else
        with_8_bit_type(cast.out.dtype, store);
    }
  }
}

bool is_usual(const Cast& cast) {
  const auto whole_runs = [](const Matrix& matrix) {
    return !matrix.present || (matrix.dtype == DType::bf16 && has_aligned_runs(matrix, kRun));
  };
  return cast.computes_scale && cast.scaling == Scaling::row && cast.out.dtype == DType::e4m3 && cast.k % kRun == 0 &&
         cast.amax_limit == INFINITY && has_aligned_runs(cast.out, kRun) && cast.k <= kMaxThreads * kHeldRuns * kRun &&
         whole_runs(cast.x) && whole_runs(cast.residual) && whole_runs(cast.norm_weight);
}

}  // namespace

void quantize_rows(const Cast& cast, const Context& context) {
  // Many rows want the most bytes in flight for each thread; a few want the least work for each.
  const std::int64_t rows = std::int64_t{cast.m} * cast.batch.count;
  const bool many_rows = rows > context.device.multiprocessors || cast.batch_invariant;
  const int runs_each = many_rows || cast.k > 4096 ? kHeldRuns : 2;
  const int threads = std::clamp(round_up(ceil_div(cast.k, kRun * runs_each), 32), 32, kMaxThreads);
  constexpr void (*kKernels[2][2])(Cast){{quantize_by_rows<false, false>, quantize_by_rows<false, true>},
                                         {quantize_by_rows<true, false>, quantize_by_rows<true, true>}};
  // Blocks of one warp end faster than they can be started, so those that fit at once take turns through the rows.
  const std::int64_t blocks = threads > 32 ? rows : std::min<std::int64_t>(rows, 32 * context.device.multiprocessors);
  launch_kernel(reinterpret_cast<const void*>(kKernels[cast.norm_weight.present][is_usual(cast)]),
                {.blocks = blocks_for(blocks), .threads = threads}, &cast, context);
}

}  // namespace gemm8::detail::cuda

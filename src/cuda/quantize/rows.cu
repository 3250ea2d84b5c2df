// Quantisation by rows, with a norm and its residual in the same pass. A block holds up to 16384 elements of its
// row in registers, so x is read once; a longer row is read again, from L2.
#include <algorithm>

#include "cuda/common/runtime.h"
#include "cuda/ptx/dependent_launch.cuh"
#include "cuda/quantize/kernels.h"
#include "cuda/quantize/run.cuh"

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

/// The same for whole, aligned runs of 16 bits, which are read at once so that several spans' latencies overlap.
template <DType Type>
class WholeSpan {
 public:
  __device__ WholeSpan(const Matrix&, char* row, Span span, bool present = true)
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
  using Runs = Packet<Type, kRun>;
  Runs *row_, packets_[kHeldRuns]{};
  Span span_;
};

/// Reduces two values over the block, each with its own function of a warp. Each call in a kernel has its own `Turn`,
/// and so its own shared memory: a fast warp may reach the next before a slow one has read this.
template <int Turn, class First, class Second>
__device__ __forceinline__ float2 reduce_in_block(float2 own, First first, Second second) {
  __shared__ float2 of_warp[kMaxThreads / 32];
  const int lane = threadIdx.x % 32;
  own = {first(own.x), second(own.y)};
  if (lane == 0) of_warp[threadIdx.x / 32] = own;
  __syncthreads();
  const float2 other = lane < blockDim.x / 32 ? of_warp[lane] : float2{};
  return {first(other.x), second(other.y)};
}

/// Calls `use(value)` for the held elements that lie within the row.
template <bool WholeRuns, class Use>
__device__ __forceinline__ void for_each_element(Held& held, Span span, Use use) {
#pragma unroll
  for (int run = 0; run < kHeldRuns; ++run) {
#pragma unroll
    for (int i = 0; i < kRun; ++i)
      if ((WholeRuns ? 0 : i) < span.count(run)) use(held[run][i]);
  }
}

__device__ __forceinline__ float amax_in_span(const Held& held, Span span) {
  float amax = 0;
#pragma unroll
  for (int run = 0; run < kHeldRuns; ++run)
    if (span.live(run)) amax = fmaxf(amax, amax_of(held[run]));
  return amax;
}

/// What a kernel knows of its rows. The more it does, the fewer instructions it runs.
enum class Rows : std::uint8_t {
  any,
  whole_bf16,  // one span of whole, aligned runs in that type, into such runs of that type, e4m3 or int8
  whole_fp16,
  usual,  // `whole_bf16`, into e4m3 with row scales
};

/// Between two products this kernel's time is its latency, which cold instructions add to, and its registers must fit
/// beside theirs.
template <NormKind Kind, Rows Known>
__global__ void __maxnreg__(Kind == NormKind::none                        ? 64
                            : Kind == NormKind::rms && Known != Rows::any ? 96
                                                                          : 128)
    quantize_by_rows(const __grid_constant__ Cast cast) {
  constexpr bool kWhole = Known != Rows::any, kUsual = Known == Rows::usual;
  constexpr DType kIn = Known == Rows::whole_fp16 ? DType::fp16 : DType::bf16;
  using Source = std::conditional_t<kWhole, WholeSpan<kIn>, AnySpan>;
  constexpr bool kNorm = Kind != NormKind::none, kRms = Kind == NormKind::rms, kLayer = Kind == NormKind::layer;
  const auto assign = [](float& held, float loaded) { held = loaded; };
  const auto add = [](float& held, float loaded) { held += loaded; };
  const auto multiply = [](float& held, float loaded) { held *= loaded; };
  const auto largest = [](float value) { return warp_max(value); };
  const auto sum = [](float value) { return warp_sum(value); };
  const auto unused = [](float) { return 0.F; };
  const int span_length = blockDim.x * kHeldRuns * kRun;
  const bool has_residual = kNorm && cast.residual.present, has_bias = kLayer && cast.norm_bias.present;
  const bool has_weight = kNorm && ((kRms && kWhole) || cast.norm_weight.present);
  const bool by_row = kUsual || !kNorm || (cast.computes_scale && cast.scaling == Scaling::row);
  const bool rereads = !kWhole && cast.k > span_length;
  const auto for_each_span = [&](auto use) {
    for (Span span{0, cast.k}; span.first < cast.k; span.first += span_length) {
      use(span);
      if (kWhole) break;
    }
  };
  ptx::let_next_kernel_start();
  if (threadIdx.x * 32 < cast.k && blockIdx.x == 0) {
    if (has_weight) ptx::prefetch_to_l2(cast.norm_weight.address(cast.batch, 0, 0, threadIdx.x * 32));
    if (has_bias) ptx::prefetch_to_l2(cast.norm_bias.address(cast.batch, 0, 0, threadIdx.x * 32));
  }

  for (std::int64_t index = blockIdx.x; index < std::int64_t{cast.m} * cast.batch.count; index += gridDim.x) {
    const int batch = cast.batch.rank ? index / cast.m : 0, row = index - std::int64_t{batch} * cast.m;
    char* x = cast.x.address(cast.batch, batch, row);
    char* residual = kNorm ? cast.residual.address(cast.batch, batch, row) : nullptr;
    char* out = cast.out.address(cast.batch, batch, row);
    float* scales = cast.scale.row(cast.batch, batch, row);
    if (index != blockIdx.x) __syncthreads();
    if (kWhole && !cast.batch.rank && index + gridDim.x < cast.m && threadIdx.x * 64 < cast.k)
      ptx::prefetch_to_l2(x + 2 * (gridDim.x * cast.x.row_stride + threadIdx.x * 64));
    ptx::wait_for_previous_kernel();

    Held held{};
    const auto reread = [&](Span span) {
      if (rereads) AnySpan(has_residual ? cast.residual : cast.x, has_residual ? residual : x, span).into(held, assign);
    };
    const auto weights_of = [&](Span span) {
      return Source(cast.norm_weight, cast.norm_weight.data, span, has_weight);
    };

    // An RMS norm's weight comes before its division, so that one reduction gives the RMS and the amax.
    float amax = 0, total = 0;  // of the squares for an RMS norm, and of the values for a layer norm
    for_each_span([&](Span span) {
      const Source values(cast.x, x, span), sums(cast.residual, residual, span, has_residual);
      const Source weights(cast.norm_weight, cast.norm_weight.data, span, kRms && has_weight);
      values.into(held, assign);
      if (has_residual) {
        sums.into(held, add);
        sums.store(held);
      }
      if (kRms && has_weight)
        weights.into(held, [&](float& value, float weight) {
          total += value * value;
          value *= weight;
        });
      else if (kNorm)
        for_each_element<kWhole>(held, span, [&](float value) { total += kRms ? value * value : value; });
      if (!kLayer) amax = fmaxf(amax, amax_in_span(held, span));
    });

    Centring centring{};
    const auto finish_layer_norm = [&](Span span) {
      const Source weights = weights_of(span), biases(cast.norm_bias, cast.norm_bias.data, span, has_bias);
      for_each_element<kWhole>(held, span, [&](float& value) { value = centring(value); });
      if (has_weight) weights.into(held, multiply);
      if (has_bias) biases.into(held, add);
    };
    if constexpr (kLayer) {
      const float mean = reduce_in_block<1>({total, 0}, sum, unused).x / cast.k;
      float2 moments{};
      for_each_span([&](Span span) {
        reread(span);
        for_each_element<kWhole>(held, span, [&](float value) { Centring::add_to(moments, value, mean); });
      });
      centring = Centring::of(mean, reduce_in_block<2>(moments, sum, sum), cast.k, cast.eps);
      for_each_span([&](Span span) {
        reread(span), finish_layer_norm(span);
        amax = fmaxf(amax, amax_in_span(held, span));
      });
    }
    const float2 reduced =
        reduce_in_block<0>({amax, total}, largest, [&](float value) { return kRms ? sum(value) : 0; });
    const float inverse_rms = kRms ? rsqrtf(reduced.y / cast.k + cast.eps) : 1;
    float scale = by_row ? cast.scale_for(finite_magnitude(reduced.x * inverse_rms)) : cast.scale.value;
    if (by_row && threadIdx.x == 0) *scales = scale;

    for_each_span([&](Span span) {
      reread(span);
      if (rereads && kRms && has_weight) weights_of(span).into(held, multiply);
      if (rereads && kLayer) finish_layer_norm(span);
      const auto store = [&](auto type) {
        constexpr DType kOut = decltype(type)::value;
        constexpr bool kQuantized = format_of(kOut).quantized();
        Divider divider(scale);
#pragma unroll
        for (int run = 0; run < kHeldRuns; ++run) {
          if (!span.live(run)) break;
          const int count = span.count(run);
          Run values;  // a copy, or the compiler merges the types' writes to `held` and so moves it to memory
#pragma unroll
          for (int i = 0; i < kRun; ++i) values[i] = held[run][i] * inverse_rms;
          if (kQuantized && !by_row && cast.scale.present) {
            float* own = scales + span.col(run) / kGroup * cast.scale.col_stride;
            if (cast.computes_scale) {
              scale = cast.scale_for(group_max(amax_of(values)));
              if (count > 0 && threadIdx.x % kRunsInGroup == 0) *own = scale;
            } else if (count > 0) {
              scale = *own;
            }
            divider = Divider(scale);
          }
          Packet<kOut, kRun> packet;
          if constexpr (kQuantized)
            packet = divider.quantize<kOut, kUsual>(values);
          else
            packet = packet.of(values);
          if constexpr (!kWhole)
            store_run(packet, out + span.col(run) * cast.out.col_stride * size_of(kOut), cast.out.col_stride, count);
          else if (count > 0)
            reinterpret_cast<Packet<kOut, kRun>*>(out)[run * blockDim.x + threadIdx.x] = packet;
        }
      };
      if constexpr (kUsual)
        store(TypeTag<DType::e4m3>{});
      else if constexpr (kWhole && kNorm)
        with_type_among<kIn, DType::e4m3, DType::int8>(cast.out.dtype, store);
      else if constexpr (kWhole)
        with_type_among<DType::e4m3, DType::int8>(cast.out.dtype, store);
      else if constexpr (kNorm)
        with_type(cast.out.dtype, store);
      else
        with_8_bit_type(cast.out.dtype, store);
    });
  }
}

Rows rows_of(const Cast& cast) {
  const DType in = cast.x.dtype, out = cast.out.dtype;
  const auto whole_runs = [&](const Matrix& matrix) {
    return !matrix.present || (matrix.dtype == in && has_aligned_runs(matrix, kRun));
  };
  const bool whole = size_of(in) == 2 && (out == in || out == DType::e4m3 || out == DType::int8) &&
                     cast.k % kRun == 0 && cast.k <= kMaxThreads * kHeldRuns * kRun &&
                     has_aligned_runs(cast.out, kRun) && whole_runs(cast.x) && whole_runs(cast.residual) &&
                     whole_runs(cast.norm_weight) && whole_runs(cast.norm_bias) &&
                     (cast.norm != NormKind::rms || cast.norm_weight.present);
  if (!whole) return Rows::any;
  if (in == DType::fp16) return Rows::whole_fp16;
  return out == DType::e4m3 && cast.computes_scale && cast.scaling == Scaling::row && cast.amax_limit == INFINITY
             ? Rows::usual
             : Rows::whole_bf16;
}

template <NormKind Kind>
const void* kernel_for(Rows rows) {
  constexpr void (*kKernels[])(Cast){quantize_by_rows<Kind, Rows::any>, quantize_by_rows<Kind, Rows::whole_bf16>,
                                     quantize_by_rows<Kind, Rows::whole_fp16>, quantize_by_rows<Kind, Rows::usual>};
  return reinterpret_cast<const void*>(kKernels[static_cast<int>(rows)]);
}

}  // namespace

void quantize_rows(const Cast& cast, const Context& context) {
  // Many rows want the most bytes in flight for each thread; a few want the least work for each.
  const std::int64_t rows = std::int64_t{cast.m} * cast.batch.count;
  const bool many_rows = rows > context.device.multiprocessors || cast.batch_invariant;
  const int runs_each = many_rows || cast.k > 4096 ? kHeldRuns : 2;
  const int threads = std::clamp(round_up(ceil_div(cast.k, kRun * runs_each), 32), 32, kMaxThreads);
  using enum NormKind;
  const auto kernels = cast.norm == rms ? kernel_for<rms> : cast.norm == layer ? kernel_for<layer> : kernel_for<none>;
  // Blocks of one warp end faster than they can be started, so those that fit at once take turns through the rows.
  const std::int64_t blocks = threads > 32 ? rows : std::min<std::int64_t>(rows, 32 * context.device.multiprocessors);
  launch_kernel(kernels(rows_of(cast)), {.blocks = blocks_for(blocks), .threads = threads}, &cast, context);
}

}  // namespace gemm8::detail::cuda

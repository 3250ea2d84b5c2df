// The product for a few tokens, whose time is that of reading the weights once. Each block takes an equal share of the
// weight's rows and all of K, so no block needs another's sums. One warp streams those rows through a ring of stages.
// The consumer warps hold all the tokens, and each multiplies one step of every stage.
//
// A block takes at most half of a multiprocessor's shared memory. So the next projection's block is there beside it,
// and fills its own ring while memory would otherwise idle between two kernels.
#include "cuda/ptx/tma.cuh"
#include "cuda/stream/outputs.cuh"
#include "cuda/stream/tokens.cuh"

namespace gemm8::detail::stream {
namespace {

/// A place in the ring, which the loader and the consumers each walk on their own.
class Stage {
 public:
  __device__ Stage(const SharedLayout& layout, SharedAddress base) : layout_(layout), base_(base) {}

  __device__ SharedAddress full() const { return base_ + offsetof(Header, full) + 8 * slot_; }
  __device__ SharedAddress empty() const { return base_ + offsetof(Header, empty) + 8 * slot_; }
  __device__ SharedAddress weights() const { return base_ + sizeof(Header) + slot_ * layout_.stage_bytes; }
  __device__ SharedAddress scales() const { return weights() + layout_.stage_bytes - sizeof(StageScales); }
  __device__ int parity() const { return parity_; }

  __device__ void advance() {
    if (++slot_ == layout_.stages) slot_ = 0, parity_ ^= 1;
  }

 private:
  const SharedLayout& layout_;
  SharedAddress base_;
  int slot_ = 0, parity_ = 0;
};

struct Tiles {
  __device__ explicit Tiles(const Job& job)
      : first(blockIdx.x * job.tiles_in_block + min(blockIdx.x, job.longer_blocks)),
        end(first + job.tiles_in_block + (blockIdx.x < job.longer_blocks)) {}

  int first, end;
};

template <DType Weight>
constexpr int kStepBytes = format_of(Weight).bytes_of(kGroup);

template <DType Held, DType Weight, bool ScalesVary>
constexpr bool kMayBeIntegers = Held == DType::fp16 && Weight == DType::int8 && !ScalesVary;

/// Each pair of lanes copies one row's scales for a stage.
__device__ __forceinline__ void load_stage_scales(const Job& job, const Stage& stage, int tile, int first_step) {
  const int row = threadIdx.x % 32 / 2, side = job.activation.gated ? row / 8 : 0;
  const Scales& scales = job.weight_scales[side];
  const float* from = scales.of_row(min(tile * job.tile_rows + row - 8 * side, job.n - 1));
#pragma unroll
  for (int i = 0; i < kWarps / 2; ++i) {
    const int step = 2 * i + threadIdx.x % 2;
    if (step < job.steps_in_stage && first_step + step < job.steps)
      ptx::copy_word_async(stage.scales() + 4 * (step * kTileRows + row),
                           from + (first_step + step) * scales.group_stride);
  }
  ptx::arrive_after_copies(stage.full());
}

/// A place in a block's share of the weights.
template <DType Weight>
struct Box {
  __device__ void advance(const Job& job) {
    step += job.steps_in_stage;
    if (step >= job.steps) step = 0, ++tile;
  }
  /// A box is at most 256 elements wide, so the maps count in words of four bytes.
  __device__ ptx::Coordinates at(const Job& job) const {
    return {step * (kStepBytes<Weight> / 4), tile * job.tile_rows, 0};
  }

  __device__ void prefetch(const Job& job) const {
    if (!ptx::elect_one()) return;
    ptx::prefetch_box(job.weights[0], at(job));
    if (job.activation.gated) ptx::prefetch_box(job.weights[1], at(job));
  }
  __device__ void load(const Job& job, const Stage& stage) const {
    if (!ptx::elect_one()) return;
    const int bytes = job.tile_rows * job.steps_in_stage * kStepBytes<Weight>;
    ptx::arrive_expecting(stage.full(), job.activation.gated ? 2 * bytes : bytes);
    ptx::load_box(stage.weights(), job.weights[0], at(job), stage.full(), ptx::kEvictFirst);
    if (job.activation.gated)
      ptx::load_box(stage.weights() + bytes, job.weights[1], at(job), stage.full(), ptx::kEvictFirst);
  }

  int tile, step = 0;
};

/// Until the kernel before has ended, this one keeps memory busy: promised weights fill the ring, and those that come
/// next go to L2. It asks no faster than memory delivers. A burst would fill L2's queues, and the few loads that the
/// kernel ahead is waiting for would stand behind it.
template <DType Weight, bool ScalesVary>
__device__ __forceinline__ void load_weights(const Job& job, SharedAddress base) {
  constexpr int kEarlyStagesInFlight = 2;
  const Tiles tiles(job);
  const SharedAddress started = base + offsetof(Header, started);
  Box<Weight> box{tiles.first};
  const auto prefetch_until = [&](SharedAddress barrier) {
    Box<Weight> ahead = box;
#pragma unroll 1
    for (int i = 1; i <= job.prefetch_stages && ahead.tile < tiles.end && !ptx::has_completed(barrier, 0); ++i) {
      ahead.prefetch(job), ahead.advance(job);
      if (i >= kEarlyStagesInFlight) __nanosleep(job.pause_ns);
    }
  };
  if (job.release_stage == 0) ptx::let_next_kernel_start();
  if (!job.constant_weights) {
    prefetch_until(started);
    ptx::wait_for_previous_kernel();
    ptx::wait(started, 0);  // so that the tokens do not queue behind the weights
  }

  Stage stage(job.shared, base), oldest = stage;
#pragma unroll 1
  for (int index = 0, in_flight = 0; box.tile < tiles.end; ++index, ++in_flight, stage.advance(), box.advance(job)) {
    if (index == job.release_stage) ptx::let_next_kernel_start();
    const bool early =
        index < job.shared.stages && in_flight >= kEarlyStagesInFlight && !ptx::has_completed(started, 0);
    if (early || in_flight >= job.stages_in_flight) {
      ptx::wait(oldest.full(), oldest.parity());
      oldest.advance(), --in_flight;
    }
    if (index == job.shared.stages && job.constant_weights) prefetch_until(stage.empty());
    if (index >= job.shared.stages) ptx::wait(stage.empty(), stage.parity() ^ 1);
    box.load(job, stage);
    if (ScalesVary && job.weight_scales_vary) load_stage_scales(job, stage, box.tile, box.step);
  }
  if (job.release_stage >= 0) ptx::let_next_kernel_start();  // in a block that has fewer stages than the others
  if (ScalesVary) ptx::wait_for_copies();
}

/// One warp's part of the sum over K.
template <DType Held, DType Weight, bool ScalesVary>
class WarpSum {
 public:
  __device__ WarpSum(const Job& job, SharedAddress base, int warp)
      : job_(job), base_(base), warp_(warp), stage_(job.shared, base) {
    const int row_bytes = job.steps_in_stage * kStepBytes<Weight>, last = job.tile_rows - 1;
    const int in_row = warp * kStepBytes<Weight> + quad() * 16;
    // Rows and tokens that are not there repeat the last. Their sums are never stored.
    top_ = min(row(), last) * row_bytes + in_row;
    bottom_ = job.activation.gated ? top_ + job.tile_rows * row_bytes : min(row() + 8, last) * row_bytes + in_row;
    tokens_ = base + job.shared.tokens + min(row(), job.m - 1) * job.shared.token_pitch + quad() * 16 * kTokenBytes;
    sums_ = base + job.shared.sums + 4 * (warp * kConsumers + Output::index_of(job, 0, 2 * quad(), row()));
    ptx::settle_words(top_, bottom_, tokens_, sums_);
  }

  /// Sums the next tile, which is the given one among those that are finished together.
  __device__ __forceinline__ void run(int tile) {
    float totals[4]{};
    const int end = warp_ < job_.steps_in_stage ? job_.steps : 0;
#pragma unroll 1
    for (int step = warp_; step - warp_ < job_.steps; step += job_.steps_in_stage, stage_.advance()) {
      ptx::wait(stage_.full(), stage_.parity());
      if (step < end) [[likely]]
        add_step(totals, step);
      else
        free_stage();
    }
    float* own = ptx::shared_pointer<float>(sums_) + Output::index_of(job_, tile, 0, 0);
#pragma unroll
    for (int i = 0; i < 4; ++i)
      if (2 * quad() + i % 2 < job_.m) own[i % 2 * kTileRows + i / 2 * 8] = totals[i];
  }

 private:
  __device__ static int row() { return threadIdx.x % 32 / 4; }
  __device__ static int quad() { return threadIdx.x % 4; }

  /// An arrival does not wait for this warp's reads, and a refill could overtake one that is queued behind another
  /// kernel's loads. So the barrier's address depends on `read`, which has bits of each. A fence would also wait for
  /// the terms on their way from memory, and for the last tile's stores.
  __device__ __forceinline__ void free_stage(std::uint32_t read = 0) const {
    __syncwarp();
    if (threadIdx.x % 32 == 0) ptx::arrive(stage_.empty() + (read & job_.zero));
  }

  __device__ __forceinline__ void add_step(float (&totals)[4], int step) const {
    const SharedAddress weights = stage_.weights();
    const uint4 pieces[2][2]{{piece_at(weights + top_), piece_at(weights + bottom_)},
                             {piece_at(weights + top_ + 64), piece_at(weights + bottom_ + 64)}};
    float weight_scales[2]{1, 1}, token_scales[2]{1, 1};
    if (ScalesVary && job_.weight_scales_vary) {
      const float* of_step = (*ptx::shared_pointer<StageScales>(stage_.scales()))[warp_];
      weight_scales[0] = of_step[row()], weight_scales[1] = of_step[row() + 8];
    }
    free_stage(pieces[0][0].x | pieces[0][1].x | pieces[1][0].x | pieces[1][1].x |
               (ScalesVary ? __float_as_uint(weight_scales[0]) | __float_as_uint(weight_scales[1]) : 0));
    if (ScalesVary && job_.token_scales_vary) {
      const float* all = ptx::shared_pointer<float>(base_ + job_.shared.group_scales);
#pragma unroll
      for (int i = 0; i < 2; ++i) token_scales[i] = all[min(2 * quad() + i, job_.m - 1) * job_.steps + step];
    }

    float sums[4];
    sum_step<Held, Weight>(sums, pieces, tokens_ + step * kGroupBytes, kRunBytes);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float sum = sums[i];
      // A step's sum of int8 products is below 2^24, and so exact.
      if (kMayBeIntegers<Held, Weight, ScalesVary> && job_.sums_integers)
        totals[i] = __int_as_float(__float_as_int(totals[i]) + __float2int_rn(sum));
      else
        totals[i] = fmaf(sum, token_scales[i % 2] * weight_scales[i / 2], totals[i]);
    }
  }

  const Job& job_;
  SharedAddress base_;
  int warp_;
  Stage stage_;
  int top_, bottom_;  // this lane's place in a stage
  SharedAddress tokens_, sums_;
};

template <DType Held, DType Weight, bool ScalesVary>
__device__ __forceinline__ void consume(const Job& job, SharedAddress base, int warp) {
  // All that needs no data is worked out while the kernel before still runs.
  const Tiles tiles(job);
  const TokenShare share(job, base);
  const TokenFetcher fetcher(share);
  Output output(job, base);
  output.move_to(tiles.first, tiles.end);
  output.prefetch();
  WarpSum<Held, Weight, ScalesVary> sum(job, base, warp);
  ptx::wait_for_previous_kernel();

  fetcher.fetch(Held == DType::fp16 && job.tokens.source.dtype == Weight);
  ptx::wait_for_signal<kThreads>();  // that the barriers exist
  if (threadIdx.x == 0) ptx::arrive(base + offsetof(Header, started));
  output.load_terms();
  prepare_tokens<Held, Weight, ScalesVary>(share);

  for (int first = tiles.first;;) {
    const int count = min(Output::tiles_at_a_time(job), tiles.end - first);
#pragma unroll 1
    for (int tile = 0; tile < count; ++tile) sum.run(tile);
    sync_consumers();
    output.store<kMayBeIntegers<Held, Weight, ScalesVary>>();
    first += count;
    if (first == tiles.end) return;
    output.move_to(first, tiles.end);
    output.load_terms();
    sync_consumers();
  }
}

template <DType Held, DType Weight, bool ScalesVary>
__global__ void __maxnreg__(96) stream_product(const __grid_constant__ Job job) {
  extern __shared__ Header shared[];
  const SharedAddress base = ptx::shared_address(shared);
  // A shuffle tells the compiler that a whole warp goes one way.
  const int warp = __shfl_sync(~0U, threadIdx.x / 32, 0), lane = threadIdx.x % 32;
  if (warp == kWarps) [[likely]] {
    if (ptx::elect_one()) ptx::prefetch_map(job.weights[0]);
    const int arrivals = lane < kMaxStages       ? (ScalesVary && job.weight_scales_vary ? 1 + 32 : 1)
                         : lane < 2 * kMaxStages ? kWarps
                                                 : 1;
    constexpr int kBarriers = offsetof(Header, started) / 8 + 1;
    static_assert(kBarriers <= 32);
    if (lane < kBarriers) ptx::init_barrier(base + 8 * lane, arrivals);
    ptx::publish_barriers();
    __syncwarp();
    ptx::signal<kThreads>();
    load_weights<Weight, ScalesVary>(job, base);
    return;
  }
  // Parameters start cold in the constant cache. Each warp misses on one line, and not all on one after another.
  constexpr int kLine = 64, kWords = (sizeof(Job) - sizeof(Job::weights)) / 4;
  ptx::keep(reinterpret_cast<const int*>(job.weights + 2)[min(warp * kLine / 4, kWords - 1)],
            base + offsetof(Header, parts));
  consume<Held, Weight, ScalesVary>(job, base, warp);
}

template <DType Held, DType Weight>
const void* function_for(bool scales_vary) {
  return reinterpret_cast<const void*>(scales_vary ? stream_product<Held, Weight, true>
                                                   : stream_product<Held, Weight, false>);
}

}  // namespace

const void* function_for(DType tokens, DType weights, bool scales_vary) {
  using enum DType;
  if (tokens == bf16)
    return weights == e4m3 ? function_for<bf16, e4m3>(scales_vary) : function_for<bf16, int8>(scales_vary);
  return weights == e4m3 ? function_for<fp16, e4m3>(scales_vary) : function_for<fp16, int8>(scales_vary);
}

}  // namespace gemm8::detail::stream

// A mixture of experts for a few tokens, in two launches that sort nothing. Each choice is a product of one token with
// one expert. If two tokens choose the same expert, its blocks run side by side, and the later finds the weights in L2.
//
//   up     a block has some columns of one choice, and writes them to the hidden layer
//   down   a block has some columns of all of a token's choices, and adds them up in their order
//
// A *task* is one tile of one choice. Tasks may be as short as one step, so warps do not share them as in `stream`.
// Each warp, or a few that split K, takes tasks in turn, and fills its own ring.
#include "cuda/stream/expert_tokens.cuh"
#include "cuda/stream/lone_value.cuh"

namespace gemm8::detail::stream {
namespace {

using ptx::SharedAddress;

/// A block's choices, as each of its warps holds them: lane i has choice i.
struct Choices {
  __device__ Choices(const ExpertsJob& job, int token, int first, int count) {
    const int lane = threadIdx.x % 32;
    std::int64_t id = -1;
    if (lane < count) {
      const char* at = job.ids.at(token, first + lane);
      id = job.ids.dtype == DType::int32 ? *reinterpret_cast<const int*>(at)
                                         : *reinterpret_cast<const std::int64_t*>(at);
    }
    expert = static_cast<int>(id);
    live = __ballot_sync(~0U, id >= 0 && id < job.experts);
  }

  __device__ int expert_of(int choice) const { return __shfl_sync(~0U, expert, choice); }

  int expert;
  unsigned live;  // a bit for each that names an expert
};

/// A warp's place in its work. Tasks are numbered choice by choice within a tile, so that all the blocks that need one
/// tile of an expert ask for it at about the same time.
class Cursor {
 public:
  __device__ Cursor(const ExpertsJob& job, unsigned live, int tiles) : job_(job), live_(live) {
    choices_ = __popc(live), tasks_ = choices_ * tiles;
    const int warp = threadIdx.x / 32;
    first_step_ = (warp & ((1 << job.part_shift) - 1)) * job.steps_in_part;
    end_step_ = min(first_step_ + job.steps_in_part, job.steps);
    task = warp >> job.part_shift;
    step = first_step_;
  }

  __device__ bool done() const { return task >= tasks_; }
  __device__ bool starts_task() const { return step == first_step_; }
  __device__ bool ends_task() const { return step + 1 == end_step_; }
  __device__ int steps_left() const {
    return end_step_ - step + ((tasks_ - 1 - task) >> (3 - job_.part_shift)) * job_.steps_in_part;
  }
  __device__ int tile() const { return static_cast<int>(__fdividef(task + 0.5F, choices_)); }
  /// The whole warp calls this.
  __device__ int choice() const {
    const unsigned own = 1U << threadIdx.x % 32;
    return __ffs(__ballot_sync(~0U, (live_ & own) && __popc(live_ & (own - 1)) == task - tile() * choices_)) - 1;
  }

  __device__ void advance() {
    if (++step == end_step_) step = first_step_, task += kWarps >> job_.part_shift;
    if (++slot == kSlots) slot = 0;
  }
  __device__ SharedAddress slot_at(SharedAddress base) const {
    return base + (threadIdx.x / 32 * kSlots + slot) * sizeof(Slot);
  }

  int task, step, slot = 0;

 private:
  const ExpertsJob& job_;
  unsigned live_;
  int choices_, tasks_, first_step_, end_step_;
};

/// Odd rows have their halves swapped, which puts the two rows that a quarter of a warp reads in different banks.
__device__ __forceinline__ int in_slot(int row, int byte) { return row * kGroup + (byte ^ row % 2 * 64); }

/// Asks for a warp's steps, a batch of copies for each. Eight lanes take a row.
class Loader {
 public:
  __device__ Loader(const ExpertsJob& job, SharedAddress base, const Choices& choices, int first_tile, int tiles)
      : job_(job), base_(base), choices_(choices), first_tile_(first_tile), at_(job, choices.live, tiles) {}

  __device__ __forceinline__ void fill_ring() {
#pragma unroll 1
    for (int i = 0; i < kSlots - 1; ++i) next();
  }

  __device__ __forceinline__ void next() {
    if (threadIdx.x < 32 && (at_.done() || at_.steps_left() <= job_.release_lead)) ptx::let_next_kernel_start();
    if (!at_.done()) {
      if (at_.starts_task()) aim();
      const int lane = threadIdx.x % 32, byte = at_.step * kGroup + lane % 8 * 16;
      const SharedAddress slot = at_.slot_at(base_);
#pragma unroll
      for (int i = 0; i < 4; ++i)
        ptx::stream_or_clear(slot + in_slot(lane / 8, lane % 8 * 16) + 4 * i * kGroup,
                             rows_[i] + (byte < job_.k ? byte : 0), byte < job_.k);
      const Scales& scales = job_.halves[lane / 8 % 2].scales;
      const SharedAddress scale = slot + offsetof(Slot, scales) + 4 * lane;
      if (lane < kTileRows && scales.data) ptx::copy_word_async(scale, scale_ + at_.step * scales.group_stride);
      if (lane < kTileRows && !scales.data) *ptx::shared_pointer<float>(scale) = scales.value;
      at_.advance();
    }
    ptx::commit_copies();
  }

 private:
  /// Rows past the edge repeat the last.
  __device__ __forceinline__ void aim() {
    const int lane = threadIdx.x % 32, expert = choices_.expert_of(at_.choice());
    const int col = (first_tile_ + at_.tile()) * job_.tile_columns;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const TileHalf& half = job_.halves[i / 2];
      rows_[i] = half.weights.at(min(col + half.first_row + i % 2 * 4 + lane / 8, job_.n - 1), 0) +
                 expert * half.weights_pitch;
    }
    const TileHalf& half = job_.halves[lane / 8 % 2];
    scale_ = half.scales.of_row(min(col + half.first_row + lane % 8, job_.n - 1)) + expert * half.scales_stride;
  }

  const ExpertsJob& job_;
  SharedAddress base_;
  const Choices& choices_;
  int first_tile_;
  Cursor at_;
  const char* rows_[4];
  const float* scale_;
};

/// Where a task's sums lie: a row of the tile for each part of K.
__device__ __forceinline__ float* sums_of(const ExpertsJob& job, SharedAddress base, int task) {
  return ptx::shared_pointer<float>(base + job.sums) + (task << job.part_shift) * kTileRows;
}

__device__ __forceinline__ float total_of(const ExpertsJob& job, SharedAddress base, int task, int row) {
  const float* parts = sums_of(job, base, task) + row;
  float total = parts[0];
#pragma unroll 1
  for (int part = 1; part < 1 << job.part_shift; ++part) total += parts[part * kTileRows];
  return total;
}

/// All eight of the tensor cores' columns get the one token.
template <DType Held, DType Weight>
__device__ __forceinline__ void sum_tasks(const ExpertsJob& job, SharedAddress base, Loader& loader, Cursor at) {
  const int row = threadIdx.x % 32 / 4, quad = threadIdx.x % 4;
  float top = 0, bottom = 0;
  int first_step = 0;  // of the task's row of tokens
#pragma unroll 1
  for (; !at.done(); at.advance()) {
    if (at.starts_task()) top = bottom = 0, first_step = at.choice() * job.steps;
    ptx::wait_for_batches<kSlots - 2>();
    __syncwarp();  // every lane's copies have landed, and none still reads the slot that is refilled next
    loader.next();
    const SharedAddress slot = at.slot_at(base), low = slot + in_slot(row, quad * 16),
                        high = slot + in_slot(row, quad * 16 + 64);
    const uint4 weights[2][2]{{piece_at(low), piece_at(low + 8 * kGroup)},
                              {piece_at(high), piece_at(high + 8 * kGroup)}};
    const int step = first_step + at.step;
    const float* scales = ptx::shared_pointer<Slot>(slot)->scales;
    const float token_scale = ptx::shared_pointer<float>(base + job.token_scales)[step];
    float sums[4];
    sum_step<Held, Weight>(sums, weights,
                           base + sizeof(ExpertsHeader) + (step * cuda::kRunsInGroup + 2 * quad) * job.run_bytes,
                           job.run_bytes);
    top = fmaf(sums[0], token_scale * scales[row], top);
    bottom = fmaf(sums[2], token_scale * scales[row + 8], bottom);
    if (at.ends_task() && quad == 0) {
      float* own = sums_of(job, base, at.task) + (threadIdx.x / 32 & ((1 << job.part_shift) - 1)) * kTileRows;
      own[row] = top, own[row + 8] = bottom;
    }
  }
  __syncthreads();
}

/// Calls `finish(tile, row, half, col, live)` for a row of a tile in each thread, until there are no more.
template <class Finish>
__device__ __forceinline__ void for_each_row(const ExpertsJob& job, int first_tile, int tiles, Finish finish) {
  const int row = threadIdx.x % kTileRows;
  const TileHalf& half = job.halves[row / 8];
#pragma unroll 1
  for (int tile = threadIdx.x / kTileRows; (tile & ~1) < tiles; tile += kConsumers / kTileRows) {
    const int col = (first_tile + tile) * job.tile_columns + half.first_row + row % 8;
    finish(min(tile, tiles - 1), row, half, col, tile < tiles && col < job.n);
  }
}

__device__ __forceinline__ float read_now(const Elements& from, bool live, int row, int col, std::int64_t offset = 0) {
  Term term;
  term.aim({from.data ? from.data + offset : nullptr, from.row_pitch, from.col_pitch}, live, row, col);
  term.load(from.dtype);
  return term.get(from.dtype);
}

template <DType Held, DType Weight>
__global__ void __launch_bounds__(kConsumers, 2) stream_experts_up(const __grid_constant__ ExpertsJob job) {
  extern __shared__ ExpertsHeader experts_shared[];
  const SharedAddress base = ptx::shared_address(experts_shared);
  const int token = blockIdx.z, first_tile = blockIdx.x * job.tiles_in_block;
  const int tiles = min(job.tiles_in_block, job.tiles - first_tile);
  const ExpertTokens tokens(job, base, token, 1);
  if (threadIdx.x == 0) experts_shared->maxima[0] = 0;
  __syncthreads();
  ptx::wait_for_previous_kernel();

  tokens.fetch();  // first, so that they do not queue behind the weights
  const Choices choices(job, token, blockIdx.y, 1);
  const float out_scale = job.out_scale.data ? *job.out_scale.data : job.out_scale.value;
  if (!choices.live) return ptx::wait_for_copies();
  Loader loader(job, base, choices, first_tile, tiles);
  loader.fill_ring();
  ptx::wait_for_batches<kSlots - 1>();
  tokens.prepare<Held, Weight>();
  sum_tasks<Held, Weight>(job, base, loader, Cursor(job, 1, tiles));

  const int expert = choices.expert_of(0);
  for_each_row(job, first_tile, tiles, [&](int tile, int row, const TileHalf& half, int col, bool live) {
    const LoneRun run{total_of(job, base, tile, row), 1, read_now(half.bias, live, 0, col, expert * half.bias_pitch),
                      0};
    const float value = finish_lone(run, job.activation, false);
    char* to = job.out.at(token * job.top_k + blockIdx.y, col);
    store_lone(live && row < job.tile_columns ? to : nullptr, job.out.dtype, value, out_scale);
  });
}

/// The up kernel lets this one start only after its own wait, so all earlier work has ended. Only the hidden layer must
/// wait, and the ring fills while that is still being written.
template <DType Held, DType Weight>
__global__ void __launch_bounds__(kConsumers, 2) stream_experts_down(const __grid_constant__ ExpertsJob job) {
  extern __shared__ ExpertsHeader experts_shared[];
  const SharedAddress base = ptx::shared_address(experts_shared);
  const int token = blockIdx.z, first_tile = blockIdx.x * job.tiles_in_block, lane = threadIdx.x % 32;
  const int tiles = min(job.tiles_in_block, job.tiles - first_tile);
  const Choices choices(job, token, 0, job.top_k);
  const ExpertTokens tokens(job, base, token * job.top_k, choices.live);
  const float own_weight = read_now(job.expert_weights, lane < job.top_k, token, lane);
  if (threadIdx.x < kMostChoices) experts_shared->maxima[threadIdx.x] = 0;
  Loader loader(job, base, choices, first_tile, tiles);
  loader.fill_ring();
  if (const int col = first_tile * kTileRows + threadIdx.x * 32; job.addend.data && threadIdx.x * 2 < tiles)
    ptx::prefetch_to_l2(job.addend.at(token, col));
  __syncthreads();
  ptx::wait_for_previous_kernel();

  tokens.fetch();
  ptx::wait_for_copies();
  tokens.prepare<Held, Weight>();
  sum_tasks<Held, Weight>(job, base, loader, Cursor(job, choices.live, tiles));

  for_each_row(job, first_tile, tiles, [&](int tile, int row, const TileHalf& half, int col, bool live) {
    const float addend = read_now(job.addend, live, token, col);
    float sum = addend;
    int task = tile * __popc(choices.live);
#pragma unroll 1
    for (unsigned left = choices.live; left != 0; left &= left - 1, ++task) {
      const int choice = __ffs(left) - 1;
      float value[1]{total_of(job, base, task, row)};
      if (job.halves[0].bias.data)
        value[0] += read_now(half.bias, live, 0, col, choices.expert_of(choice) * half.bias_pitch);
      with_unquantized_type(job.out.dtype,
                            [&](auto type) { Packet<decltype(type)::value, 1>::of(value).widen(value); });
      sum = fmaf(__shfl_sync(~0U, own_weight, choice), value[0], sum);
    }
    store_lone(live ? job.out.at(token, col) : nullptr, job.out.dtype, sum, 1);
  });
}

template <DType Held, DType Weight>
const void* experts_function_for(bool mixes) {
  return reinterpret_cast<const void*>(mixes ? stream_experts_down<Held, Weight> : stream_experts_up<Held, Weight>);
}

}  // namespace

const void* experts_function_for(DType tokens, DType weights, bool mixes) {
  using enum DType;
  if (tokens == bf16)
    return weights == e4m3 ? experts_function_for<bf16, e4m3>(mixes) : experts_function_for<bf16, int8>(mixes);
  return weights == e4m3 ? experts_function_for<fp16, e4m3>(mixes) : experts_function_for<fp16, int8>(mixes);
}

}  // namespace gemm8::detail::stream

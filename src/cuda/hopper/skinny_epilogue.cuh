// `skinny`'s epilogue. Its sums lie with tokens along wgmma's columns, so they pass through shared memory to be turned
// into rows of the output. With K split across a cluster, the same pass is the reduction: blocks take turns to own
// eight tokens, every block has TMA copy its sums to the owner, and the owner adds them in a fixed order.
#pragma once

#include "cuda/amax.cuh"
#include "cuda/hopper/pipeline.cuh"
#include "cuda/ptx/tma.cuh"

namespace gemm8::detail::hopper {

template <class V>
class SkinnyEpilogue {
  static constexpr int kTokens = V::variant().tile_m, kThreads = V::variant().consumer_threads();
  static constexpr int kPitch = exchange_pitch(V::variant());
  static constexpr int kRun = kTokens > 16 ? 8 : 4;  // columns that a thread finishes at a time
  static constexpr int kRuns = V::variant().tile_n / kRun;

 public:
  __device__ explicit SkinnyEpilogue(const Block& block)
      : block_(block),
        params_(block.params),
        splits_(block.params.schedule.splits),
        octet_owner_(lane_index() % splits_) {
    if (splits_ > 1 && !reuses_stages()) ptx::cluster_arrive();
  }

  template <class Accumulator>
  __device__ __forceinline__ void finish(const Accumulator (&total)[kTokens / 2], SharedAddress header_address) {
    const TileHeader& header = *ptx::shared_pointer<TileHeader>(header_address);
    const int tokens = min(kTokens, params_.problem.m - header.tile.row);
    if (splits_ > 1 && reuses_stages()) ptx::cluster_arrive();
    ptx::sync_first<kThreads>();
    stage(total, tokens);
    if (splits_ > 1) ptx::publish_to_tma();
    ptx::sync_first<kThreads>();
    if (splits_ > 1) exchange(tokens);
    if (params_.shortcut == Shortcut::plain && header.tile.col + params_.schedule.tile_n <= params_.problem.n)
      write<Accumulator, true>(header, header_address, tokens);
    else
      write<Accumulator, false>(header, header_address, tokens);
  }

  /// A block must outlive the copies that read its shared memory.
  __device__ void drain() const {
    if (splits_ > 1) ptx::cluster_wait();
  }

 private:
  static constexpr int kTokenBytes = 4 * kPitch, kOctetBytes = kOctet * kTokenBytes;

  __device__ bool reuses_stages() const { return params_.shared.epilogue == 0; }
  __device__ SharedAddress staged() const { return block_.base + params_.shared.epilogue; }
  /// [this block's turn][sender][token][weight row]; without a split, the staged sums themselves.
  __device__ SharedAddress received() const { return block_.base + params_.shared.received; }

  template <class Accumulator>
  __device__ __forceinline__ void stage(const Accumulator (&total)[kTokens / 2], int tokens) const {
    Accumulator* own = ptx::shared_pointer<Accumulator>(staged()) + lane_index() % 4 * 2 * kPitch +
                       threadIdx.x / 32 * kWarpRows + lane_index() / 4;
#pragma unroll
    for (int i = 0; i < kTokens / 2; ++i)
      if (i / 4 * kOctet < tokens) own[(i / 4 * kOctet + i % 2) * kPitch + i / 2 % 2 * 8] = total[i];
  }

  __device__ __forceinline__ void exchange(int tokens) const {
    const SharedAddress barrier = block_.exchange_barrier();
    ptx::cluster_wait();  // now every block's barrier exists, and its buffer is free
    if (threadIdx.x < 32) {
      const int octet = threadIdx.x, bytes = max(0, min(kOctet, tokens - octet * kOctet)) * kTokenBytes;
      const int owner = octet_owner_, turn = octet - owner;
      const int expected = __reduce_add_sync(~0U, owner == block_.rank ? bytes * splits_ : 0);
      if (threadIdx.x == 0) ptx::arrive_expecting(barrier, expected);
      if (bytes > 0)
        ptx::send_bytes(ptx::in_block(received() + (turn + block_.rank) * kOctetBytes, owner),
                        staged() + octet * kOctetBytes, bytes, ptx::in_block(barrier, owner));
    }
    ptx::wait(barrier, 0);
    ptx::cluster_arrive();
  }

  template <class T>
  struct alignas(16) Run {
    T values[kRun];
  };

  /// values = the sums of `kRun` weight rows from `row` on, added across the splits, scaled and with their bias.
  template <class Accumulator>
  __device__ __forceinline__ void project(float (&values)[kRun], SharedAddress sums, SharedAddress vectors, int token,
                                          int row) const {
    const SharedLayout& shared = params_.shared;
    Run<Accumulator> sum = *ptx::shared_pointer<Run<Accumulator>>(sums + 4 * row);
#pragma unroll 2
    for (int split = 1; split < splits_; ++split) {
      const Run<Accumulator> more = *ptx::shared_pointer<Run<Accumulator>>(sums + 4 * (split * kOctet * kPitch + row));
#pragma unroll
      for (int i = 0; i < kRun; ++i) sum.values[i] += more.values[i];
    }
#pragma unroll
    for (int i = 0; i < kRun; ++i) values[i] = sum.values[i];
    if constexpr (!V::variant().scales_steps()) {
      const float token_scale = ptx::shared_pointer<float>(vectors + shared.token_scales)[token];
      const Run<float> scales = *ptx::shared_pointer<Run<float>>(vectors + shared.weight_scales + 4 * row);
#pragma unroll
      for (int i = 0; i < kRun; ++i) values[i] = values[i] * token_scale * scales.values[i];
    }
    if (shared.bias) {
      const Run<float> bias = *ptx::shared_pointer<Run<float>>(vectors + shared.bias + 4 * row);
#pragma unroll
      for (int i = 0; i < kRun; ++i) values[i] += bias.values[i];
    }
  }

  template <class Accumulator, bool Plain>
  __device__ __forceinline__ void write(const TileHeader& header, SharedAddress vectors, int tokens) const {
    const Problem& problem = params_.problem;
    const Destination destination = header.destination;
    const Tile tile = header.tile;
    const int col = threadIdx.x % kRuns * kRun, columns = min(params_.schedule.tile_n, problem.n - tile.col);
    float amax = 0;
#pragma unroll 1
    for (int owned = threadIdx.x / kRuns; col < columns; owned += kThreads / kRuns) {
      const int turn = owned / kOctet * splits_, token = (turn + block_.rank) * kOctet + owned % kOctet;
      if (token >= tokens) break;
      const SharedAddress sums = received() + (turn * kOctet + owned % kOctet) * kPitch * 4;
      float values[kRun];
      project<Accumulator>(values, sums, vectors, token, col);
      if constexpr (Plain) {
        using Out = Packet<V::variant().usual_output(), kRun>;
        *reinterpret_cast<Out*>(destination.out + 2 * ((tile.row + token) * destination.row_stride + tile.col + col)) =
            Out::of(values);
        continue;
      }
      if (problem.activation != Activation::none) {
        if (problem.accumulate == Accumulate::exact)
          activate<false>(values, problem.activation);
        else
          activate<true>(values, problem.activation);
        if (problem.gated()) {
          float up[kRun];
          project<Accumulator>(up, sums, vectors, token, params_.schedule.tile_n + col);
#pragma unroll
          for (int i = 0; i < kRun; ++i) values[i] *= up[i];
        }
      }
      destination.write(values, tile.row + token, tile.col + col, columns - col, amax);
    }
    if (!Plain && destination.tracks_amax) publish_amax(problem, amax);
  }

  const Block& block_;
  const Params& params_;
  int splits_;
  int octet_owner_;  // of the octet that this lane sends
};

}  // namespace gemm8::detail::hopper

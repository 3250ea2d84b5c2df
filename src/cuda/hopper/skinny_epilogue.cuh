// `skinny`'s epilogue. Its sums lie with tokens along wgmma's columns, so they pass through shared memory to be turned
// into rows of the output. With K split across a cluster, the same pass is the reduction: blocks take turns to own
// eight tokens, every block sends its sums straight to the owner, and the owner adds them in a fixed order.
#pragma once

#include "cuda/amax.cuh"
#include "cuda/hopper/pipeline.cuh"

namespace gemm8::detail::hopper {

template <class V>
class SkinnyEpilogue {
  static constexpr int kTokens = V::variant().tile_m, kThreads = V::variant().consumer_threads();
  static constexpr int kPitch = exchange_pitch(V::variant());
  static constexpr int kRun = kTokens > 16 ? 8 : 4;  // columns that a thread finishes at a time
  static constexpr int kRuns = V::variant().tile_n / kRun;

 public:
  __device__ explicit SkinnyEpilogue(const Block& block)
      : block_(block), params_(block.params), splits_(block.params.schedule.splits) {
    if (splits_ > 1 && !reuses_stages()) ptx::cluster_arrive();
  }

  template <class Accumulator>
  __device__ __forceinline__ void finish(const Accumulator (&total)[kTokens / 2], SharedAddress header_address) {
    const TileHeader& header = *ptx::shared_pointer<TileHeader>(header_address);
    const int tokens = min(kTokens, params_.problem.m - header.tile.row);
    if (splits_ > 1) {
      if (reuses_stages()) ptx::cluster_arrive();
      ptx::cluster_wait();  // now every block's barrier exists, and its buffer is free
      exchange(total, tokens);
    } else {
      ptx::sync_first<kThreads>();
      for_each_sum(total, tokens, [&](int octet, int word, Accumulator sum) {
        ptx::shared_pointer<Accumulator>(buffer())[octet * kOctet * kPitch + word] = sum;
      });
      ptx::sync_first<kThreads>();
    }
    write<Accumulator>(header, header_address, tokens);
  }

  __device__ void drain() const {}

 private:
  __device__ bool reuses_stages() const { return params_.shared.epilogue == 0; }
  __device__ SharedAddress buffer() const { return block_.base + params_.shared.epilogue; }

  /// Calls `body(octet of tokens, word within the octet's rows of the buffer, sum)` for this thread's live sums.
  template <class Accumulator, class Body>
  __device__ __forceinline__ void for_each_sum(const Accumulator (&total)[kTokens / 2], int tokens, Body&& body) const {
    const int first_row = threadIdx.x / 32 * kWarpRows + lane_index() / 4, first_token = lane_index() % 4 * 2;
#pragma unroll
    for (int i = 0; i < kTokens / 2; ++i) {
      const int row = first_row + i / 2 % 2 * 8, token = first_token + i % 2;
      if (row < params_.weight_rows && i / 4 * kOctet + token < tokens) body(i / 4, token * kPitch + row, total[i]);
    }
  }

  /// The owner's buffer is [its octet][sender][token][weight row].
  template <class Accumulator>
  __device__ __forceinline__ void exchange(const Accumulator (&total)[kTokens / 2], int tokens) const {
    const SharedAddress barrier = block_.exchange_barrier();
    SharedAddress to[kTokens / kOctet], barriers[kTokens / kOctet];
    int owned_tokens = 0;
#pragma unroll
    for (int octet = 0, owner = 0, turn = 0; octet < kTokens / kOctet; ++octet) {
      to[octet] = ptx::in_block(buffer() + (turn + block_.rank) * kOctet * kPitch * 4, owner);
      barriers[octet] = ptx::in_block(barrier, owner);
      if (owner == block_.rank) owned_tokens += max(0, min(kOctet, tokens - octet * kOctet));
      if (++owner == splits_) owner = 0, turn += splits_;
    }
    if (threadIdx.x == 0) ptx::arrive_expecting(barrier, splits_ * owned_tokens * params_.weight_rows * 4);
    for_each_sum(total, tokens, [&](int octet, int word, Accumulator sum) {
      ptx::send_word(to[octet] + 4 * word, bits_as<std::uint32_t>(sum), barriers[octet]);
    });
    ptx::wait_for_cluster_data(barrier, 0);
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
#pragma unroll 1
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

  template <class Accumulator>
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
      const SharedAddress sums = buffer() + (turn * kOctet + owned % kOctet) * kPitch * 4;
      float values[kRun];
      project<Accumulator>(values, sums, vectors, token, col);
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
    if (destination.tracks_amax) publish_amax(problem, amax);
  }

  const Block& block_;
  const Params& params_;
  int splits_;
};

}  // namespace gemm8::detail::hopper

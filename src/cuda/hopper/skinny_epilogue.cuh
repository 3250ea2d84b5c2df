// `skinny`'s epilogue. Its sums lie with tokens along wgmma's columns, so they pass through shared memory to be turned
// into rows of the output. With K split across a cluster, the same pass is the reduction: blocks take turns to own
// eight tokens, every block has TMA copy its sums to the owner, and the owner adds them in a fixed order.
// Blocks that hold parts of one group of the output exchange their tokens' maxima in the same way.
#pragma once

#include "cuda/common/amax.cuh"
#include "cuda/hopper/pipeline.cuh"
#include "cuda/ptx/tma.cuh"

namespace gemm8::detail::hopper {

template <class V>
class SkinnyEpilogue {
  static constexpr int kTokens = V::variant().tile_m, kThreads = V::variant().consumer_threads();
  static constexpr int kPitch = exchange_pitch(V::variant());
  static constexpr int kRun = kTokens > 16 ? 8 : 4;              // columns that a thread finishes at a time
  static constexpr bool kScales = !V::variant().scales_steps();  // otherwise the main loop has applied them
  static constexpr int kRuns = V::variant().tile_n / kRun;

 public:
  __device__ explicit SkinnyEpilogue(const Block& block)
      : block_(block),
        params_(block.params),
        part_(block.first_item().part),
        parts_(block.first_item().parts),
        octet_owner_(lane_index() % parts_) {
    if (block.clustered() && !reuses_stages()) ptx::cluster_arrive();
  }

  template <class Accumulator>
  __device__ __forceinline__ void finish(const Accumulator (&total)[kTokens / 2], SharedAddress header_address,
                                         const WorkItem&) {
    const TileHeader& header = *ptx::shared_pointer<TileHeader>(header_address);
    // The loops below must be the same for the whole warp, or the main loop loses its uniform registers.
    const int tokens = __shfl_sync(~0U, min(kTokens, header.tile.end - header.tile.row), 0);
    if (block_.clustered() && reuses_stages()) ptx::cluster_arrive();
    ptx::sync_first<kThreads>();
    deposit(total, tokens);
    if (parts_ > 1) ptx::order_before_tma();
    if (quantizes_groups() && threadIdx.x < kTokens) maxima(block_.rank)[threadIdx.x] = 0;
    ptx::sync_first<kThreads>();
    if (parts_ > 1) exchange_sums(tokens);
    // The compiler would lay a switch out backwards, and a short product would end by waiting for far-off instructions.
    const auto takes = [&](Shortcut shortcut) {
      return params_.output.shortcut == shortcut && header.tile.col + params_.schedule.tile_n <= params_.problem.n;
    };
    if (takes(Shortcut::plain))
      write_usual<plain_recipe(When::if_asked), Accumulator>(header, header_address, tokens);
    else if (takes(Shortcut::residual))
      write_usual<bias_if_asked(residual_recipe()), Accumulator>(header, header_address, tokens);
    else if (takes(Shortcut::gated))
      write_usual<bias_if_asked(gated_recipe()), Accumulator>(header, header_address, tokens);
    else
      write_any<Accumulator>(header, header_address, tokens);
  }

  /// A block must outlive the copies that read its shared memory.
  __device__ void drain() const {
    if (block_.clustered()) ptx::cluster_wait();
  }

 private:
  static constexpr int kTokenBytes = 4 * kPitch, kOctetBytes = kOctet * kTokenBytes;

  static constexpr int kTokensAtOnce = kThreads / kRuns;
  using Out = Packet<V::variant().usual_output(), kRun>;

  /// A header has no room for a bias that is absent.
  __device__ static constexpr Recipe bias_if_asked(Recipe recipe) {
    recipe.bias = When::if_asked;
    return recipe;
  }

  __device__ bool reuses_stages() const { return params_.shared.epilogue == 0; }
  __device__ bool quantizes_groups() const { return params_.shared.maxima != 0; }
  __device__ SharedAddress maxima_of(int rank) const {
    return block_.base + params_.shared.maxima + 4 * kTokens * rank;
  }
  __device__ float* maxima(int rank) const { return ptx::shared_pointer<float>(maxima_of(rank)); }
  __device__ SharedAddress own_sums() const { return block_.base + params_.shared.epilogue; }
  /// [this block's turn][sender][token][weight row]; without a split, the block's own sums.
  __device__ SharedAddress received() const { return block_.base + params_.shared.received; }

  template <class Accumulator>
  __device__ __forceinline__ void deposit(const Accumulator (&total)[kTokens / 2], int tokens) const {
    Accumulator* own = ptx::shared_pointer<Accumulator>(own_sums()) + lane_index() % 4 * 2 * kPitch +
                       threadIdx.x / 32 * kWarpRows + lane_index() / 4;
#pragma unroll
    for (int i = 0; i < kTokens / 2; ++i)
      if (i / 4 * kOctet < tokens) own[(i / 4 * kOctet + i % 2) * kPitch + i / 2 % 2 * 8] = total[i];
  }

  /// The first warp calls `send(barrier)`, which returns the bytes that this block will receive. A bulk copy cannot
  /// target its own block, so a block's own share stays where it is.
  template <class Send>
  __device__ __forceinline__ void exchange(Send send) const {
    const SharedAddress barrier = block_.exchange_barrier();
    ptx::cluster_wait();  // now every block's barrier exists, and its buffer is free
    if (threadIdx.x < 32) {
      const int expected = send(barrier);
      if (threadIdx.x == 0) ptx::arrive_expecting(barrier, expected);
    }
    ptx::wait(barrier, 0);
    ptx::cluster_arrive();
  }

  __device__ __forceinline__ void exchange_sums(int tokens) const {
    exchange([&](SharedAddress barrier) {
      const int octet = threadIdx.x, bytes = max(0, min(kOctet, tokens - octet * kOctet)) * kTokenBytes;
      const int owner = octet_owner_, turn = octet - owner;
      if (bytes > 0 && owner != block_.rank)
        ptx::send_bytes(ptx::in_block(received() + (turn + block_.rank) * kOctetBytes, owner),
                        own_sums() + octet * kOctetBytes, bytes, ptx::in_block(barrier, owner));
      return __reduce_add_sync(~0U, owner == block_.rank ? bytes * (parts_ - 1) : 0);
    });
  }

  __device__ __forceinline__ void exchange_maxima() const {
    exchange([&](SharedAddress barrier) {
      const int peer = threadIdx.x, peers = params_.schedule.across;
      const SharedAddress own = maxima_of(block_.rank);
      if (peer < peers && peer != block_.rank)
        ptx::send_bytes(ptx::in_block(own, peer), own, 4 * kTokens, ptx::in_block(barrier, peer));
      return 4 * kTokens * (peers - 1);
    });
  }

  template <class T>
  struct alignas(16) Vector {
    T values[kRun];
  };

  /// `kRun` columns of one token.
  struct Piece {
    int token, col;  // within the tile
    int count;       // of columns up to the tile's edge
    SharedAddress sums;

    __device__ bool within(int tokens) const { return count > 0 && token < tokens; }
  };

  /// The block's `owned`th token, among those that it finishes.
  __device__ int token_of(int owned) const { return (owned / kOctet * parts_ + part_) * kOctet + owned % kOctet; }

  /// This thread's piece among the tokens that the block finishes at once, from its `first` on.
  __device__ __forceinline__ Piece piece_at(const Tile& tile, int first) const {
    const int col = threadIdx.x % kRuns * kRun, owned = first + threadIdx.x / kRuns;
    return {token_of(owned), col, min(params_.schedule.tile_n, params_.problem.n - tile.col) - col,
            received() + (owned / kOctet * parts_ * kOctet + owned % kOctet) * kTokenBytes};
  }

  template <class Body>
  __device__ __forceinline__ void for_each_piece(const Tile& tile, int tokens, Body&& body) const {
#pragma unroll 1
    for (int first = 0; token_of(first) < tokens; first += kTokensAtOnce)
      if (const Piece piece = piece_at(tile, first); piece.within(tokens)) body(piece);
  }

  /// A piece as `finish_run` reads it.
  template <class Accumulator>
  struct Run : RowRun {
    using Values = float[kRun];

    __device__ static constexpr bool fuses_bias(int) { return false; }

    /// Adds the parts of K in their order.
    __device__ __forceinline__ void sums(int side, Values& values) const {
      const auto from = [&](int part) {
        const SharedAddress start =
            part == owner.part_ ? owner.own_sums() + piece.token * kTokenBytes : piece.sums + part * kOctetBytes;
        return *ptx::shared_pointer<Vector<Accumulator>>(start + offset(side));
      };
      Vector<Accumulator> sum = from(0);
#pragma unroll 2
      for (int part = 1; part < owner.parts_; ++part) {
        const Vector<Accumulator> more = from(part);
#pragma unroll
        for (int i = 0; i < kRun; ++i) sum.values[i] += more.values[i];
      }
      const float token_scale = kScales ? ptx::shared_pointer<float>(vectors + shared().token_scales)[piece.token] : 1;
#pragma unroll
      for (int i = 0; i < kRun; ++i) values[i] = static_cast<float>(sum.values[i]) * token_scale;
    }
    __device__ __forceinline__ void scales(int side, Values& values) const {
      if constexpr (kScales) {
        read(shared().weight_scales, side, values);
      } else {
#pragma unroll
        for (float& value : values) value = 1;
      }
    }
    __device__ __forceinline__ void biases(int side, Values& values) const { read(shared().bias, side, values); }

    __device__ const SharedLayout& shared() const { return owner.params_.shared; }
    __device__ int offset(int side) const { return 4 * (side * owner.params_.schedule.tile_n + piece.col); }
    __device__ __forceinline__ void read(int vector, int side, Values& values) const {
      const Vector<float> loaded = *ptx::shared_pointer<Vector<float>>(vectors + vector + offset(side));
      copy_run(values, loaded.values);
    }

    const SkinnyEpilogue& owner;
    const Piece& piece;
    SharedAddress vectors;
  };

  template <class Accumulator>
  __device__ __forceinline__ Run<Accumulator> run_of(const Piece& piece, const Tile& tile,
                                                     const Destination& destination, SharedAddress vectors) const {
    return {{params_.problem, destination, tile.batch, tile.row + piece.token, tile.col + piece.col, piece.count},
            *this,
            piece,
            vectors};
  }

  template <class Accumulator>
  struct UsualRun : Run<Accumulator> {
    __device__ __forceinline__ void addends(float (&values)[kRun]) const { addend.widen(values); }

    const Out& addend;
  };

  /// For a whole tile that takes a shortcut. Addends come from L2, so a thread asks for several before it uses one.
  template <Recipe Known, class Accumulator>
  __device__ __forceinline__ void write_usual(const TileHeader& header, SharedAddress vectors, int tokens) const {
    constexpr bool kAdds = Known.addend == When::always;
    constexpr int kBatch = !kAdds ? 1 : kTokens >= 4 * kTokensAtOnce ? 4 : ceil_div(kTokens, kTokensAtOnce);
    const Destination destination = header.destination;
    const Tile tile = header.tile;
    const auto byte_of = [&](const Piece& piece, std::int64_t row_stride) {
      return 2 * ((tile.row + piece.token) * row_stride + tile.col + piece.col);
    };
#pragma unroll 1
    for (int first = 0; token_of(first) < tokens; first += kBatch * kTokensAtOnce) {
      Out addends[kBatch]{};
#pragma unroll
      for (int i = 0; i < kBatch; ++i)
        if (const Piece piece = piece_at(tile, first + i * kTokensAtOnce); kAdds && piece.within(tokens))
          addends[i] =
              *reinterpret_cast<const Out*>(destination.addend + byte_of(piece, destination.addend_row_stride));
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const Piece piece = piece_at(tile, first + i * kTokensAtOnce);
        if (!piece.within(tokens)) break;
        float values[kRun];
        const UsualRun<Accumulator> run{run_of<Accumulator>(piece, tile, destination, vectors), addends[i]};
        finish_run<Known>(params_.finishing(), run, values);
        *reinterpret_cast<Out*>(destination.out + byte_of(piece, destination.row_stride)) = Out::of(values);
      }
    }
  }

  template <class Accumulator>
  __device__ __forceinline__ void write_any(const TileHeader& header, SharedAddress vectors, int tokens) const {
    const Problem& problem = params_.problem;
    const Destination destination = header.destination;
    const Tile tile = header.tile;
    float amax = 0;
    for_each_piece(tile, tokens, [&](const Piece& piece) {
      const int row = tile.row + piece.token, col = tile.col + piece.col;
      Vector<float> run;
      float (&values)[kRun] = run.values;
      finish_run<Recipe{.approximate = When::if_asked}>(
          params_.finishing(), run_of<Accumulator>(piece, tile, destination, vectors), values, amax);
      if (!quantizes_groups()) return destination.store(values, row, col, piece.count, destination.inverse_scale);
      parked(piece) = run;
      raise_atomically(maxima(block_.rank) + piece.token, amax_of_first(values, piece.count));
    });
    if (problem.amax.present) publish_amax(problem, amax);
    if (quantizes_groups()) write_groups(destination, tile, tokens);
  }

  /// Finished values wait for their group's amax where their sums were.
  __device__ static Vector<float>& parked(const Piece& piece) {
    return *ptx::shared_pointer<Vector<float>>(piece.sums + 4 * piece.col);
  }

  __device__ __forceinline__ void write_groups(const Destination& destination, const Tile& tile, int tokens) const {
    ptx::order_before_tma();
    ptx::sync_first<kThreads>();
    if (block_.clustered()) exchange_maxima();
    for_each_piece(tile, tokens, [&](const Piece& piece) {
      const Place at{tile.row + piece.token, tile.col + piece.col, true};
      float amax = 0;
#pragma unroll 1
      for (int peer = 0; peer < params_.schedule.across; ++peer) amax = fmaxf(amax, maxima(peer)[piece.token]);
      Vector<float> run = parked(piece);
      destination.store(run.values, at.row, at.col, piece.count,
                        settle_group_scale(params_.problem, amax, tile.batch, at));
    });
  }

  const Block& block_;
  const Params& params_;
  int part_, parts_;  // of K. A block that has only a part has only one item.
  int octet_owner_;   // of the octet that this lane sends
};

}  // namespace gemm8::detail::hopper

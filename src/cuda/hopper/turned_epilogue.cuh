// `turned`'s epilogue. Its sums lie with tokens along wgmma's columns, so a warpgroup holds 64 of the output's columns
// for all of the tile's tokens. stmatrix transposes 16-bit values on their way into the warpgroup's outbox. Where a
// variant pairs the tile's halves, each warp has eight columns of both outboxes instead.
#pragma once

#include "cuda/hopper/fragments.cuh"
#include "cuda/hopper/outboxes.cuh"

namespace gemm8::detail::hopper {

template <class V>
class TurnedEpilogue {
  static constexpr int kTokens = V::variant().tile_m, kValues = kTokens / 2, kParts = V::variant().row_parts();
  static constexpr int kThreads = V::variant().consumer_threads(), kWarpgroups = kThreads / kWarpgroup;
  static constexpr bool kScales = !V::variant().scales_steps(), kPairs = V::variant().pairs_halves();
  static constexpr Recipe kAny{.bias = When::always,
                               .keep_before_bias = When::never,
                               .gate = kParts > 1 ? When::if_asked : When::never,
                               .amax = When::never,
                               .approximate = When::always};
  /// Tokens that take the options together. The largest tiles have no registers for all at once.
  static constexpr int kRunTokens = kParts > 1 ? 64 : kTokens > 144 ? 80 : kTokens;
  using Sums = float[kParts * kValues];

 public:
  __device__ explicit TurnedEpilogue(const Block& block) : block_(block), params_(block.params), warp_(warp_index()) {}

  __device__ __forceinline__ void finish(const Sums& total, SharedAddress header_address, const WorkItem& item) const {
    const TileHeader& header = *ptx::shared_pointer<TileHeader>(header_address);
    if (params_.shared.outboxes_in_stages) ptx::sync_first<kThreads>();
    const int parts = kParts > 1 && params_.problem.gated() ? 1 : kParts;
    const Shortcut shortcut = params_.output.shortcut;
    if (shortcut == Shortcut::plain) [[likely]] {
#pragma unroll
      for (int part = 0; part < kParts; ++part) write_plain(total, header_address, part);
    } else if (shortcut == Shortcut::residual) {
      write_parts<residual_recipe()>(total, header_address, kParts);
    } else if (kPairs && params_.problem.gated()) {
      if constexpr (kPairs) write_pairs(total, header_address);
    } else if (shortcut == (kParts > 1 ? Shortcut::gated : Shortcut::activated)) {
      write_parts<(kParts > 1 ? gated_recipe() : activated_recipe())>(total, header_address, 1);
    } else {
      write_parts<kAny>(total, header_address, parts);
    }
    const bool by_tma = __shfl_sync(~0U, header.tma_rows, 0) > 0;
    if (by_tma && !item.last) return;  // the producer stores it
    ptx::order_before_tma();
    sync_writers();
    const int boxes = kPairs ? warp_ / 4 < params_.output.whole_boxes : parts;  // for this warpgroup to store
    if (!by_tma) [[unlikely]]
      return copy_out(header, boxes);
    if (warp_ % 4 < boxes && ptx::elect_one())
      store_outbox(block_, {header.tile.col, header.tile.row, header.out_batch}, 0, box_of(warp_ % 4));
    ptx::commit_stores();
  }

  /// Finishes a plain tile while `main_loop` opens the next. False if it is not such a tile.
  template <class Loop>
  __device__ __forceinline__ bool finish_while_opening(Loop& main_loop, Sums& total, SharedAddress header,
                                                       Steps next) const {
    if (!params_.output.plain() || __shfl_sync(~0U, ptx::shared_pointer<TileHeader>(header)->tma_rows, 0) <= 0)
      return false;
    main_loop.open(total, next, [&]<int First, int End>() { write_plain(total, header, First / kTokens); });
    return true;
  }

  /// Shared memory must outlive the stores that read it.
  __device__ void drain() const { ptx::wait_for_store_reads<0>(); }

 private:
  __device__ int box_of(int part) const { return part * kWarpgroups + warp_ / 4; }
  /// The first of this thread's two weight rows in a part.
  __device__ int row_of(int part) const { return part * kWarpgroups * kWgmmaRows + top_row<V>(warp_); }
  /// Where the eight top or the eight bottom rows of this warp lie, as columns of the outboxes.
  __device__ int box_of(int part, int bottom) const { return kPairs ? bottom : box_of(part); }
  __device__ int column_of(int bottom) const { return kPairs ? warp_ * 8 : warp_ % 4 * kWarpRows + 8 * bottom; }
  /// For all the warps that write this warpgroup's outboxes.
  __device__ void sync_writers() const { kPairs ? ptx::sync_first<kThreads>() : ptx::sync_warpgroup(warp_ / 4); }

  /// `Count` of a part's tokens as `finish_run` reads them. A thread has two tokens of two columns for each eight.
  /// Under a gated activation, the second part is the up projection.
  template <int First, int Count, bool Usual = true>
  struct Run {
    using Values = float[Count / 2];

    __device__ static constexpr bool fuses_bias(int) { return true; }
    __device__ __forceinline__ void sums(int side, Values& values) const {
      spread(values,
             [&](int i) { return kScales ? pair_of(vectors + shared().token_scales, First + 8 * i) : float2{1, 1}; });
#pragma unroll
      for (int i = 0; i < Count / 2; ++i) {
        const float first = total[First / 2 + i], last = total[(kParts - 1) * kValues + First / 2 + i];
        values[i] *= side + part > 0 ? last : first;
      }
    }
    __device__ __forceinline__ void scales(int side, Values& values) const {
      by_row(values, kScales ? pair(shared().weight_scales, side) : float2{1, 1});
    }
    __device__ __forceinline__ void biases(int side, Values& values) const {
      by_row(values, pair(shared().bias, side));
    }
    __device__ __forceinline__ void addends(Values& values) const {
      owner.template read_addends<Usual>(values, part, First);
    }

    __device__ const SharedLayout& shared() const { return owner.params_.shared; }
    __device__ __forceinline__ float2 pair(int vector, int side) const {
      const float* entries = ptx::shared_pointer<float>(vectors + vector) + owner.row_of(side + part);
      return {entries[0], entries[V::variant().rows_to_bottom()]};
    }
    __device__ __forceinline__ static void by_row(Values& values, float2 rows) {
#pragma unroll
      for (int i = 0; i < Count / 2; ++i) values[i] = i & 2 ? rows.y : rows.x;
    }

    const TurnedEpilogue& owner;
    const Sums& total;
    SharedAddress vectors;
    int part;
  };

  /// All of a thread's tokens under a gated activation, where its top row is the gate and its bottom one the up
  /// projection. It has two tokens of one column for each eight.
  struct Pairs {
    using Values = float[kValues / 2];

    __device__ static constexpr bool fuses_bias(int) { return true; }
    __device__ __forceinline__ void sums(int side, Values& values) const {
#pragma unroll
      for (int i = 0; i < kValues / 2; i += 2) {
        const float2 scales = pair_of(vectors + shared.token_scales, 4 * i);
        values[i] = scales.x * total[2 * (i + side)], values[i + 1] = scales.y * total[2 * (i + side) + 1];
      }
    }
    __device__ __forceinline__ void scales(int side, Values& values) const { fill(values, shared.weight_scales, side); }
    __device__ __forceinline__ void biases(int side, Values& values) const { fill(values, shared.bias, side); }
    __device__ __forceinline__ void fill(Values& values, int vector, int side) const {
      const float entry = ptx::shared_pointer<float>(vectors + vector)[row + side * kWgmmaRows];
#pragma unroll
      for (float& value : values) value = entry;
    }

    const SharedLayout& shared;
    const Sums& total;
    SharedAddress vectors;
    int row;
  };

  __device__ __forceinline__ void write_pairs(const Sums& total, SharedAddress header) const {
    static_assert(kTokens % 16 == 0, "stmatrix takes two or four matrices");
    constexpr Recipe kGated{.bias = When::always,
                            .keep_before_bias = When::never,
                            .gate = When::always,
                            .addend = When::never,
                            .amax = When::never,
                            .approximate = When::always};
    float values[kValues / 2];
    finish_run<kGated>(params_.finishing(), Pairs{params_.shared, total, header, row_of(0)}, values);
    const float factor = ptx::shared_pointer<TileHeader>(header)->destination.inverse_scale;
    const SharedAddress first = in_outbox(outbox_of(block_, 0, 0), lane_index(), 2 * column_of(0));
    with_out_type<false>([&](auto type) {
      const auto packet = cast_run<decltype(type)::value>(values, factor);
#pragma unroll
      for (int token = 0; token < kTokens; token += 32)
        ptx::store_transposed(first + token * kRowBytes, packet.words + token / 8, token + 32 <= kTokens);
    });
  }

  /// A tile without a bias has -0 for one, which changes no sum. That is two registers, and spares a branch.
  __device__ __forceinline__ void write_plain(const Sums& total, SharedAddress header, int part) const {
    float values[kValues];
    finish_run<plain_recipe(When::always)>(params_.finishing(), Run<0, kTokens>{*this, total, header, part}, values);
    write_outbox(Packet<V::variant().usual_output(), kValues>::of(values), part, 0);
  }

  template <Recipe Known>
  __device__ __forceinline__ void write_parts(const Sums& total, SharedAddress header, int parts) const {
#pragma unroll 1
    for (int part = 0; part < parts; ++part) {
      if (Known.addend == When::if_asked && params_.problem.addend.present && !params_.output.holds_addend)
        fetch_addends(*ptx::shared_pointer<TileHeader>(header), part);
      write_runs<Known>(total, header, part);
    }
  }

  template <Recipe Known, int First = 0>
  __device__ __forceinline__ void write_runs(const Sums& total, SharedAddress header, int part) const {
    constexpr int kCount = kTokens - First < kRunTokens ? kTokens - First : kRunTokens;
    constexpr bool kUsual = Known.addend != When::if_asked;
    float values[kCount / 2];
    finish_run<Known>(params_.finishing(), Run<First, kCount, kUsual>{*this, total, header, part}, values);
    const float factor = kUsual ? 1 : ptx::shared_pointer<TileHeader>(header)->destination.inverse_scale;
    with_out_type<kUsual>(
        [&](auto type) { write_outbox(cast_run<decltype(type)::value>(values, factor), part, First); });
    if constexpr (First + kCount < kTokens) write_runs<Known, First + kCount>(total, header, part);
  }

  template <bool Usual, class Body>
  __device__ __forceinline__ void with_out_type(Body&& body) const {
    with_type_among<DType::bf16, DType::fp16>(Usual ? V::variant().usual_output() : params_.problem.out.dtype, body);
  }

  /// Where this lane's row of four 8 x 8 matrices lies, for the 16 tokens from `token` on.
  __device__ __forceinline__ SharedAddress matrices_at(int part, int token) const {
    const int lane = lane_index();
    return in_outbox(outbox_of(block_, 0, box_of(part, lane / 8 % 2)), lane / 16 * 8 + lane % 8,
                     2 * column_of(lane / 8 % 2)) +
           token * kRowBytes;
  }

  template <DType Type, int N>
  __device__ __forceinline__ void write_outbox(const Packet<Type, N>& packet, int part, int first_token) const {
#pragma unroll
    for (int i = 0; i < N; i += 8)
      ptx::store_transposed(matrices_at(part, first_token + 2 * i), packet.words + i / 2, i + 8 <= N);
  }

  /// The addend waits in the outbox, and has the output's type.
  template <bool Usual, int N>
  __device__ __forceinline__ void read_addends(float (&values)[N], int part, int first_token) const {
    std::uint32_t words[N / 2];
#pragma unroll
    for (int i = 0; i < N; i += 8)
      ptx::load_transposed(matrices_at(part, first_token + 2 * i), words + i / 2, i + 8 <= N);
    with_out_type<Usual>([&](auto type) {
#pragma unroll
      for (int i = 0; i < N; ++i) values[i] = decode<decltype(type)::value>(words[i / 2] >> i % 2 * 16);
    });
  }

  /// Fills this warp's columns of the outbox with an addend that TMA cannot read.
  __device__ __forceinline__ void fetch_addends(const TileHeader& header, int part) const {
    const Destination& destination = header.destination;
    const int lane = ptx::lane_index_here(), box = box_of(part, lane / 8 % 2),
              column = column_of(lane / 8 % 2) + lane % 8;
    const int col = header.tile.col + box * kWgmmaRows + column;
    const int tokens = col < params_.problem.n ? min(kTokens, header.tile.end - header.tile.row) : 0;
    const auto* from = reinterpret_cast<const std::uint16_t*>(destination.addend) + col * destination.addend_col_stride;
#pragma unroll 4
    for (int token = lane / 16; token < kTokens; token += 2)
      *ptx::shared_pointer<std::uint16_t>(in_outbox(outbox_of(block_, 0, box), token, 2 * column)) =
          token < tokens ? from[(header.tile.row + token) * destination.addend_row_stride] : 0;
    __syncwarp();
  }

  __device__ __forceinline__ void copy_out(const TileHeader& header, int parts) const {
    const Tile& tile = header.tile;
    const int rows = min(kTokens, tile.end - tile.row);
#pragma unroll 1
    for (int part = 0; part < parts; ++part) {
      const int box = box_of(part), col = tile.col + box * kWgmmaRows;
#pragma unroll 1
      for (int row = warp_ % 4 * kWarpRows; row < kTokens; row += 4 * kWarpRows)
        copy_outbox(params_.output, outbox_of(block_, row, box), header.destination, {tile.row + row, col, true},
                    min(kWarpRows, rows - row), min(kWgmmaRows, params_.problem.n - col));
    }
    sync_writers();  // before the next tile overwrites rows that another warp still copies
  }

  const Block& block_;
  const Params& params_;
  int warp_;
};

}  // namespace gemm8::detail::hopper

// `wide`'s epilogue. Each warp finishes its own 16 rows into its own outboxes, so warps never wait for each other.
//
// Plain outputs take wide_plain.cuh, which is straight code. All others take a loop over chunks of 64 columns. A switch
// picks the chunk's registers, and each option is a branch around 32 values of each thread, so that an option is
// compiled once whatever the tile's width. Two warps on a scheduler cannot hide the latency of those branches, so the
// common outputs get copies of the loop without them.
#pragma once

#include "cuda/common/amax.cuh"
#include "cuda/hopper/wide_plain.cuh"
#include "cuda/hopper/wide_split.cuh"
#include "cuda/ptx/math.cuh"

namespace gemm8::detail::hopper {

template <class V>
class WideEpilogue {
  static constexpr int kWidth = V::variant().tile_n;
  static constexpr int kValues = (kWidth < kChunk ? kWidth : kChunk) / 2;
  static constexpr bool kQuantizesGroups = kWidth % kGroup == 0, kScales = !V::variant().scales_steps();
  static constexpr int kWarps = V::variant().consumer_threads() / 32;
  static constexpr bool kHasShortcuts = kWidth >= 2 * kChunk;  // narrower tiles have few chunks to pay branches on
  static constexpr bool kWholeOutboxes = kWidth % kChunk == 0;
  static constexpr DType kUsualType = V::variant().usual_output();
  /// A thread's share of a chunk: two columns of two rows, eight times.
  using Values = float[kValues];

 public:
  __device__ explicit WideEpilogue(const Block& block) : block_(block), params_(block.params), warp_(warp_index()) {}

  template <class Accumulator>
  __device__ __forceinline__ void finish(Accumulator (&total)[kWidth / 2], SharedAddress header_address,
                                         const WorkItem& item) {
    if (params_.shared.outboxes_in_stages) ptx::sync_warpgroup(warp_ / 4);
    if (item.parts > 1) [[unlikely]] {
      if (!gather_splits(block_, item, total)) return;
    }
    const TileHeader& header = *ptx::shared_pointer<TileHeader>(header_address);
    const bool by_tma = warp_ * kWarpRows < header.tma_rows, stores = item.last || !params_.output.stores_in_flight;
    wait_for_outboxes<0>();
    if (params_.output.plain() && (by_tma || ends_segment(header))) [[likely]] {
      finish_plain<V>(block_, total, header_address, warp_, stores && by_tma);
      if (kWholeOutboxes && !by_tma) [[unlikely]]
        copy_rows_left(block_, header, warp_);
      return;
    }

    Patch patch{.header = header, .vectors = header_address, .by_tma = by_tma, .stores = stores};
    patch.rows = min(kWarpRows, header.tile.end - header.tile.row - warp_ * kWarpRows);
    patch.columns = min(params_.schedule.tile_n, params_.problem.n - header.tile.col);
    if (patch.rows <= 0) return;
    const Shortcut shortcut = kHasShortcuts && patch.columns * params_.output.element_bytes % 16 == 0
                                  ? params_.output.shortcut
                                  : Shortcut::none;
    if (shortcut == Shortcut::residual)
      finish_shortcut<residual_recipe(), kUsualType>(total, patch);
    else if (shortcut == Shortcut::activated || shortcut == Shortcut::plain)  // a segment's end, with a narrow box
      finish_shortcut<activated_recipe(), kUsualType>(total, patch);
    else if (shortcut == Shortcut::gated)
      finish_shortcut<gated_recipe(), kUsualType>(total, patch);
    else if (is_fp8(V::variant().a) && shortcut == Shortcut::activated_to_e4m3)
      finish_shortcut<activated_recipe(), DType::e4m3>(total, patch);
    else
      finish_chunks(total, patch);
  }

  /// Finishes a tile whose rows are all plain while `main_loop` opens the next. False if it is not such a tile.
  template <class Loop>
  __device__ __forceinline__ bool finish_while_opening(Loop& main_loop, float (&total)[kWidth / 2],
                                                       SharedAddress header, Steps next) {
    const int tma_rows = __shfl_sync(~0U, ptx::shared_pointer<TileHeader>(header)->tma_rows, 0);
    if (!params_.output.plain() || tma_rows <= (kWarps - 1) * kWarpRows || !params_.output.stores_in_flight)
      return false;
    wait_for_outboxes<0>();
    with_plain_writer<V>(block_, header, warp_, [&](auto writer) {
      main_loop.open(total, next, [&]<int First, int End>() { writer.template write<First, End>(total); });
    });
    return true;
  }

  /// Shared memory must outlive the stores that read it.
  __device__ void drain() const { ptx::wait_for_store_reads<0>(); }

 private:
  __device__ bool ends_segment(const TileHeader& header) const {
    return kWholeOutboxes && rows_left_to(header, warp_) > 0;
  }

  /// Until this warp's own stores, but for those of its last `Pending` chunks, have read their outboxes.
  template <int Pending>
  __device__ void wait_for_outboxes() const {
    ptx::wait_for_store_reads<Pending>();
    __syncwarp();
  }

  /// This warp's rows of the tile.
  struct Patch {
    const TileHeader& header;
    SharedAddress vectors;
    bool by_tma;  // whether TMA may store them
    bool stores;  // if so, whether that falls to this warp and not to the producer
    int rows = 0, columns = 0;
    // Read anew, or the compiler keeps what follows from it in registers all through the main loop, which has none
    // spare.
    int lane = ptx::lane_index_here();
  };

  /// A chunk as `finish_run` reads it.
  template <class Accumulator, bool HoldsUsualAddend = false>
  struct Run {
    __device__ static constexpr bool fuses_bias(int) { return true; }
    __device__ __forceinline__ void sums(int side, Values& values) const {
      if (side == 0)
        pick<0, 0>(values, total, first, row_scales);
      else
        pick<kWidth / 2, 0>(values, total, first, row_scales);
    }
    __device__ __forceinline__ void scales(int side, Values& values) const {
      spread(values, [&](int i) { return kScales ? pair(owner.params_.shared.weight_scales, side, i) : float2{1, 1}; });
    }
    __device__ __forceinline__ void biases(int side, Values& values) const {
      spread(values, [&](int i) { return pair(owner.params_.shared.bias, side, i); });
    }
    __device__ __forceinline__ void addends(Values& values) const {
      if constexpr (HoldsUsualAddend)
        owner.read_outboxes<kUsualType>(values, first);
      else if (owner.params_.output.holds_addend)
        with_unquantized_type(owner.params_.problem.out.dtype,
                              [&](auto type) { owner.read_outboxes<decltype(type)::value>(values, first); });
      else
        patch.header.destination.template load_addends<true>(values, places());
    }
    __device__ __forceinline__ bool live(int i) const { return places()(i).live; }

    __device__ __forceinline__ void keep_before_bias(const Packet<DType::bf16, kValues>& rounded) const {
      const Problem& problem = owner.params_.problem;
      const Matrix& copy = problem.out_before_bias;
      const auto place = places();
      char* to = copy.address(problem.batch, patch.header.tile.batch, place(0).row, place(0).col);
#pragma unroll
      for (int i = 0; i < kValues; i += 2)
        Packet<DType::bf16, 2>{rounded.words[i / 2]}.store(
            to + 2 * (i / 2 % 2 * 8 * copy.row_stride + i / 4 * 8 * copy.col_stride), copy.col_stride,
            place(i).live + place(i + 1).live);
    }

    __device__ __forceinline__ auto places() const { return owner.places(patch, first); }
    __device__ __forceinline__ float2 pair(int vector, int side, int i) const {
      return pair_of(patch.vectors + vector, side * kWidth / 2 + first + 8 * i, patch.lane);
    }

    const WideEpilogue& owner;
    const Accumulator (&total)[kWidth / 2];
    const Patch& patch;
    float2 row_scales;
    int first;  // the chunk's column in the tile
  };

  template <Recipe Known, DType Type, class Accumulator>
  __device__ __forceinline__ void finish_shortcut(const Accumulator (&total)[kWidth / 2], const Patch& patch) {
    const float2 row_scales = row_scales_of<V>(block_, patch.vectors, warp_, patch.lane);
    const float factor = is_fp8(Type) ? patch.header.destination.inverse_scale : 1;
    int sent = 0;
#pragma unroll 1
    for (int first = 0; first < patch.columns; first += kChunk) {
      Values values;
      finish_run<Known>(params_.finishing(), Run<Accumulator, true>{*this, total, patch, row_scales, first}, values);
      write_outboxes(cast_run<Type>(values, factor), first);
      send_after_chunk<true>(patch, sent, first, patch.columns);
    }
  }

  template <class Accumulator>
  __device__ __forceinline__ void finish_chunks(const Accumulator (&total)[kWidth / 2], const Patch& patch) {
    const Problem& problem = params_.problem;
    const bool by_groups = kQuantizesGroups && problem.out_group_scales.present;
    const int end = by_groups ? round_up(patch.columns, kGroup) : patch.columns;
    float group_maxima[2]{};
    int sent = 0;
#pragma unroll 1
    for (int first = 0; first < end; first += kChunk) {
      Values values;
      float amax = 0;
      const Run<Accumulator> run{*this, total, patch, row_scales_of<V>(block_, patch.vectors, warp_, patch.lane),
                                 first};
      finish_run<Recipe{.approximate = When::always}>(params_.finishing(), run, values, amax);
      if (problem.amax.present) publish_amax(problem, amax);
      if (by_groups)
        quantize_group(values, group_maxima, patch, first);
      else
        cast_to_outboxes(values, patch, first);
      send_after_chunk<false>(patch, sent, first, end);
    }
  }

  /// The function from a value's index to its `Place`, for the chunk that starts at column `first`.
  __device__ __forceinline__ auto places(const Patch& patch, int first) const {
    // Only rare options need these. The compiler would work them out ahead of the loop for all, in registers that the
    // widest tiles cannot spare.
    const int lane = ptx::lane_index_here();
    const int row = lane / 4, col = first + lane % 4 * 2, rows = patch.rows - row, columns = patch.columns - col;
    const int top = patch.header.tile.row + warp_ * kWarpRows + row, left = patch.header.tile.col + col;
    return [=](int i) {
      const int down = i / 2 % 2 * 8, across = i / 4 * 8 + i % 2;
      return Place{top + down, left + across, down < rows && across < columns};
    };
  }

  /// values = the sums of the chunk that starts `first` columns after `Offset`, times their tokens' scales. Registers
  /// have no addresses, so it takes a branch for each chunk to choose them at run time.
  template <int Offset, int First, class Accumulator>
  __device__ __forceinline__ static void pick(Values& values, const Accumulator (&total)[kWidth / 2], int first,
                                              float2 row_scales) {
    if constexpr (Offset + First + kChunk < kWidth) {
      if (first != First) return pick<Offset, First + kChunk>(values, total, first, row_scales);
    }
#pragma unroll
    for (int i = 0; i < kValues; ++i) {
      const int index = (Offset + First) / 2 + i;
      values[i] = index < kWidth / 2 ? ptx::multiply_in_place(total[index], i & 2 ? row_scales.y : row_scales.x) : 0;
    }
  }

  /// Calls `visit(address, word)` for the words of a chunk's packet, with where they lie in the outboxes. A visit takes
  /// two 8-bit or fp32 values, or eight 16-bit ones, which the warp moves together as four matrices.
  template <int Size, class Visitor>
  __device__ __forceinline__ void for_each_in_outboxes(int first, Visitor&& visit) const {
    constexpr int kBoxColumns = kRowBytes / Size;
    const int lane = ptx::lane_index_here(), box = first / kBoxColumns;
    const int row = Size == 2 ? lane % 16 : lane / 4, byte = Size == 2 ? lane / 16 * 16 : lane % 4 * 2 * Size;
#pragma unroll
    for (int i = 0; i < kValues; i += Size == 2 ? 8 : 2) {
      const int column = i / 4 * 8;
      const SharedAddress outbox = outbox_of(block_, warp_ * kWarpRows, (box + column / kBoxColumns) % kOutboxSlots);
      const SharedAddress start = in_outbox(outbox, row, byte + (Size == 1 ? first % kBoxColumns : 0));
      visit((start ^ column % kBoxColumns * Size) + i / 2 % 2 * 8 * kRowBytes, i);
    }
  }

  template <DType Type>
  __device__ __forceinline__ void write_outboxes(const Packet<Type, kValues>& packet, int first) const {
    constexpr int kSize = size_of(Type);
    for_each_in_outboxes<kSize>(first, [&](SharedAddress to, int i) {
      const std::uint32_t* words = packet.words + i * kSize / 4;
      if constexpr (kSize == 1)
        *ptx::shared_pointer<std::uint16_t>(to) = words[0] >> i % 4 * 8;
      else if constexpr (kSize == 2)
        ptx::store_matrices(to, words);
      else
        *ptx::shared_pointer<uint2>(to) = {words[0], words[1]};
    });
  }

  /// The addend that `load_addend` left there. It has the output's type.
  template <DType Type>
  __device__ __forceinline__ void read_outboxes(Values& values, int first) const {
    constexpr int kSize = size_of(Type);
    Packet<Type, kValues> packet;
    for_each_in_outboxes<kSize>(first, [&](SharedAddress from, int i) {
      std::uint32_t* words = packet.words + i * kSize / 4;
      if constexpr (kSize == 2) {
        ptx::load_matrices(from, words);
      } else {
        const uint2 pair = *ptx::shared_pointer<uint2>(from);
        words[0] = pair.x, words[1] = pair.y;
      }
    });
    packet.widen(values);
  }

  __device__ __forceinline__ void cast_to_outboxes(Values& values, const Patch& patch, int first) const {
    const Output& output = params_.output;
    const float factor = patch.header.destination.inverse_scale;
    if (output.reuses_slots) wait_for_outboxes<1>();
    if (output.scaled && output.element_bytes > 1) {
#pragma unroll
      for (float& value : values) value *= factor;
    }
    with_output_type(params_.problem.out.dtype, [&](auto type) {
      constexpr DType kType = decltype(type)::value;
      write_outboxes(cast_run<kType>(values, is_fp8(kType) ? factor : 1), first);
    });
  }

  /// A group is two chunks. The first waits in two spare slots, as it is, until the second gives their amax. `maxima`
  /// carries that of this thread's two rows from one to the other.
  __device__ __forceinline__ void quantize_group(Values& values, float (&maxima)[2], const Patch& patch, int first) {
    const Problem& problem = params_.problem;
    const bool starts = first % kGroup == 0;
    if (starts) maxima[0] = maxima[1] = 0;
    if (first + kChunk > patch.columns) [[unlikely]] {
      const auto place = places(patch, first);
#pragma unroll
      for (int i = 0; i < kValues; ++i) values[i] = place(i).live ? values[i] : 0;
    }
#pragma unroll
    for (int i = 0; i < kValues; ++i) maxima[i / 2 % 2] = fmaxf(maxima[i / 2 % 2], finite_magnitude(values[i]));
    const auto parked = [&](int i) -> float4& {
      const SharedAddress slot = outbox_of(block_, warp_ * kWarpRows, params_.output.whole_boxes + i / 16);
      return ptx::shared_pointer<float4>(slot)[i % 16 * 8 + patch.lane];
    };
    if (starts) {
#pragma unroll
      for (int i = 0; i < kValues; i += 4) parked(i) = {values[i], values[i + 1], values[i + 2], values[i + 3]};
      return;
    }
    float factors[2];
    const auto place = places(patch, first - kChunk);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float top = fmaxf(maxima[half], __shfl_xor_sync(~0U, maxima[half], 1));
      top = fmaxf(top, __shfl_xor_sync(~0U, top, 2));
      factors[half] = settle_group_scale(problem, top, patch.header.tile.batch, place(2 * half));
    }
#pragma unroll 1
    for (int chunk = first;; chunk -= kChunk) {
      with_type_among<DType::e4m3, DType::e5m2>(problem.out.dtype, [&](auto type) {
        constexpr DType kType = decltype(type)::value;
#pragma unroll
        for (int i = 0; i < kValues; ++i) values[i] = scaled_for_output<kType>(values[i], factors[i / 2 % 2]);
        write_outboxes(Packet<kType, kValues>::of(values), chunk);
      });
      if (chunk < first) return;
#pragma unroll
      for (int i = 0; i < kValues; i += 4) {
        const float4 four = parked(i);
        values[i] = four.x, values[i + 1] = four.y, values[i + 2] = four.z, values[i + 3] = four.w;
      }
    }
  }

  /// Sends the outboxes from `box` on that the chunk at column `chunk` has completed, but for those that the producer
  /// will. Chunks end at column `end`.
  template <bool Vectors>
  __device__ __forceinline__ void send_after_chunk(const Patch& patch, int& box, int chunk, int end) const {
    const Output& output = params_.output;
    const Tile& tile = patch.header.tile;
    const bool more = chunk + kChunk < end;
    if (more && patch.by_tma && !patch.stores) return;
    const int complete = more ? chunk + kChunk + 1 - output.box_columns : patch.columns;  // boxes start before this
    if (patch.stores) ptx::order_before_tma();
    __syncwarp();
    if (patch.by_tma && !patch.stores) box = output.whole_boxes;
#pragma unroll 1
    for (int first; (first = box * output.box_columns) < complete; ++box) {
      if (patch.by_tma && box < output.whole_boxes) {
        if (ptx::elect_one())
          store_outbox(block_, {tile.col, tile.row, patch.header.out_batch}, warp_ * kWarpRows, box);
      } else {
        copy_outbox<Vectors>(output, outbox_of(block_, warp_ * kWarpRows, box % kOutboxSlots), patch.header.destination,
                             {tile.row + warp_ * kWarpRows, tile.col + first, true}, patch.rows,
                             min(patch.columns - first, output.box_columns));
      }
    }
    ptx::commit_stores();  // also when empty, so that a count of commits is a count of chunks
  }

  const Block& block_;
  const Params& params_;
  int warp_;
};

}  // namespace gemm8::detail::hopper

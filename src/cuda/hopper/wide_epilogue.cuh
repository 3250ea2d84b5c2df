// `wide`'s epilogue. Each warp finishes its own 16 rows, so warps never wait for each other. Plain outputs take
// wide_plain.cuh. The others pass through two boxes, which TMA drains in turn.
//
// That is one loop over chunks of 64 columns. A switch picks the chunk's registers and each option is a branch on the
// whole chunk, so an option is compiled once whatever the tile's width. Two warps a scheduler cannot hide the latency
// of those branches, so the commoner outputs get copies of the loop without them.
#pragma once

#include "cuda/amax.cuh"
#include "cuda/hopper/pipeline.cuh"
#include "cuda/hopper/wide_plain.cuh"
#include "cuda/hopper/wide_split.cuh"
#include "cuda/ptx/tma.cuh"

namespace gemm8::detail::hopper {

template <class V>
class WideEpilogue {
  static constexpr int kWidth = V::variant().tile_n;
  static constexpr int kValues = (kWidth < kChunk ? kWidth : kChunk) / 2;
  static constexpr bool kQuantizesGroups = kWidth % kGroup == 0, kScales = !V::variant().scales_steps();
  static constexpr bool kHasActivatedShortcuts = kWidth >= 2 * kChunk;
  static constexpr DType kUsualType = V::variant().usual_output();
  static constexpr int kWarps = V::variant().consumer_threads() / 32;
  using Values = float[kValues];

 public:
  __device__ explicit WideEpilogue(const Block& block) : block_(block), params_(block.params), warp_(warp_index()) {}

  template <class Accumulator>
  __device__ __forceinline__ void finish(Accumulator (&total)[kWidth / 2], SharedAddress header_address, bool last) {
    if (params_.shared.boxes_in_stages) ptx::sync_warpgroup(warp_ / 4);
    if (params_.schedule.splits > 1) [[unlikely]] {
      if (!gather_splits(block_, total)) return;
    }
    const TileHeader& header = *ptx::shared_pointer<TileHeader>(header_address);
    free_boxes();
    if (warp_ * kWarpRows < header.plain_rows) [[likely]]
      return finish_plain<V>(block_, total, header_address, warp_, last || !params_.stores_in_flight);

    Patch patch{.header = header,
                .vectors = header_address,
                .tile = header.tile,
                .row_scales = row_scales_of<V>(block_, header_address, warp_)};
    patch.first_row = patch.tile.row + warp_ * kWarpRows;
    patch.columns = min(params_.schedule.tile_n, params_.problem.n - patch.tile.col);
    patch.rows = min(kWarpRows, patch.tile.end - patch.first_row);
    if (patch.rows <= 0) return;
    const bool whole = patch.columns == params_.schedule.tile_n;
    const Shortcut shortcut = !whole                                ? Shortcut::none
                              : params_.shortcut == Shortcut::plain ? Shortcut::activated
                                                                    : params_.shortcut;
    if (kHasActivatedShortcuts && shortcut == Shortcut::activated) {
#pragma unroll 1
      for (int first = 0; first < kWidth; first += kChunk) finish_whole_chunk<kUsualType, true>(total, patch, first);
    } else if (kHasActivatedShortcuts && shortcut == Shortcut::activated_to_e4m3) {
#pragma unroll 1
      for (int first = 0; first < kWidth; first += kChunk) finish_whole_chunk<DType::e4m3, true>(total, patch, first);
    } else if (kWidth % (2 * kChunk) == 0 && shortcut == Shortcut::fp32) {
#pragma unroll 1
      for (int first = 0; first < kWidth; first += kChunk) finish_whole_chunk<DType::fp32, false>(total, patch, first);
    } else if (kWidth % (2 * kChunk) == 0 && shortcut == Shortcut::gated) {
#pragma unroll 1
      for (int first = 0; first < kWidth / 2; first += kChunk) {
        Values values;
        project<0>(values, total, patch, first);
        activate<true>(values,
                       params_.problem.activation == Activation::swiglu ? Activation::swiglu : Activation::geglu);
        gate(values, total, patch, first);
        store<kUsualType, Extent::all_columns>(values, patch, first);
      }
    } else {
      finish_any(total, patch);
    }
  }

  /// Finishes a tile whose rows are all plain while `main_loop` multiplies the next tile's first step. False if it is
  /// not such a tile.
  template <class Loop>
  __device__ __forceinline__ bool finish_while_opening(Loop& main_loop, float (&total)[kWidth / 2],
                                                       SharedAddress header) {
    const int plain_rows = __shfl_sync(~0U, ptx::shared_pointer<TileHeader>(header)->plain_rows, 0);
    if (plain_rows <= (kWarps - 1) * kWarpRows || !params_.stores_in_flight) return false;
    free_boxes();
    with_plain_writer<V>(block_, header, warp_, [&](auto writer) {
      main_loop.open(total, [&]<int First, int End>() { writer.template stage<First, End>(total); });
    });
    return true;
  }

  /// Shared memory must outlive the stores that read it.
  __device__ void drain() const { ptx::wait_for_store_reads<0>(); }

 private:
  __device__ void free_boxes() const {
    drain();
    __syncwarp();
  }

  /// This warp's rows of the tile.
  struct Patch {
    const TileHeader& header;
    SharedAddress vectors;
    Tile tile;
    float2 row_scales;
    int first_row = 0, rows = 0, columns = 0;
  };

  /// What is known of a store: nothing, or that TMA can write the output and the tile has all its columns.
  enum class Extent { any, all_columns };

  /// TMA clips a box at the output's edge, but not where a group ends.
  __device__ bool ends_inside(const Patch& patch) const { return patch.rows < kWarpRows && params_.problem.grouped(); }

  template <DType Type, bool Activated, class Accumulator>
  __device__ __forceinline__ void finish_whole_chunk(const Accumulator (&total)[kWidth / 2], const Patch& patch,
                                                     int first) {
    Values values;
    const bool rounds = Activated && params_.problem.round_before_bias;
    project<0>(values, total, patch, first, !rounds);
    if (rounds) stop_and_add_bias<false>(values, patch, first);
    if constexpr (Activated) activate<true>(values, params_.problem.activation);
    if constexpr (is_fp8(Type)) divide<Type>(values, patch);
    store<Type, Extent::all_columns>(values, patch, first);
  }

  template <class Accumulator>
  __device__ __forceinline__ void finish_any(const Accumulator (&total)[kWidth / 2], const Patch& patch) {
    const Problem& problem = params_.problem;
    const bool by_groups = kQuantizesGroups && problem.out_group_scales.present;
    float amax = 0, group_maxima[2]{};
#pragma unroll 1
    for (int first = 0; first < (by_groups ? round_up(patch.columns, kGroup) : patch.columns); first += kChunk) {
      Values values;
      project<0>(values, total, patch, first, !problem.stops_before_bias());
      if (problem.stops_before_bias()) stop_and_add_bias(values, patch, first);
      activate<true>(values, problem.activation);
      if (problem.gated()) gate(values, total, patch, first);
      const auto place = [&](int i) { return place_of(patch, first, i); };
      if (problem.addend.present) patch.header.destination.template add_addend<true>(values, place);
      if (problem.amax.present) raise_amax(amax, values, place);
      if constexpr (kQuantizesGroups) {
        if (by_groups) {
          quantize_group(values, group_maxima, patch, first);
          continue;
        }
      }
      with_output_type(problem.out.dtype, [&](auto type) {
        constexpr DType kType = decltype(type)::value;
        if (is_fp8(kType) || patch.header.destination.inverse_scale != 1) divide<kType>(values, patch);
        store<kType>(values, patch, first);
      });
    }
    if (problem.amax.present) publish_amax(problem, amax);
  }

  template <class Accumulator>
  __device__ __forceinline__ void gate(Values& values, const Accumulator (&total)[kWidth / 2], const Patch& patch,
                                       int first) const {
    Values up;
    project<kWidth / 2>(up, total, patch, first);
#pragma unroll
    for (int i = 0; i < kValues; ++i) values[i] *= up[i];
  }

  template <bool MayCopy = true>
  __device__ __forceinline__ void stop_and_add_bias(Values& values, const Patch& patch, int first) const {
    const Problem& problem = params_.problem;
    const Matrix& copy = problem.out_before_bias;
    const Place start = place_of(patch, first, 0);
    const bool copies = MayCopy && copy.present;
    char* to = copies ? copy.address(problem.batch, patch.tile.batch, start.row, start.col) : nullptr;

#pragma unroll
    for (int i = 0; i < kValues; i += 2) {
      float pair[2]{values[i], values[i + 1]};
      const auto rounded = Packet<DType::bf16, 2>::of(pair);
      if (copies)
        rounded.store(to + 2 * (i / 2 % 2 * 8 * copy.row_stride + i / 4 * 8 * copy.col_stride), copy.col_stride,
                      place_of(patch, first, i).live + place_of(patch, first, i + 1).live);
      if (!MayCopy || problem.round_before_bias) rounded.widen(pair);
      const float2 added =
          params_.shared.bias ? pair_of(patch.vectors + params_.shared.bias, first + i / 4 * 8) : float2{};
      values[i] = add_unfused(pair[0], added.x), values[i + 1] = add_unfused(pair[1], added.y);
    }
  }

  template <DType Type>
  __device__ __forceinline__ static void divide(Values& values, const Patch& patch) {
    const float inverse_scale = patch.header.destination.inverse_scale;
#pragma unroll
    for (float& value : values) value = scaled_for_output<Type>(value, inverse_scale);
  }

  __device__ __forceinline__ Place place_of(const Patch& patch, int first, int i) const {
    const int row = lane_index() / 4 + i / 2 % 2 * 8;
    const int col = first + lane_index() % 4 * 2 + i / 4 * 8 + i % 2;
    return {patch.first_row + row, patch.tile.col + col, row < patch.rows && col < patch.columns};
  }

  /// values = the sums of the chunk that starts `first` columns after `Offset`, scaled and with their bias.
  template <int Offset, class Accumulator>
  __device__ __forceinline__ void project(Values& values, const Accumulator (&total)[kWidth / 2], const Patch& patch,
                                          int first, bool biased = true) const {
    pick<Offset, 0>(values, total, first, patch.row_scales);
    const auto for_each_pair = [&](auto body) {
#pragma unroll
      for (int i = 0; i < kValues; i += 4) {
        const int column = Offset + first + 2 * i;
        body(values + i, kScales ? pair_of(patch.vectors + params_.shared.weight_scales, column) : float2{1, 1},
             column);
      }
    };
    if (params_.shared.bias && biased) {
      for_each_pair([&](float* four, float2 scale, int column) {
        const float2 bias = pair_of(patch.vectors + params_.shared.bias, column);
#pragma unroll
        for (int j = 0; j < 4; ++j) four[j] = fmaf(four[j], j % 2 ? scale.y : scale.x, j % 2 ? bias.y : bias.x);
      });
    } else if constexpr (kScales) {
      for_each_pair([](float* four, float2 scale, int) {
#pragma unroll
        for (int j = 0; j < 4; ++j) four[j] *= j % 2 ? scale.y : scale.x;
      });
    }
  }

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

  __device__ SharedAddress staging(int box) const { return staging_box(block_, warp_, box); }

  /// A group is two chunks. The first waits in the staging buffers, as it is, until the second gives their amax.
  /// `maxima` carries that of this thread's two rows from one to the other.
  __device__ __forceinline__ void quantize_group(Values& values, float (&maxima)[2], const Patch& patch, int first) {
    const Problem& problem = params_.problem;
    const bool starts = first % kGroup == 0;
    if (starts) maxima[0] = maxima[1] = 0;
#pragma unroll
    for (int i = 0; i < kValues; ++i)
      if (place_of(patch, first, i).live) maxima[i / 2 % 2] = fmaxf(maxima[i / 2 % 2], finite_magnitude(values[i]));
    const auto parked = [&](int i) -> float4& {
      return ptx::shared_pointer<float4>(staging(i / 16))[i % 16 * 8 + lane_index()];
    };
    if (starts) {
      free_boxes();
#pragma unroll
      for (int i = 0; i < kValues; i += 4) parked(i) = {values[i], values[i + 1], values[i + 2], values[i + 3]};
      return;
    }
    float inverse_scales[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float top = fmaxf(maxima[half], __shfl_xor_sync(~0U, maxima[half], 1));
      top = fmaxf(top, __shfl_xor_sync(~0U, top, 2));
      inverse_scales[half] =
          settle_group_scale(problem, top, patch.tile.batch, place_of(patch, first - kChunk, 2 * half));
    }
    Values earlier;
#pragma unroll
    for (int i = 0; i < kValues; i += 4) {
      const float4 four = parked(i);
      earlier[i] = four.x, earlier[i + 1] = four.y, earlier[i + 2] = four.z, earlier[i + 3] = four.w;
    }
    with_type_among<DType::e4m3, DType::e5m2>(problem.out.dtype, [&](auto type) {
      constexpr DType kType = decltype(type)::value;
#pragma unroll
      for (int i = 0; i < kValues; ++i) {
        earlier[i] = scaled_for_output<kType>(earlier[i], inverse_scales[i / 2 % 2]);
        values[i] = scaled_for_output<kType>(values[i], inverse_scales[i / 2 % 2]);
      }
      store<kType>(earlier, patch, first - kChunk);
      store<kType>(values, patch, first);
    });
  }

  template <DType Type, Extent Known = Extent::any>
  __device__ __forceinline__ void store(const Values& values, const Patch& patch, int first) {
    constexpr int kSize = size_of(Type), kBoxColumns = kSize == 4 ? kChunk / 2 : kChunk, kPitch = kBoxColumns * kSize;
    const int lane = lane_index();
#pragma unroll
    for (int start = 0; start < kValues; start += kBoxColumns / 2) {
      const SharedAddress box = staging(next_box_);
      next_box_ ^= 1;
      ptx::wait_for_store_reads<1>();
      __syncwarp();
#pragma unroll
      for (int i = 0; i < kBoxColumns / 2 && start + i < kValues; i += 8) {
        const float* from = values + start + i;
        if constexpr (kSize == 2) {
          const std::uint32_t pairs[4]{encode_pair<Type>(from[0], from[1]), encode_pair<Type>(from[2], from[3]),
                                       encode_pair<Type>(from[4], from[5]), encode_pair<Type>(from[6], from[7])};
          ptx::store_matrices(in_box<kPitch>(box, lane % 16, 4 * i + lane / 16 * 16), pairs);
        } else {
#pragma unroll
          for (int j = 0; j < 8; j += 2) {
            const SharedAddress to =
                in_box<kPitch>(box, lane / 4 + j % 4 * 4, (2 * i + j / 4 * 8 + lane % 4 * 2) * kSize);
            if constexpr (kSize == 4)
              *ptx::shared_pointer<float2>(to) = {from[j], from[j + 1]};
            else
              *ptx::shared_pointer<std::uint16_t>(to) = encode_pair<Type>(from[j], from[j + 1]);
          }
        }
      }
      send<Bits<Type>, kPitch, Known>(box, patch, first + 2 * start);
    }
  }

  /// TMA writes whole boxes, and whole 16-byte pieces past a ragged row's end, so other boxes take plain stores.
  template <class Element, int Pitch, Extent Known>
  __device__ __forceinline__ void send(SharedAddress box, const Patch& patch, int first) const {
    constexpr int kColumns = Pitch / sizeof(Element), kPerVector = 16 / sizeof(Element), kVectors = Pitch / 16;
    constexpr bool kAligned = Known != Extent::any;
    const int columns = min((kAligned ? kWidth : patch.columns) - first, kColumns), col = patch.tile.col + first;
    ptx::publish_to_tma();
    __syncwarp();
    if ((kAligned || params_.stores_by_tma) && columns == kColumns && !ends_inside(patch)) {
      if (ptx::elect_one()) ptx::store_box(params_.maps[kOutMap], {col, patch.first_row, patch.header.out_batch}, box);
    } else {
      const Destination& destination = patch.header.destination;
      const int rows = patch.rows;
      Element* out = reinterpret_cast<Element*>(destination.out) + patch.first_row * destination.row_stride +
                     col * destination.col_stride;
      if (kAligned || (params_.stores_by_tma && columns % kPerVector == 0)) {
        const int vector = lane_index() % kVectors;
#pragma unroll
        for (int row = lane_index() / kVectors, i = 0; i < kWarpRows * kVectors / 32; ++i, row += 32 / kVectors)
          if (row < rows && vector * kPerVector < columns)
            reinterpret_cast<uint4*>(out + row * destination.row_stride)[vector] =
                *ptx::shared_pointer<uint4>(in_box<Pitch>(box, row, 16 * vector));
      } else {
#pragma unroll 1
        for (int column = lane_index(); column < columns; column += 32)
#pragma unroll 4
          for (int row = 0; row < rows; ++row)
            out[row * destination.row_stride + column * destination.col_stride] =
                *ptx::shared_pointer<Element>(in_box<Pitch>(box, row, column * sizeof(Element)));
      }
    }
    ptx::commit_stores();  // also when empty, so that a count of groups is a count of boxes
  }

  const Block& block_;
  const Params& params_;
  int warp_, next_box_ = 0;
};

}  // namespace gemm8::detail::hopper

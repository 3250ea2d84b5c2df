// One warp's sums in a `pipelined` kernel. Weights are on mma.sync's 16-row side and tokens on its 8-column side. The
// tensor cores sum at most 128 of K before that is added to fp32, which meets every accumulation mode.
//
// A product's result takes four times as long as its issue. So the loops go over all of a warp's small tiles for each
// 16 of K, and no product waits for the one before.
#pragma once

#include "core/four_bits.h"
#include "cuda/common/nibbles.cuh"
#include "cuda/common/widen.cuh"
#include "cuda/portable/pipelined_loads.cuh"
#include "cuda/ptx/mma.cuh"

namespace gemm8::detail::portable {

/// `Weights` is int4 for both kinds of 4-bit integers.
template <Shape S, DType Tokens, DType Weights, bool Integers = false>
class WarpSums {
 public:
  static constexpr int kRowTiles = S.weight_rows / S.warps_n / 16, kTokenTiles = S.tokens / S.warps_m / 8;

  __device__ WarpSums(const PipelinedJob& job, const Tile& tile)
      : layout_(job.layout), problem_(tile.problem), scaled_(problem_.scales_vary_along_k()) {
    const int row = first_row() + (kFourBits ? lane() % 16 : lane() / 4);
    weights_ = swizzled(row, kWeightPitch, bytes_in_step(Weights) * step() + (kFourBits ? 0 : quad() * kPieceBytes));
    // Tokens past the edge are whatever the stage holds, and their sums are never stored.
    const int token = first_token(0) + (kFourBits ? lane() % 8 : lane() / 4);
    const int byte = kFourBits ? lane() / 8 * kPieceBytes : quad() * 16 * size_of(Tokens);
    tokens_ = layout_.tokens + swizzled(token, kTokenPitch, bytes_in_step(Tokens) * step() + byte);
  }

  __device__ __forceinline__ void add(SharedAddress stage) {
    if constexpr (kFourBits)
      add_four_bits(stage);
    else
      add_eight_bits(stage);
  }

  __device__ __forceinline__ void store(std::uint32_t* sums) const {
#pragma unroll
    for (int i = 0; i < kRowTiles; ++i)
#pragma unroll
      for (int j = 0; j < kTokenTiles; ++j)
#pragma unroll
        for (int part = 0; part < 4; ++part)
          sums[(step() * S.tokens + first_token(j) + 2 * quad() + part % 2) * S.sums_pitch() + own_row(i, part / 2)] =
              bits_as<std::uint32_t>(totals_[i][j][part]);
  }

 private:
  static constexpr bool kFourBits = is_four_bit(Weights);
  static constexpr int kWeightPitch = S.weight_pitch(Weights), kTokenPitch = S.stage_k() * size_of(Tokens);
  static constexpr DType kWide = Tokens == DType::bf16 ? DType::bf16 : DType::fp16;
  static constexpr bool kLarge = kTokenTiles > 2;
  using Sum = std::conditional_t<Tokens == DType::int8, int, float>;

  __device__ static int lane() { return threadIdx.x % 32; }
  __device__ static int quad() { return threadIdx.x % 4; }
  __device__ static int warp() { return threadIdx.x / 32; }
  __device__ static int step() { return S.warps_k > 1 ? warp() / (S.warps_n * S.warps_m) : 0; }
  __device__ static int first_row() { return warp() % S.warps_n * kRowTiles * 16; }
  __device__ static int own_row(int tile, int bottom) { return first_row() + 16 * tile + 8 * bottom + lane() / 4; }
  __device__ static int first_token(int tile) { return (warp() / S.warps_n % S.warps_m * kTokenTiles + tile) * 8; }
  __device__ static constexpr int bytes_in_step(DType type) { return format_of(type).bytes_of(kGroup); }
  /// Some bytes further along a row. Only those within a line are swizzled.
  __device__ static int further(int place, int bytes) { return (place ^ bytes % kLineBytes) + (bytes & -kLineBytes); }

  /// In each half of a step, a lane has 16 neighbouring values of each row. They stand for other values of K than the
  /// tensor cores expect, but both operands agree, so the sum is the same.
  __device__ __forceinline__ void add_eight_bits(SharedAddress stage) {
    Sum fresh[kRowTiles][kTokenTiles][4]{};
#pragma unroll(kLarge ? 1 : 2)  // or the compiler reads so far ahead that it runs out of registers
    for (int half = 0; half < 2; ++half) {
      uint4 weights[2 * kRowTiles];
      read_rows<kWeightPitch>(weights, stage + further(weights_, half * kGroup / 2));
#pragma unroll
      for (int piece = 0; piece < size_of(Tokens); ++piece) {
        uint4 tokens[kTokenTiles];
        read_rows<kTokenPitch>(tokens,
                               stage + further(tokens_, half * bytes_in_step(Tokens) / 2 + piece * kPieceBytes));
        constexpr int kProducts = Tokens == DType::e4m3 ? 4 : 2;
#pragma unroll
        for (int product = 0; product < kProducts; ++product) {
          std::uint32_t rows[kRowTiles][4];
#pragma unroll
          for (int i = 0; i < 2 * kRowTiles; ++i) {
            const uint2 pair = operand<Weights>(weights[i], piece * kProducts + product);
            rows[i / 2][i % 2] = pair.x, rows[i / 2][2 + i % 2] = pair.y;
          }
#pragma unroll
          for (int j = 0; j < kTokenTiles; ++j) {
            if constexpr (Integers)
              multiply(totals_, rows, j, operand<Tokens>(tokens[j], product));
            else
              multiply(fresh, rows, j, operand<Tokens>(tokens[j], product));
          }
        }
      }
    }
    if constexpr (!Integers) {
      if (!scaled_) return promote(fresh, [](int, int, int) { return 1.F; });
      const float* scales = ptx::shared_pointer<float>(stage + layout_.scales) + step() * (S.weight_rows + S.tokens);
      const float* token_scales = scales + S.weight_rows + first_token(0) + 2 * quad();
      promote(fresh,
              [&](int i, int j, int part) { return scales[own_row(i, part / 2)] * token_scales[8 * j + part % 2]; });
    }
  }

  /// A lane's piece of every eighth row.
  template <int Pitch, int Count>
  __device__ __forceinline__ static void read_rows(uint4 (&pieces)[Count], SharedAddress first) {
#pragma unroll
    for (int i = 0; i < Count; ++i) pieces[i] = ptx::shared_pointer<uint4>(first)[i * 8 * Pitch / kPieceBytes];
  }

  /// What one product takes of a piece.
  template <DType Type>
  __device__ __forceinline__ static uint2 operand(uint4 piece, int product) {
    const std::uint32_t words[]{piece.x, piece.y, piece.z, piece.w};
    if constexpr (size_of(Type) == 2 || Tokens == DType::int8)
      return {words[2 * product], words[2 * product + 1]};
    else
      return widen_word<Type, kWide>(words[product]);
  }

  __device__ __forceinline__ static void multiply(Sum (&sums)[kRowTiles][kTokenTiles][4],
                                                  const std::uint32_t (&rows)[kRowTiles][4], int j, uint2 tokens) {
#pragma unroll
    for (int i = 0; i < kRowTiles; ++i) {
      if constexpr (Tokens == DType::int8)
        ptx::mma(sums[i][j], rows[i], {tokens.x, tokens.y});
      else
        ptx::mma<kWide>(sums[i][j], rows[i], {tokens.x, tokens.y});
    }
  }

  /// Adds the sums, each times `factor(row tile, token tile, part)`, to the totals, and clears them.
  template <class Factor>
  __device__ __forceinline__ void promote(Sum (&sums)[kRowTiles][kTokenTiles][4], Factor&& factor) {
#pragma unroll
    for (int j = 0; j < kTokenTiles; ++j)
#pragma unroll
      for (int i = 0; i < kRowTiles; ++i)
#pragma unroll
        for (int part = 0; part < 4; ++part) {
          totals_[i][j][part] = fmaf(sums[i][j][part], factor(i, j, part), totals_[i][j][part]);
          sums[i][j][part] = 0;
        }
  }

  /// Weights are widened without their scales, which multiply the sums where a group or the step ends.
  __device__ __forceinline__ void add_four_bits(SharedAddress stage) {
    const GroupScales& groups = problem_.groups[0];
    const int within_span = (1 << min(groups.shift, kGroupShift)) - 1;
    Sum fresh[kRowTiles][kTokenTiles][4]{};
#pragma unroll(kLarge ? 1 : 2)
    for (int k = 0; k < kGroup; k += kChunkCodes) {
      const auto among_groups = [&](int half, int i, int bottom) {
        return ((step() * kGroup + k + half * kHalfChunk) >> groups.shift) * S.weight_rows + own_row(i, bottom);
      };
      std::uint32_t rows[2][kRowTiles][4], tokens[kTokenTiles][4];
#pragma unroll
      for (int i = 0; i < kRowTiles; ++i) {
        std::uint32_t words[2], pairs[4];
        ptx::load_matrices(stage + further(weights_, k / 2) + 16 * i * kWeightPitch, words, false);
#pragma unroll
        for (int bottom = 0; bottom < 2; ++bottom) {
          if constexpr (Weights == DType::e2m1) {
            widen_e2m1<Tokens>(words[bottom], pairs);
          } else {
            const auto* zeros = ptx::shared_pointer<std::uint8_t>(stage + layout_.zeros);
            const std::uint32_t zero = groups.zeros.present ? zeros[among_groups(0, i, bottom)] : kSymmetricZero;
            widen_integers<Tokens>(words[bottom], zero * kBothHalves, pairs);
          }
#pragma unroll
          for (int pair = 0; pair < 4; ++pair) rows[pair / 2][i][pair % 2 * 2 + bottom] = pairs[pair];
        }
      }
#pragma unroll
      for (int j = 0; j < kTokenTiles; ++j)
        ptx::load_matrices(stage + further(tokens_, k * size_of(Tokens)) + 8 * j * kTokenPitch, tokens[j]);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
#pragma unroll
        for (int j = 0; j < kTokenTiles; ++j)
          multiply(fresh, rows[half], j, {tokens[j][2 * half], tokens[j][2 * half + 1]});
        // Only NVFP4 has a group that ends within a chunk.
        if ((half == 0 && Weights != DType::e2m1) || ((k + (half + 1) * kHalfChunk) & within_span) != 0) continue;
        float scales[kRowTiles][2];
#pragma unroll
        for (int i = 0; i < 2 * kRowTiles; ++i)
          scales[i / 2][i % 2] = scale_at(stage + layout_.scales, among_groups(half, i / 2, i % 2));
        promote(fresh, [&](int i, int, int part) { return scales[i][part / 2]; });
      }
    }
  }

  /// It selects among the types of scale, since a branch would keep the loads apart from the products.
  __device__ __forceinline__ float scale_at(SharedAddress scales, int index) const {
    const DType type = problem_.groups[0].scales.dtype;
    if constexpr (Weights == DType::e2m1) {
      const std::uint8_t byte = ptx::shared_pointer<std::uint8_t>(scales)[index];
      return type == DType::e8m0 ? decode<DType::e8m0>(byte)
                                 : decode<DType::fp16>(widen_pair<DType::e4m3, DType::fp16>(byte));
    } else {
      const bool whole = type == DType::fp32;
      const std::uint32_t word = ptx::shared_pointer<std::uint32_t>(scales)[whole ? index : index / 2];
      const std::uint32_t top = __byte_perm(word, 0, whole ? 0x3210 : lane() / 4 % 2 ? 0x3244 : 0x1044);
      return type == DType::fp16 ? decode<DType::fp16>(top >> 16) : bits_as<float>(top);
    }
  }

  const StageLayout& layout_;
  const Problem& problem_;
  bool scaled_;
  int weights_, tokens_;  // this lane's places in a stage
  std::conditional_t<Integers, int, float> totals_[kRowTiles][kTokenTiles][4]{};
};

}  // namespace gemm8::detail::portable

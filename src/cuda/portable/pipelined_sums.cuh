// One warp's sums in a `pipelined` kernel. Weights are on mma.sync's 16-row side and tokens on its 8-column side. The
// tensor cores sum at most 64 of K before that is added to fp32, which meets every accumulation mode.
#pragma once

#include "core/four_bits.h"
#include "cuda/nibbles.cuh"
#include "cuda/portable/pipelined_loads.cuh"
#include "cuda/ptx/mma.cuh"
#include "cuda/widen.cuh"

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
  __device__ static uint4 piece_at(SharedAddress address) { return *ptx::shared_pointer<uint4>(address); }

  /// In each half of a step, a lane has 16 neighbouring values of each row. They stand for other values of K than the
  /// tensor cores expect, but both operands agree, so the sum is the same.
  __device__ __forceinline__ void add_eight_bits(SharedAddress stage) {
    float weight_scales[kRowTiles][2];
    const float* scales = ptx::shared_pointer<float>(stage + layout_.scales) + step() * (S.weight_rows + S.tokens);
    const auto* token_scales = reinterpret_cast<const float2*>(scales + S.weight_rows + first_token(0)) + quad();
#pragma unroll
    for (int i = 0; i < 2 * kRowTiles; ++i) weight_scales[i / 2][i % 2] = scaled_ ? scales[own_row(i / 2, i % 2)] : 1;

#pragma unroll(kTokenTiles > 2 ? 1 : 2)  // or the compiler reads so far ahead that it runs out of registers
    for (int half = 0; half < 2; ++half) {
      constexpr int kProducts = Tokens == DType::int8 ? 2 : 4;
      std::uint32_t weights[kRowTiles][kProducts][4];
#pragma unroll
      for (int i = 0; i < 2 * kRowTiles; ++i) {
        std::uint32_t words[2 * kProducts];
        read<Weights>(words, stage + 8 * i * kWeightPitch, weights_, half);
#pragma unroll
        for (int word = 0; word < 2 * kProducts; ++word) weights[i / 2][word / 2][word % 2 * 2 + i % 2] = words[word];
      }
#pragma unroll
      for (int j = 0; j < kTokenTiles; ++j) {
        std::uint32_t tokens[2 * kProducts];
        read<Tokens>(tokens, stage + 8 * j * kTokenPitch, tokens_, half);
        const float2 token_scale = scaled_ ? token_scales[4 * j] : float2{1, 1};
#pragma unroll
        for (int i = 0; i < kRowTiles; ++i) {
          using Sum = std::conditional_t<Tokens == DType::int8, int, float>;
          Sum sums[4]{};
#pragma unroll
          for (int product = 0; product < kProducts; ++product) {
            const std::uint32_t (&pair)[2] = {tokens[2 * product], tokens[2 * product + 1]};
            if constexpr (Integers)
              ptx::mma(totals_[i][j], weights[i][product], pair);
            else if constexpr (Tokens == DType::int8)
              ptx::mma(sums, weights[i][product], pair);
            else
              ptx::mma<kWide>(sums, weights[i][product], pair);
          }
          if constexpr (!Integers) {
#pragma unroll
            for (int part = 0; part < 4; ++part)
              totals_[i][j][part] =
                  fmaf(sums[part], weight_scales[i][part / 2] * (part % 2 ? token_scale.y : token_scale.x),
                       totals_[i][j][part]);
          }
        }
      }
    }
  }

  /// A lane's 16 values of one row, as the tensor cores take them.
  template <DType Type, int Words>
  __device__ __forceinline__ static void read(std::uint32_t (&words)[Words], SharedAddress rows, int place, int half) {
#pragma unroll
    for (int i = 0; i < size_of(Type); ++i) {
      const uint4 piece = piece_at(rows + further(place, half * bytes_in_step(Type) / 2 + i * kPieceBytes));
      const std::uint32_t stored[]{piece.x, piece.y, piece.z, piece.w};
#pragma unroll
      for (int word = 0; word < 4; ++word) {
        if constexpr (Words == 4 * size_of(Type)) {
          words[4 * i + word] = stored[word];
        } else {
          const uint2 wide = widen_word<Type, kWide>(stored[word]);
          words[2 * word] = wide.x, words[2 * word + 1] = wide.y;
        }
      }
    }
  }

  /// Weights are widened without their scales, which multiply the sum of each chunk, or for e2m1 of each half of one.
  __device__ __forceinline__ void add_four_bits(SharedAddress stage) {
    constexpr int kSpans = Weights == DType::e2m1 ? 2 : 1;
    const GroupScales& groups = problem_.groups[0];
#pragma unroll(kTokenTiles > 2 ? 1 : 2)
    for (int chunk = 0; chunk < kGroup / kChunkCodes; ++chunk) {
      const auto among_groups = [&](int span, int i, int bottom) {
        return ((step() * kGroup + chunk * kChunkCodes + span * kHalfChunk) >> groups.shift) * S.weight_rows +
               own_row(i, bottom);
      };
      std::uint32_t weights[kRowTiles][2][4];
      float scales[kRowTiles][kSpans][2];
#pragma unroll
      for (int i = 0; i < kRowTiles; ++i) {
        std::uint32_t words[2], pairs[4];
        ptx::load_matrices(stage + 16 * i * kWeightPitch + further(weights_, chunk * kChunkBytes), words, false);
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
          for (int pair = 0; pair < 4; ++pair) weights[i][pair / 2][pair % 2 * 2 + bottom] = pairs[pair];
#pragma unroll
          for (int span = 0; span < kSpans; ++span)
            scales[i][span][bottom] = scale_at(stage + layout_.scales, among_groups(span, i, bottom));
        }
      }
#pragma unroll
      for (int j = 0; j < kTokenTiles; ++j) {
        std::uint32_t tokens[4];
        ptx::load_matrices(stage + 8 * j * kTokenPitch + further(tokens_, chunk * kChunkCodes * size_of(Tokens)),
                           tokens);
#pragma unroll
        for (int i = 0; i < kRowTiles * kSpans; ++i) {
          float sums[4]{};
#pragma unroll
          for (int half = i % kSpans; half < 2; half += kSpans)
            ptx::mma<Tokens>(sums, weights[i / kSpans][half], {tokens[2 * half], tokens[2 * half + 1]});
#pragma unroll
          for (int part = 0; part < 4; ++part)
            totals_[i / kSpans][j][part] =
                fmaf(sums[part], scales[i / kSpans][i % kSpans][part / 2], totals_[i / kSpans][j][part]);
        }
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

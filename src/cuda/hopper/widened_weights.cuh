// Weights that pass through registers on their way to the tensor cores, and are widened there to the tokens' type. Each
// class here reads one kind. The main loop asks it for a *piece* of K at a time, and adds a sum to fp32 after each
// *span*, which is the longest stretch with one scale. Widening is exact, so no weight is rounded a second time.
#pragma once

#include "core/four_bits.h"
#include "cuda/common/nibbles.cuh"
#include "cuda/common/widen.cuh"
#include "cuda/hopper/fragments.cuh"
#include "cuda/ptx/dependent_launch.cuh"

namespace gemm8::detail::hopper {

/// Where a part of the tile lies in a stage.
struct StagePart {
  int slot, part;
};

template <class V>
class EightBitWeights {
  static constexpr Variant kVariant = V::variant();

 public:
  /// With longer pieces, a chained loop would wait for the next stage before it has freed the last.
  static constexpr int kPiece = 32, kSpan = 128, kPairs = kPiece / 4;
  struct Stored {
    std::uint32_t pairs[kPairs];
  };

  __device__ explicit EightBitWeights(const Block& block)
      : block_(block), start_(top_row<V>() * kRowBytes + top_row<V>() % 8 * 16 + lane_index() % 4 * 2) {}

  /// wgmma wants two neighbours along K in each register, and the next two from another lane, so the loads are of two
  /// bytes.
  __device__ __forceinline__ Stored read(StagePart at, int piece) const {
    const SharedAddress rows = block_.stage(at.slot) + at.part * kVariant.rows() * kRowBytes;
    Stored stored;
#pragma unroll
    for (int i = 0; i < kPairs; ++i) {
      const SharedAddress address = rows + (start_ ^ (piece * kPiece + i / 4 * 16)) +  // swizzled
                                    i % 2 * kVariant.rows_to_bottom() * kRowBytes + i / 2 % 2 * 8;
      stored.pairs[i] = *ptx::shared_pointer<std::uint16_t>(address);
    }
    return stored;
  }

  __device__ __forceinline__ static void widen(std::uint32_t (&pairs)[kPairs], const Stored& stored) {
#pragma unroll
    for (int i = 0; i < kPairs; ++i) pairs[i] = widen_pair<kVariant.b, kVariant.a>(stored.pairs[i]);
  }

 private:
  const Block& block_;
  int start_;
};

template <class V, Codes Kind>
class FourBitWeights {
  static constexpr Variant kVariant = V::variant();
  static constexpr DType kTokens = kVariant.a;
  static constexpr int kPitch = kVariant.weight_row_bytes(), kBottom = kVariant.rows_to_bottom();
  static constexpr bool kIntegers = Kind <= Codes::short_integers;
  /// An e2m1 value has two significant bits, so its product with an 8-bit scale is exact in 16 bits, and needs no
  /// promotion of its own. fp16 lacks the range for e8m0.
  static constexpr bool kFolds = Kind == Codes::nvfp4 || (Kind == Codes::mxfp4 && kTokens == DType::bf16);
  static constexpr int kRun = kVariant.step_k() / runs_in_step(Kind);  // elements that share a scale in a stage
  /// Longer pieces wait for the tensor cores less often, but the sums of many tokens leave no registers for them.
  static constexpr int kLongestPiece = kVariant.turned() && kVariant.tile_m >= 128 && kTokens != DType::e4m3 ? 32 : 64;

 public:
  static constexpr int kSpan = kFolds ? kVariant.step_k() : kRun,
                       kPiece = kSpan < kLongestPiece ? kSpan : kLongestPiece;
  static constexpr int kChunks = kPiece / kChunkCodes, kTerms = kFolds ? kPiece / kRun : 1;
  struct Stored {
    std::uint32_t words[4 * kChunks];
    std::uint32_t terms[2][kTerms];  // of the top row and the bottom one: a zero point, or the scales to fold in
  };
  using Registers = std::uint32_t[kPiece * size_of(kTokens) / 8];

  __device__ explicit FourBitWeights(const Block& block) : block_(block), groups_(block.params.groups) {
    const int lane = lane_index();
    // ldmatrix takes a row's address from each lane, and hands out its four words. For FP8 a lane needs two of them.
    const int row =
        kTokens == DType::e4m3 ? top_row<V>() : top_row<V>(threadIdx.x / 32, lane % 8) + lane / 8 % 2 * kBottom;
    const int byte = kTokens == DType::e4m3 ? lane % 2 * 8 : kPiece > kChunkCodes ? lane / 16 * kChunkBytes : 0;
    codes_ = row * kPitch + (byte ^ row / 2 % 4 * kChunkBytes);  // TMA's swizzle for rows of 64 bytes
    scales_ = kIntegers ? top_row<V>() * groups_.scale_bytes & ~3 : top_row<V>();
    selector_ = groups_.scale_bytes == 4 ? 0x3210 : top_row<V>() % 2 ? 0x3244 : 0x1044;
    // Without zero points it reads a byte of the scales and ignores it, which is cheaper than a branch among wgmmas.
    constexpr std::uint32_t kEach = kTokens == DType::e4m3 ? kAllBytes : kBothHalves;
    zeros_ = groups_.zeros + top_row<V>();
    zero_factor_ = groups_.zeros ? kEach : 0, zero_ = groups_.zeros ? 0 : kSymmetricZero * kEach;
    ptx::settle_words(codes_, scales_, selector_, zeros_, zero_factor_, zero_);
  }

  __device__ __forceinline__ Stored read(StagePart at, int piece) const {
    const SharedAddress rows = block_.stage(at.slot) + at.part * kVariant.rows() * kPitch;
    const auto chunk_at = [&](int chunk) { return rows + (codes_ ^ (piece * kChunks + chunk) * kChunkBytes); };
    const int run = piece * kPiece / kRun;
    Stored stored;
    if constexpr (kTokens == DType::e4m3) {
#pragma unroll
      for (int i = 0; i < 2 * kChunks; ++i) {
        const uint2 words = *ptx::shared_pointer<uint2>(chunk_at(i / 2) + i % 2 * kBottom * kPitch);
        stored.words[2 * i] = words.x, stored.words[2 * i + 1] = words.y;
      }
    } else {
      ptx::load_matrices(chunk_at(0), stored.words, kChunks > 1);
    }
#pragma unroll
    for (int i = 0; i < 2 * kTerms; ++i)
      stored.terms[i % 2][i / 2] = kIntegers ? byte_at(zeros_, at, run, i % 2)
                                   : kFolds  ? byte_at(scales_, at, run + i / 2, i % 2)
                                             : 0;
    return stored;
  }

  __device__ __forceinline__ void widen(Registers& registers, const Stored& stored) const {
    const std::uint32_t zeros[]{stored.terms[0][0] * zero_factor_ + zero_, stored.terms[1][0] * zero_factor_ + zero_};
#pragma unroll
    for (int i = 0; i < 2 * kChunks; ++i) {
      if constexpr (kTokens == DType::e4m3) {
        // Lane t of a quad needs elements 4t to 4t + 3 of each 16. They are one nibble of every other byte of these.
#pragma unroll
        for (int half = 0; half < 2; ++half)
          registers[i / 2 * 4 + 2 * half + i % 2] =
              integers_to_e4m3(__byte_perm(stored.words[2 * i], stored.words[2 * i + 1], half ? 0x7531 : 0x6420) >>
                                   (lane_index() & 2) * 2,
                               zeros[i % 2]);
      } else {
        std::uint32_t pairs[4];
        if constexpr (kIntegers)
          widen_integers<kTokens>(stored.words[i], zeros[i % 2], pairs);
        else
          widen_e2m1<kTokens>(stored.words[i], pairs);
        if constexpr (kFolds) fold_scales(pairs, stored.terms[i % 2] + i / 2 * kChunkCodes / kRun);
#pragma unroll
        for (int pair = 0; pair < 4; ++pair) registers[i / 2 * 8 + 2 * pair + i % 2] = pairs[pair];
      }
    }
  }

  /// What a span's sums are multiplied by, for the top row or the bottom one.
  __device__ __forceinline__ float scale(StagePart at, int span, int bottom) const {
    if constexpr (kFolds) return 1;
    if constexpr (!kIntegers) return decode<DType::e8m0>(byte_at(scales_, at, span, bottom));
    const SharedAddress word = block_.step_scales(at.slot) + place_of(at, span, bottom) * groups_.scale_bytes + scales_;
    const std::uint32_t bits = __byte_perm(*ptx::shared_pointer<std::uint32_t>(word), 0, selector_);
    const float scale = groups_.scales_are_fp16 ? decode<DType::fp16>(bits >> 16) : bits_as<float>(bits);
    return kTokens == DType::e4m3 ? scale / kE4m3Unit : scale;
  }

 private:
  /// Among a stage's scales or zero points, from the first of this thread's.
  __device__ static constexpr int place_of(StagePart at, int run, int bottom) {
    return run * kVariant.tile_n + at.part * kVariant.rows() + kBottom * bottom;
  }
  __device__ __forceinline__ std::uint32_t byte_at(int first, StagePart at, int run, int bottom) const {
    return *ptx::shared_pointer<std::uint8_t>(block_.step_scales(at.slot) + first + place_of(at, run, bottom));
  }

  __device__ __forceinline__ static void fold_scales(std::uint32_t (&pairs)[4], const std::uint32_t* bytes) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const std::uint32_t byte = bytes[half * kHalfChunk / kRun];
      const std::uint32_t scales = Kind == Codes::nvfp4
                                       ? widen_pair<DType::e4m3, kTokens>(byte * 0x0101)
                                       : __byte_perm(bits_as<std::uint32_t>(decode<DType::e8m0>(byte)), 0, 0x3232);
#pragma unroll
      for (int i = 2 * half; i < 2 * half + 2; ++i) pairs[i] = multiply_pairs<kTokens>(pairs[i], scales);
    }
  }

  const Block& block_;
  const GroupLayout& groups_;
  std::uint32_t zero_factor_, zero_;
  int codes_, scales_, zeros_;  // this thread's places in a stage and among its scales
  int selector_;                // of the bytes that put its scale at the top of a word
};

}  // namespace gemm8::detail::hopper

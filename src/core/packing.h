// Rounding a group of a weight to 4 bits, with the same bits on the CPU and the GPU.
#pragma once

#include "core/four_bits.h"

namespace gemm8::detail {

/// NVFP4's number for a matrix, under which its largest group has e4m3's largest scale.
GEMM8_INLINE float matrix_scale_for(float amax) {
  return fmaxf(amax, kSmallestAmax) / (format_of(DType::e4m3).largest * format_of(DType::e2m1).largest);
}

/// Elements past the row's end are zeros.
GEMM8_INLINE void load_half_chunk(const Packing& packing, unsigned index, int row, std::int64_t first_k,
                                  float (&values)[kHalfChunk]) {
  with_unquantized_type(packing.x.dtype, [&](auto type) {
    Packet<decltype(type)::value, kHalfChunk>::load(packing.x.address(packing.batch, index, row, first_k),
                                                    packing.x.col_stride, static_cast<int>(packing.k - first_k))
        .widen(values);
  });
}

/// The work on one group of one row. `Float` says whether the codes are e2m1.
template <bool Float>
class GroupPacker {
 public:
  GEMM8_INLINE GroupPacker(const Packing& packing, unsigned index, int row, int group, float matrix_scale)
      : packing_(packing),
        index_(index),
        row_(row),
        group_(group),
        matrix_scale_(matrix_scale),
        begin_(std::int64_t{group} << packing.groups.shift),
        end_(group + 1 < packing.groups.count(packing.k) ? std::int64_t{group + 1} << packing.groups.shift
                                                         : round_up<std::int64_t>(packing.k, kChunkCodes)) {}

  GEMM8_INLINE void pack() const {
    constexpr int kTrials = 12;
    constexpr float kStride = 1.F / 32;
    const Range range = find_range();
    Levels best = levels_for(range, 1);
    float least = packing_.searches ? error_of(best, best.inverse) : 0;
    const float unit = best.inverse;
    for (int trial = 1; trial < kTrials && least > 0; ++trial) {
      const Levels levels = levels_for(range, 1 - kStride * static_cast<float>(trial));
      if (const float error = error_of(levels, unit); error < least) least = error, best = levels;
    }
    write(best);
  }

 private:
  struct Range {
    float low, high;  // with 0 between them. Both are NaN if a value is not finite.
  };
  /// The values that the group's codes can stand for.
  struct Levels {
    std::uint32_t scale_bits;
    float step, inverse, zero;
  };

  /// The GPU would fuse a plain product with the sum that follows it, and so round differently.
  GEMM8_INLINE static float times(float a, float b) {
#ifdef __CUDA_ARCH__
    return __fmul_rn(a, b);
#else
    return a * b;
#endif
  }
  GEMM8_INLINE static float clamp(float value, float low, float high) {
    value = value > low ? value : low;
    return value < high ? value : high;
  }
  /// To the nearest multiple of what the last bit of `rounder` is worth, with ties to even.
  GEMM8_INLINE static float rounded(float value, float rounder = 0x1.8p23F) { return value + rounder - rounder; }

  /// The nearest value that a code has before its scale.
  GEMM8_INLINE static float nearest(float value, const Levels& levels) {
    const float scaled = times(value, levels.inverse);
    if constexpr (Float) {
      const float magnitude = clamp(fabsf(scaled), 0, 6);
      return copysignf(rounded(magnitude, magnitude < 2 ? 0x1.8p22F : magnitude < 4 ? 0x1.8p23F : 0x1.8p24F), value);
    } else {
      return rounded(clamp(scaled, -levels.zero, 15 - levels.zero));
    }
  }

  GEMM8_INLINE static int code_of(float level, const Levels& levels) {
    if constexpr (Float) {
      const float magnitude = fabsf(level);
      return static_cast<int>(magnitude < 2 ? 2 * magnitude : magnitude < 6 ? magnitude + 2 : 7) + (level < 0 ? 8 : 0);
    } else {
      return static_cast<int>(level + levels.zero);
    }
  }

  GEMM8_INLINE Range find_range() const {
    Range range{0, 0};
    bool finite = true;
    for (std::int64_t k = begin_; k < end_; k += kHalfChunk) {
      float values[kHalfChunk];
      load_half_chunk(packing_, index_, row_, k, values);
      GEMM8_UNROLL
      for (const float value : values) {
        range = {value < range.low ? value : range.low, value > range.high ? value : range.high};
        finite &= fabsf(value) < INFINITY;
      }
    }
    return finite ? range : Range{NAN, NAN};
  }

  /// Levels that span `share` of the range. The scale is rounded first, so that the codes make up for that.
  GEMM8_INLINE Levels levels_for(Range range, float share) const {
    const bool shifted = packing_.out.dtype == DType::uint4;
    const float above = range.high / (Float ? 6.F : shifted ? 15.F : 7.F);
    const float below = -range.low / (Float ? 6.F : shifted ? 15.F : 8.F);
    const float wanted = fabsf(times(shifted ? above + below : above > below ? above : below, share) / matrix_scale_);
    Levels levels{0, 0, 0, kSymmetricZero};
    with_group_scale_type(packing_.groups.scales.dtype, [&](auto type) {
      constexpr DType kType = decltype(type)::value;
      if constexpr (kType == DType::e8m0) {  // rounded up, so that only a narrower share clips
        const std::uint32_t exponent = (bits_as<std::uint32_t>(wanted) + 0x7FFFFF) >> 23;
        levels.scale_bits = exponent > 255 ? 255 : exponent < 1 ? 1 : exponent;
      } else {
        levels.scale_bits = encode<kType>(wanted);
      }
      levels.step = times(decode<kType>(static_cast<Bits<kType>>(levels.scale_bits)), matrix_scale_);
    });
    levels.inverse = levels.step >= 0x1p-126F ? 1 / levels.step : 0;
    if (shifted) levels.zero = rounded(clamp(times(times(-range.low, share), levels.inverse), 0, 15));
    return levels;
  }

  /// The sum of squared errors, each times `unit`, which keeps them within fp32's range.
  GEMM8_INLINE float error_of(const Levels& levels, float unit) const {
    float sums[kHalfChunk]{};
    for (std::int64_t k = begin_; k < end_; k += kHalfChunk) {
      float values[kHalfChunk];
      load_half_chunk(packing_, index_, row_, k, values);
      GEMM8_UNROLL
      for (int i = 0; i < kHalfChunk; ++i) {
        const float error = times(times(nearest(values[i], levels), levels.step) - values[i], unit);
        sums[i] += times(error, error);
      }
    }
    float total = 0;
    GEMM8_UNROLL
    for (const float sum : sums) total += sum;
    return total;
  }

  GEMM8_INLINE void write(const Levels& levels) const {
    const GroupScales& groups = packing_.groups;
    with_group_scale_type(groups.scales.dtype, [&](auto type) {
      using Stored = Bits<decltype(type)::value>;
      *reinterpret_cast<Stored*>(groups.scales.address(packing_.batch, index_, row_, group_)) =
          static_cast<Stored>(levels.scale_bits);
    });
    if (groups.zeros.present)
      *groups.zeros.address(packing_.batch, index_, row_, group_) = static_cast<char>(levels.zero);
    for (std::int64_t k = begin_; k < end_; k += kHalfChunk) {
      float values[kHalfChunk];
      load_half_chunk(packing_, index_, row_, k, values);
      int codes[kHalfChunk];
      GEMM8_UNROLL
      for (int i = 0; i < kHalfChunk; ++i) codes[i] = code_of(nearest(values[i], levels), levels);
      std::uint8_t* bytes = half_chunk(packing_.out, packing_.batch, index_, row_, k);
      GEMM8_UNROLL
      for (int i = 0; i < 8; ++i) bytes[byte_in_chunk(i)] = static_cast<std::uint8_t>(codes[i] | codes[i + 8] << 4);
    }
  }

  const Packing& packing_;
  unsigned index_;
  int row_, group_;
  float matrix_scale_;
  std::int64_t begin_, end_;  // the last group also fills the row's padding
};

/// `matrix_scale` is 1 for every format but NVFP4.
GEMM8_INLINE void pack_group(const Packing& packing, unsigned index, int row, int group, float matrix_scale) {
  if (packing.out.dtype == DType::e2m1)
    GroupPacker<true>(packing, index, row, group, matrix_scale).pack();
  else
    GroupPacker<false>(packing, index, row, group, matrix_scale).pack();
}

}  // namespace gemm8::detail

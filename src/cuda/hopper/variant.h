// What is fixed when a Hopper kernel is compiled.
#pragma once

#include "core/problem.h"

namespace gemm8::detail::hopper {

constexpr int kRowBytes = 128;  // of a row in shared memory: the span of the swizzle
constexpr int kWarpgroup = 128, kWgmmaRows = 64;
constexpr int kStrip = 64;  // 16-bit columns of a row-major weight in the span of the swizzle

enum class Family : std::uint8_t {
  wide,    // tokens on wgmma's 64-row side, and weights on the side whose width is free
  skinny,  // the other way round, so that few tokens waste nothing and weights can be widened in registers
  turned,  // that way round too, so that tokens come in steps of 8, but with `wide`'s clusters and stores
};

/// What 4-bit weights hold. One kernel has a main loop for each that its tokens' type can meet.
enum class Codes : std::uint8_t {
  integers,        // with one scale for a whole step
  short_integers,  // in groups of 32 or 64
  mxfp4,
  nvfp4,
};

/// The scales that a stage has for each weight row. A group of 64 has its scale twice.
GEMM8_INLINE constexpr int runs_in_step(Codes codes) {
  return codes == Codes::integers ? 1 : codes == Codes::nvfp4 ? 8 : 4;
}

inline Codes codes_of(const Problem& problem) {
  const GroupScales& groups = problem.groups[0];
  if (problem.weights[0].b.dtype == DType::e2m1)
    return groups.scales.dtype == DType::e8m0 ? Codes::mxfp4 : Codes::nvfp4;
  return groups.shift >= 7 ? Codes::integers : Codes::short_integers;
}

/// How the main loop sums over K.
enum class Sum : std::uint8_t {
  chained,       // in the tensor cores' own accumulator
  promoted,      // each step's sum is added to fp32
  block_scaled,  // the same, times a scale for each token and one for each 128 weight rows
  group_scaled,  // the same, times a scale for each token and each weight row
};

struct Variant {
  Family family;
  DType a, b;          // int4 stands for every 4-bit type
  int tile_m, tile_n;  // tokens and weight rows; `skinny` may use fewer weight rows
  Sum sum;
  bool row_major = false;  // whether the weights lie as [K, N], in strips of kStrip columns

  GEMM8_INLINE constexpr bool skinny() const { return family == Family::skinny; }
  GEMM8_INLINE constexpr bool wide() const { return family == Family::wide; }
  GEMM8_INLINE constexpr bool turned() const { return family == Family::turned; }
  GEMM8_INLINE constexpr bool four_bits() const { return is_four_bit(b); }
  /// Whether the weights are converted to the tokens' type in registers.
  GEMM8_INLINE constexpr bool widens() const { return format_of(a).bits > format_of(b).bits; }
  GEMM8_INLINE constexpr bool scales_steps() const { return sum >= Sum::block_scaled; }
  /// The output type that epilogues have a shortcut for.
  GEMM8_INLINE constexpr DType usual_output() const { return a == DType::fp16 ? a : DType::bf16; }
  /// Elements of K in a step.
  GEMM8_INLINE constexpr int step_k() const { return format_of(four_bits() ? DType::int8 : b).elements_in(kRowBytes); }
  GEMM8_INLINE constexpr int weight_row_bytes() const { return static_cast<int>(format_of(b).bytes_of(step_k())); }
  /// A step of 16-bit tokens that meet narrower weights is two rows in shared memory, which come as two boxes.
  GEMM8_INLINE constexpr int token_boxes() const { return step_k() * size_of(a) / kRowBytes; }
  /// Whether a producer adds scales to every stage.
  GEMM8_INLINE constexpr bool stages_scales() const { return scales_steps() || four_bits(); }
  /// Steps that share a scale, where scales vary along K.
  GEMM8_INLINE constexpr int steps_per_group() const { return format_of(b).group / step_k(); }
  /// A `turned` tile of 256 weight rows is two parts of 128, which the same threads multiply in turn.
  GEMM8_INLINE constexpr int row_parts() const { return turned() && tile_n > 2 * kWgmmaRows ? 2 : 1; }
  /// A thread's *bottom* weight row is usually eight after its top one. Weights that pass through registers can come
  /// from any rows, so here it is in the tile's other half. A gate and its up projection then meet in one thread.
  GEMM8_INLINE constexpr bool pairs_halves() const {
    return turned() && widens() && !scales_steps() && tile_n == 2 * kWgmmaRows;
  }
  GEMM8_INLINE constexpr int rows_to_bottom() const { return pairs_halves() ? kWgmmaRows : 8; }
  /// The tile as the threads hold it: wgmma's rows, and the columns of all the parts side by side.
  GEMM8_INLINE constexpr int rows() const { return wide() ? tile_m : tile_n / row_parts(); }
  GEMM8_INLINE constexpr int columns() const { return wide() ? tile_n : tile_m * row_parts(); }
  GEMM8_INLINE constexpr int consumer_threads() const { return rows() / kWgmmaRows * kWarpgroup; }
  GEMM8_INLINE constexpr int threads() const { return consumer_threads() + kWarpgroup; }
  /// Whether a step is long enough for one warpgroup to add its sum while the other multiplies.
  GEMM8_INLINE constexpr bool takes_turns() const {
    if (widens()) return false;
    if (turned()) return row_parts() > 1 || (rows() > kWgmmaRows && tile_m > 96);
    return wide() && tile_n > (sum == Sum::block_scaled ? 128 : 96);
  }
  /// Beyond 192 columns, a step's sum and the total do not both fit in registers, so a step comes in two parts.
  GEMM8_INLINE constexpr int part_columns() const {
    return columns() > 192 || row_parts() > 1 ? columns() / 2 : columns();
  }
  /// Weight rows that share one of a step's scales. Tiles start on multiples of it, so it never straddles a block.
  GEMM8_INLINE constexpr int scale_granule() const {
    return sum != Sum::block_scaled ? 1 : turned() ? kWgmmaRows : tile_n % kGroup == 0 ? kGroup : tile_n & -tile_n;
  }
  /// The scales of a step: those of wgmma's rows, padded to pairs, and then those of its columns.
  GEMM8_INLINE constexpr int row_scales() const { return wide() ? tile_m : round_up(tile_n / scale_granule(), 2); }
  GEMM8_INLINE constexpr int column_scales() const { return wide() ? tile_n / scale_granule() : tile_m; }
  /// These two cost every launch some registers and code, so only the tiles that suit experts have them.
  GEMM8_INLINE constexpr bool gathers() const { return skinny() || (wide() && tile_n >= 128); }
  GEMM8_INLINE constexpr bool cuts_k() const {
    return wide() ? tile_n >= 128 : skinny() && tile_m == 64 && a != b && !four_bits();
  }
  /// Blocks that registers allow on a multiprocessor. More than one lets the next kernel start beside this one.
  GEMM8_INLINE constexpr int resident_blocks() const { return rows() > kWgmmaRows ? 1 : columns() <= 16 ? 3 : 2; }
};

/// A variant as a type, for the kernels' templates.
template <Family F, DType A, DType B, int TileM, int TileN, Sum S, bool RowMajor = false>
struct Compiled {
  GEMM8_INLINE static constexpr Variant variant() { return {F, A, B, TileM, TileN, S, RowMajor}; }
};

}  // namespace gemm8::detail::hopper

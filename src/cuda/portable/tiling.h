// A product cut into tiles, for the kernels that run on any GPU.
#pragma once

#include "cuda/common/runtime.h"
#include "cuda/experts/work_list.h"

namespace gemm8::detail::portable {

/// Whether the sums are int32. With scales along K, each step's is added to fp32 instead.
GEMM8_INLINE bool sums_integers(const Problem& problem) {
  return problem.a.dtype == DType::int8 && !problem.scales_vary_along_k();
}

struct Tiling {
  /// Queues the kernel that lists a bounded product's work.
  static Tiling of(const Problem& problem, int tokens, int weight_rows, const Context& context) {
    return {tokens, weight_rows, cuda::list_work(problem, tokens, context), problem};
  }

  /// The columns that a block finishes together: one tile, or the tiles of a group that shares a scale.
  GEMM8_INLINE int strip_width() const {
    return problem.out_group_scales.present ? kGroup : weight_rows / problem.projections();
  }
  /// For a list of `listed` row tiles or batch entries. Its count is on the device, so the host can only bound it.
  GEMM8_INLINE int row_tiles(int listed) const { return problem.segmented() ? listed : ceil_div(problem.m, tokens); }
  GEMM8_INLINE std::int64_t strips(int listed) const {
    const int entries = problem.segmented() ? 1 : problem.cuts_k() ? listed : problem.batch.count;
    return std::int64_t{row_tiles(listed)} * ceil_div(problem.n, strip_width()) * entries;
  }
  GEMM8_INLINE int listed() const { return problem.bounded() ? list.count() : 0; }

  /// Blocks take the strips in turn.
  cuda::Grid grid(int threads, int shared_bytes = 0) const {
    const int listed = problem.bounded() ? cuda::longest_list(problem, tokens) : 0;
    return {.blocks = std::min<unsigned>(cuda::blocks_for(strips(listed)), problem.max_blocks),
            .threads = threads,
            .shared_bytes = shared_bytes,
            .may_start_early = problem.overlap >= 0};
  }

  int tokens, weight_rows;  // of a tile; the second is a power of two
  cuda::WorkList list;
  Problem problem;
};

}  // namespace gemm8::detail::portable

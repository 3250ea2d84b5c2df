// The work of a product whose bounds are on the device. A small kernel makes a list of it, and the product's blocks
// walk that as they would a dense product's rows, or its batch.
#pragma once

#include <algorithm>

#include "plan/kernel.h"

namespace gemm8::detail::cuda {

/// Under `Bounds::k_ends`, a batch entry that has something to sum, with its groups of K. Otherwise a tile of rows,
/// which lies within one segment.
struct alignas(16) Listed {
  int entry;
  int begin, end;  // for rows: where the tile starts, and where its segment ends
};

/// The list in scratch memory.
struct WorkList {
  GEMM8_INLINE int& count() const { return start->begin; }
  GEMM8_INLINE Listed& operator[](int index) const { return start[1 + index]; }

  Listed* start = nullptr;
};

/// The longest list that any bounds can give.
inline int longest_list(const Problem& problem, int tile_rows) {
  if (problem.cuts_k()) return problem.batch.count;
  if (problem.bounded_by == Bounds::row_counts) return problem.batch.count * ceil_div(problem.m, tile_rows);
  const int segments = std::max(std::min(problem.m, problem.bound_count), 1);
  return segments + (problem.m - segments) / tile_rows;
}

inline std::size_t list_bytes(const Problem& problem, int tile_rows) {
  return problem.bounded() ? (std::size_t{1} + longest_list(problem, tile_rows)) * sizeof(Listed) : 0;
}

/// Unless a sort has left the list there, this queues the kernel, which also clears the outputs that must be zero. It
/// clamps each bound, an offset to lie after the one before it too, so that none can lead a tile outside its tensors.
WorkList list_work(const Problem& problem, int tile_rows, const Context& context);

}  // namespace gemm8::detail::cuda

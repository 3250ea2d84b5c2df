// A grouped product's rows, cut into tiles that each lie within one segment. The offsets are on the device, so a small
// kernel makes the list, and the product's blocks walk it as they would a dense product's rows.
#pragma once

#include <algorithm>

#include "plan/kernel.h"

namespace gemm8::detail::cuda {

struct alignas(16) RowTile {
  int entry;     // of the weights
  int row, end;  // where the tile starts, and where its segment ends
};

/// The list in scratch memory.
struct RowTiles {
  GEMM8_INLINE int& count() const { return start->row; }
  GEMM8_INLINE RowTile& operator[](int index) const { return start[1 + index]; }

  RowTile* start = nullptr;
};

/// The longest list that any offsets can give.
inline int most_row_tiles(const Problem& problem, int tile_rows) {
  const int segments = std::min(problem.m, problem.batch.count);
  return segments + (problem.m - segments) / tile_rows;
}

inline std::size_t row_tiles_bytes(const Problem& problem, int tile_rows) {
  return problem.segmented() ? (std::size_t{1} + most_row_tiles(problem, tile_rows)) * sizeof(RowTile) : 0;
}

/// Queues the kernel, which also clears the output's rows past the last offset. It clamps each offset to lie between
/// the one before it and the number of rows, so that no offsets can lead a tile outside its tensors.
RowTiles list_row_tiles(const Problem& problem, int tile_rows, const Context& context);

}  // namespace gemm8::detail::cuda

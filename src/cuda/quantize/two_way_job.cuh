// What the kernels of a two-way cast share: its tiles, and the partial results that they leave in the scratch memory.
#pragma once

#include "core/training.h"
#include "plan/kernel.h"

namespace gemm8::detail::cuda {

/// One value from each tile, for each of `count` rows or columns. The tiles of one entry follow each other.
struct Partials {
  GEMM8_INLINE float& at(std::int64_t tile, std::int64_t index) const { return values[tile * count + index]; }

  float* values = nullptr;
  int tiles = 0;  // of each entry, or of all if they are `segmented`
  int count = 0;  // 0 if they are not needed
  int entries = 1;
  bool segmented = false;  // then the column offsets say which tiles an entry has
};

/// Up to 128 rows of one entry, which a row of tiles covers.
struct alignas(16) Band {
  int entry, first_row;
  int rows;          // up to the entry's end, so perhaps above 128. A band that the segments do not need has 0.
  int first_column;  // in `by_columns`
};

/// How `quantize_strips` shares out a matrix. A team of threads holds a row, and a block's teams take `turns` rows
/// each.
struct Strips {
  static constexpr int kMostThreads = 512, kBytesEach = 64;

  int team_threads = 0;  // 0 if that kernel does not serve the cast
  int teams = 0, turns = 0;
  int count = 0;  // in each entry
};

struct TwoWayJob {
  TwoWayJob(const TwoWayCast& cast, void* scratch);

  TwoWayCast cast;
  int down, across;  // the bands of each matrix, and the tiles of a band
  std::int64_t tiles;
  struct {
    bool x, by_rows, by_columns;
  } aligned;
  Strips strips;
  Band* bands = nullptr;  // of segments
  Partials row_maxima, column_maxima, tile_maxima, column_sums;
  std::size_t scratch_bytes = 0;
};

/// Segments are entries of their own only in `by_columns.scale`. Elsewhere their stride is 0.
__device__ __forceinline__ char* address_in(const Matrix& matrix, int entry, std::int64_t row, std::int64_t col) {
  return matrix.data +
         (entry * matrix.batch_strides[0] + row * matrix.row_stride + col * matrix.col_stride) * size_of(matrix.dtype);
}
__device__ __forceinline__ float* scale_of_line(const Cast& way, int entry, int line) {
  return way.scale.row({}, 0, line) + entry * way.scale.batch_strides[0];
}

/// Fills in `bands` and the column offsets.
void list_bands(const TwoWayJob& job, const Context& context);
/// Writes the scales that follow from the partial maxima.
void combine_maxima(const TwoWayJob& job, const Context& context);
void combine_column_sums(const TwoWayJob& job, const Context& context);
/// Quantises by rows, and leaves the columns' partial maxima from the same read.
void quantize_strips(const TwoWayJob& job, const Context& context);

}  // namespace gemm8::detail::cuda

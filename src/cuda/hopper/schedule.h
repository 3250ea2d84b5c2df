// Which tiles, and which part of their K, each block computes.
#pragma once

#include "core/formats.h"
#include "plan/config.h"

namespace gemm8::detail::hopper {

struct Tile {
  int batch, row, col;  // where it starts in the output
};

/// Clusters take turns through a list of work. An item is one tile, or two neighbours that share an operand.
struct Schedule {
  int tile_m, tile_n;    // of the output
  int items_m, items_n;  // in one batch entry
  int items;
  int band;
  int steps;  // in all of K
  int splits, cluster, clusters;
  Share share;

  /// Walks bands of `band` rows column by column, back and forth, so that tiles in flight share operands in L2.
  GEMM8_INLINE Tile tile(unsigned item, int rank) const {
    Tile tile{0, 0, static_cast<int>(item)};
    if (items != items_n) {  // one row of items needs no division, which would delay the first load
      const unsigned per_entry = items_m * items_n, per_band = band * items_n;
      tile.batch = static_cast<int>(item / per_entry);
      const unsigned band_index = item % per_entry / per_band, in_band = item % per_entry % per_band;
      const int first_row = static_cast<int>(band_index) * band;
      const unsigned height = items_m - first_row < band ? items_m - first_row : band;
      const int col = static_cast<int>(in_band / height);
      tile.row = first_row + static_cast<int>(in_band % height);
      tile.col = band_index % 2 ? items_n - 1 - col : col;
    }
    tile.row = (share == Share::weights ? 2 * tile.row + rank : tile.row) * tile_m;
    tile.col = (share == Share::tokens ? 2 * tile.col + rank : tile.col) * tile_n;
    return tile;
  }

  GEMM8_INLINE int first_step(int split) const { return steps * split / splits; }
};

}  // namespace gemm8::detail::hopper

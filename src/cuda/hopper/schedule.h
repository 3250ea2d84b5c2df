// The work items that each block computes. Every role in a block walks the same items, and only the schedule knows how
// tiles and K are shared out.
#pragma once

#include "core/formats.h"
#include "cuda/experts/work_list.h"
#include "plan/config.h"

namespace gemm8::detail::hopper {

/// Divides by multiplying. A division costs a GPU about 100 cycles, and several stand before a block's first load.
class Divisor {
 public:
  Divisor() = default;
  explicit Divisor(unsigned value) : inverse_((std::uint64_t{1} << 63) / value + 1), value_(value) {}

  /// Returns the quotient, and leaves the remainder in `dividend`, which is below 2^31.
  GEMM8_INLINE unsigned divide(unsigned& dividend) const {
    const std::uint64_t low = dividend * (inverse_ & 0xFFFFFFFF), high = dividend * (inverse_ >> 32);
    const auto quotient = static_cast<unsigned>((high + (low >> 32)) >> 31);
    dividend -= quotient * value_;
    return quotient;
  }

 private:
  std::uint64_t inverse_ = 0;
  unsigned value_ = 0;
};

/// The same in one multiplication, for numbers up to `kLimit`.
class SmallDivisor {
 public:
  static constexpr int kLimit = 1 << 15;

  SmallDivisor() = default;
  explicit SmallDivisor(unsigned value) : inverse_((1U << 31) / value + 1), value_(value) {}

  GEMM8_INLINE unsigned divide(unsigned& dividend) const {
    const auto quotient = static_cast<unsigned>(std::uint64_t{dividend} * inverse_ >> 31);
    dividend -= quotient * value_;
    return quotient;
  }

 private:
  unsigned inverse_ = 0, value_ = 0;
};

/// The rows from `row` up to `end` come from the tokens, meet the weights of `batch`, and go to the same rows of the
/// output. A tile takes the first of them.
struct Tile {
  int batch, row, col;
  int end = 0;
};

/// A range of K, in steps.
struct Steps {
  int first, count;
};

/// What a block does between two epilogues: some steps of one tile.
struct WorkItem {
  Tile tile;
  Steps steps;
  int part, parts;   // with more than one, each block of the cluster has a part of this tile's K, and they add them up
  bool first, last;  // of the block's items
};

/// Walks bands of rows column by column, back and forth, so that the tiles in flight share their operands in L2.
class BandOrder {
 public:
  BandOrder() = default;
  /// `band` is at most `rows`.
  BandOrder(int rows, int cols, int band)
      : entry_(rows * cols),
        band_size_(band * cols),
        height_(band),
        last_height_(rows % band ? rows % band : band),
        band_(band),
        full_bands_(rows / band),
        cols_(cols) {}

  GEMM8_INLINE Tile at(unsigned index) const {
    const auto batch = static_cast<int>(entry_.divide(index));
    const auto band = static_cast<int>(band_size_.divide(index));
    const auto col = static_cast<int>(band < full_bands_ ? height_.divide(index) : last_height_.divide(index));
    return {batch, band * band_ + static_cast<int>(index), band % 2 ? cols_ - 1 - col : col};
  }

 private:
  Divisor entry_, band_size_, height_, last_height_;
  int band_ = 0, full_bands_ = 0, cols_ = 0;
};

/// Clusters take turns through a list. An entry of it is one tile, or neighbours that share something, and gives each
/// block of the cluster a `WorkItem`.
struct Schedule {
  int tile_m, tile_n;  // of the output
  int entries, clusters;
  int splits, steps_each, longer_splits;  // the first `longer_splits` parts of K take one step more
  int down, across;                       // tiles in an entry. Ranks count down first, and `down` is 1 or 2.
  // The blocks whose loads land in a block's stages, itself included. Rank r's are r ^ 0, r ^ 1 and so on: three in a
  // square of four, whose diagonal shares nothing.
  int sharers;
  BandOrder order;
  int rows = 0, entries_in_listed = 0;
  // Where only the last wave is split, its clusters are pairs. Each of the entries before it gives each block a whole
  // tile, and this counts them.
  unsigned whole_entries = 0;
  SmallDivisor by_splits{};
  // A bounded product's, for which `entries` is only the most that there can be. Each place in the list stands for
  // `entries_in_listed` entries: a row of tiles or, if there are `steps_in_group`, a batch entry with its part of K.
  cuda::WorkList list{};
  int steps_in_group = 0;

  GEMM8_INLINE bool lists_rows() const { return list.start && steps_in_group == 0; }

  /// Block `rank`'s item in entry `index`, of a list that has `count`. A role pays only for the fields that it reads.
  GEMM8_INLINE WorkItem item(unsigned index, int rank, unsigned count, bool cuts_k = false) const {
    const int parts = index < whole_entries ? 1 : splits;
    Steps own{0, steps_each};
    if (splits > 1 || cuts_k) [[unlikely]]  // The tensor cores wait for this between two tiles.
      own = cuts_k ? listed_steps(index) : steps(index, rank);
    return {tile(index, rank, cuts_k), own, parts > 1 ? rank : 0, parts, index < unsigned(clusters),
            index + clusters >= count};
  }

  GEMM8_INLINE Tile tile(unsigned index, int rank, bool cuts_k = false) const {
    const Tile at = order.at(place(index, rank));
    const int col = (across * at.col + (across > 1 ? rank >> (down - 1) : 0)) * tile_n;
    const int row = (down * at.row + (rank & (down - 1))) * tile_m;
    if (!list.start) return {at.batch, row, col, rows};
    const cuda::Listed listed = list[cuts_k ? at.batch : at.row];
    return cuts_k ? Tile{listed.entry, row, col, rows} : Tile{listed.entry, listed.begin, col, listed.end};
  }

  /// On a GPU the whole warp calls this.
  GEMM8_INLINE Steps listed_steps(unsigned index) const {
    const cuda::Listed groups = list[order.at(index).batch];
    int count = (groups.end - groups.begin) * steps_in_group;
#ifdef __CUDA_ARCH__
    count = __reduce_max_sync(~0U, count);  // which leaves it in a uniform register, where the main loop needs it
#endif
    return {groups.begin * steps_in_group, count};
  }

  /// In the order of the tiles.
  GEMM8_INLINE unsigned place(unsigned index, int rank) const {
    return index + (index < whole_entries ? index + rank : whole_entries);
  }

  GEMM8_INLINE Steps steps(unsigned index, int rank) const {
    if (index < whole_entries) return {0, 2 * steps_each + longer_splits};
    const int own = splits > 1 ? rank : 0;
    return {own * steps_each + (own < longer_splits ? own : longer_splits), steps_each + (own < longer_splits)};
  }
};

}  // namespace gemm8::detail::hopper

#pragma once

#include "plan/kernel.h"

namespace gemm8::detail::portable {

constexpr int kMostParts = 8;

/// A product's unscaled sums in the workspace: fp32 or, where `sums_integers`, int32.
struct StoredSums {
  Matrix sides[2];               // one for each projection, with rows padded to 16 bytes
  int parts = 1;                 // of K, whose sums are still to be added
  std::int64_t part_stride = 0;  // in elements

  GEMM8_INLINE std::uint32_t* at(const Batch& batch, unsigned index, int part, int side, int row, int col) const {
    return reinterpret_cast<std::uint32_t*>(sides[side].address(batch, index, row, col)) + part * part_stride;
  }
};

/// Turns them into the product's output.
void launch_finish_pass(const Problem& problem, const StoredSums& sums, const Context& context);

}  // namespace gemm8::detail::portable

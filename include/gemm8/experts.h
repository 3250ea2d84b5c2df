// The two ends of a mixture of experts. Between them run products with `offsets`.
#pragma once

#include <optional>

#include "gemm8/view.h"

namespace gemm8 {

/// Copies each token to the rows of the experts that it chose, ready for a grouped product. The sort is stable.
struct SortByExpert {
  View x{};                     ///< [T, K]
  View expert_ids{};            ///< [T, C] int32 or int64. An id outside 0 to E - 1 gets no row.
  MutableView sorted{};         ///< [T * C, K]. Rows past the last offset are not written.
  MutableView offsets{};        ///< [E] int32, with E up to 1024. Receives the row where each expert ends.
  MutableView slots{};          ///< [T, C] int32. Receives each choice's row, or -1.
  std::optional<View> scale{};  ///< [T, G] fp32: row or group scales, which travel with their tokens.
  std::optional<MutableView> sorted_scale{};  ///< [T * C, G]
  /// [T * C] int32. Receives each row's token, for `Matmul::rows`. Nothing is copied then: leave `x`, `sorted` and the
  /// scales unset.
  std::optional<MutableView> tokens{};
};

/// out[t] = addend[t] + the sum over c of expert_weights[t, c] * sorted[slots[t, c]], in fp32 and in that order.
struct SumExperts {
  View sorted{};          ///< [R, N] fp32, bf16 or fp16
  View slots{};           ///< [T, C] int32. A slot outside 0 to R - 1 adds nothing, whatever its weight.
  View expert_weights{};  ///< [T, C]
  MutableView out{};      ///< [T, N]
  std::optional<View> addend{};
};

}  // namespace gemm8

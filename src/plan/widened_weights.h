// For many tokens, 4-bit weights are widened once, into the workspace, and not again for each tile of tokens.
#pragma once

#include <optional>

#include "plan/repack.h"

namespace gemm8::detail {

/// An exact copy of a product's weights in its tokens' type. Integers' scales, one for each row, stay apart.
class WidenedWeights {
 public:
  /// From how many tokens on the copy pays, if there is one for this kind of product.
  static std::optional<std::int64_t> fewest_tokens(const Problem& problem, const DeviceInfo& device);
  /// If it pays, leaves the problem as `run` will.
  static std::optional<WidenedWeights> plan(Problem& problem, const DeviceInfo& device, WorkspaceLayout& workspace);

  const std::string& explanation() const { return explanation_; }
  /// Fills the copy, and points the problem at it.
  void run(Problem& problem, const Context& context) const;

 private:
  Temporary values_[2], scales_[2];  // for each projection
  std::string explanation_;
};

}  // namespace gemm8::detail

// For a few tokens, two launches of a GPU stand for all the steps of a mixture of experts. The steps are still planned
// and checked, so the layer takes and refuses the same calls either way.
#pragma once

#include <span>
#include <string>

#include "core/routing.h"
#include "gemm8/plan.h"

namespace gemm8::detail {

/// Gives each of a sequence's operations, in their order, its place.
class MixtureFinder {
 public:
  void operator()(const Cast& cast) { (found.up ? found.hidden_cast : found.input_cast) = &cast; }
  void operator()(const Problem& problem) { (found.up ? found.down : found.up) = &problem; }
  void operator()(const Sorting& sorting) { found.sorting = &sorting; }
  void operator()(const Mixing& mixing) { found.mixing = &mixing; }

  Mixture found;
};

struct StreamedMixture {
  std::string explanation;
  std::size_t scratch_bytes;
};

/// Empty unless the plans are a mixture's steps, and are better streamed.
std::optional<StreamedMixture> plan_streaming(std::span<const Plan> plans);

}  // namespace gemm8::detail

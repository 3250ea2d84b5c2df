// How a GPU runs the steps of a mixture of experts in fewer launches. The steps are still planned and checked one by
// one, so the layer takes and refuses the same calls either way.
#pragma once

#include <span>
#include <string>
#include <vector>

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

/// For a few tokens, two launches stand for all the steps. Empty unless the plans are a mixture's, and gain by that.
std::optional<StreamedMixture> plan_streaming(std::span<const Plan> plans);

/// Each step's `Context::listed_rows`. The sort knows every expert's count, so it can spare the products the launches
/// that list their tiles.
std::vector<int> plan_listing(std::span<const Plan> plans);

}  // namespace gemm8::detail

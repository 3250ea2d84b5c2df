// The plans that `python -m gemm8._bench.sweep` timed, as the cost model sees them.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "cuda/hopper/cost.h"

namespace gemm8::detail::hopper {

struct Trial {
  Variant variant;
  Config config;
  double measured;
};

struct Shape {
  Problem problem;
  bool apart = false;  // whether another kernel ran before each call, and counts in its time
  std::vector<Trial> trials{};
};
using Shapes = std::map<std::string, Shape>;

/// Reads a sweep's CSV file. Other kernels' rows, and plans that did not run, are left out.
void add_trials(const std::string& path, Shapes& shapes);

}  // namespace gemm8::detail::hopper

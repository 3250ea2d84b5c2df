#pragma once

#include <functional>

#include "core/problem.h"

namespace gemm8::detail::cpu {

/// Runs a grouped product as a dense one for each segment, and clears the rows after them. It first refuses bad
/// offsets.
void for_each_segment(const Problem& problem, const std::function<void(const Problem&)>& multiply);

}  // namespace gemm8::detail::cpu

#pragma once

#include <functional>
#include <vector>

#include "core/problem.h"

namespace gemm8::detail::cpu {

/// 0, and then the offsets. It refuses bad ones.
std::vector<int> segment_ends(const Matrix& offsets, int count, int rows);

/// Runs a grouped product as a dense one for each segment, and clears the rows after them. It first refuses bad
/// offsets.
void for_each_segment(const Problem& problem, const std::function<void(const Problem&)>& multiply);

}  // namespace gemm8::detail::cpu

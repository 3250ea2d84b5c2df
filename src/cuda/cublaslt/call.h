// One call of cuBLASLt, for a problem that it can compute as it stands.
#pragma once

#include <optional>

#include "cuda/cublaslt/library.h"

namespace gemm8::detail::cublaslt {

constexpr std::size_t kScratchAlignment = 256, kScratchBytes = (32 << 20) + kScratchAlignment;

/// The mode of the tokens' scales, if cuBLASLt reads both grids rightly as they lie. It checks none of this itself.
std::optional<int> scale_mode(const Problem& problem);
/// Null if cuBLASLt takes the problem's scales, bias and output. It says nothing of the operands' types.
const char* why_not_in_one_call(const Problem& problem);
/// Whether the addresses on which no plan depends suit it too.
bool has_aligned_terms(const Problem& problem);

/// What its heuristic proposes, best first. Refuses if the library cannot be opened.
std::vector<Algorithm> algorithms(const Problem& problem);
void multiply(const Problem& problem, const Algorithm& algorithm, const Context& context);

}  // namespace gemm8::detail::cublaslt

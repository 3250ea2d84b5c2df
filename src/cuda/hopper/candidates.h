// The configurations of a variant that are worth ranking.
#pragma once

#include "cuda/hopper/variant.h"
#include "plan/kernel.h"

namespace gemm8::detail::hopper {

void propose(std::string_view name, const Variant& variant, const Problem& problem, const DeviceInfo& device,
             std::vector<Candidate>& found);

}  // namespace gemm8::detail::hopper

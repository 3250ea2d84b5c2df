// Turns a legal configuration into tensor maps and a launch.
#pragma once

#include "cuda/hopper/table.h"

namespace gemm8::detail::hopper {

void launch(const Entry& entry, const Problem& problem, const Config& config, const Context& context);

}  // namespace gemm8::detail::hopper

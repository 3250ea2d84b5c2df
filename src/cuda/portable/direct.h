#pragma once

#include "plan/kernel.h"

namespace gemm8::detail::portable {

void add_direct_kernel(KernelTable& table);

}  // namespace gemm8::detail::portable

// The `stream` kernel's row of the table.
#pragma once

#include "plan/kernel.h"

namespace gemm8::detail::stream {

void add_kernel(KernelTable& table);

}  // namespace gemm8::detail::stream

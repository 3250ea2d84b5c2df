// What the two-way cast shares with the plain one.
#pragma once

#include "plan/kernel.h"

namespace gemm8::detail::cpu {

/// The largest finite magnitude among all the values that the cast would quantise.
float tensor_amax(const Cast& cast, const Context& context);

}  // namespace gemm8::detail::cpu

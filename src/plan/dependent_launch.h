// The switch for dependent launch, as plans and launchers see it.
#pragma once

#include "plan/kernel.h"

namespace gemm8::detail {

bool uses_dependent_launch();

namespace cuda {
/// Launches an empty kernel, which starts only when the one before it has ended, and releases no successor early.
void launch_fence(const Context& context);
}  // namespace cuda

/// Ends a run. Every kernel lets its successor start early if that asks to, however it was launched itself.
inline void end_run(const Context& context) {
  if (context.device.is_hopper() && !uses_dependent_launch()) cuda::launch_fence(context);
}

}  // namespace gemm8::detail

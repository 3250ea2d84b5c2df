// What holds for the whole process.
#pragma once

#include "gemm8/view.h"

namespace gemm8 {

/// Off, no kernel of gemm8's starts before the one ahead of it has ended, and no kernel behind a `run` starts before
/// that has ended. It starts on. Returns the earlier setting.
GEMM8_API bool exchange_dependent_launch(bool on);

}  // namespace gemm8

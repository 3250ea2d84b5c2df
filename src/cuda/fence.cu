#include "cuda/common/runtime.h"
#include "plan/dependent_launch.h"

namespace gemm8::detail::cuda {
namespace {

__global__ void fence(int) {}

}  // namespace

void launch_fence(const Context& context) {
  const int unused = 0;
  launch_kernel(reinterpret_cast<const void*>(fence), {.blocks = 1, .threads = 1, .may_start_early = false}, &unused,
                context);
}

}  // namespace gemm8::detail::cuda

// Many tokens, e4m3 x e4m3: enough widths for nearly any shape to make whole waves.
#include "cuda/hopper/kernel.cuh"

void gemm8::detail::hopper::add_wide_e4m3(Entries& entries) {
  using enum DType;
  add_wide<e4m3, e4m3, Sum::promoted, 32, 48, 64, 80, 96, 112, 128, 160, 192, 224, 256>(entries);
}

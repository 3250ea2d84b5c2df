// Few tokens, e4m3 x e4m3.
#include "cuda/hopper/kernel.cuh"

void gemm8::detail::hopper::add_skinny_e4m3(Entries& entries) {
  using enum DType;
  add_skinny<e4m3, e4m3, Sum::promoted, 64, 8, 16, 32, 64, 128>(entries);
  add_skinny<e4m3, e4m3, Sum::promoted, 128, 64>(entries);
  add_skinny<e4m3, e4m3, Sum::group_scaled, 64, 8, 16, 32, 64>(entries);
  add_skinny<e4m3, e4m3, Sum::group_scaled, 128, 64>(entries);
}

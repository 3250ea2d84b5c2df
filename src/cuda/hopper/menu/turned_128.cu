// e4m3 x e4m3 in tiles of 128 weight rows: enough token counts for nearly any batch to make whole waves.
#include "cuda/hopper/kernel.cuh"

void gemm8::detail::hopper::add_turned_128(Entries& entries) {
  using enum DType;
  add_turned<e4m3, e4m3, Sum::promoted, 128, 48, 56, 64, 72, 80, 88, 96, 104, 112, 120, 136, 144, 152, 160, 176>(
      entries);
  add_turned<e4m3, e4m3, Sum::block_scaled, 128, 48, 80>(entries);
}

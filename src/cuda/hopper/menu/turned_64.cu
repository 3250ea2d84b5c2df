// e4m3 x e4m3 in tiles of 64 weight rows: one warpgroup, for small products and few tokens.
#include "cuda/hopper/kernel.cuh"

void gemm8::detail::hopper::add_turned_64(Entries& entries) {
  using enum DType;
  add_turned<e4m3, e4m3, Sum::promoted, 64, 8, 16, 24, 32, 40, 48, 64, 72, 80, 96>(entries);
  add_turned<e4m3, e4m3, Sum::block_scaled, 64, 16, 32, 48, 64>(entries);
}

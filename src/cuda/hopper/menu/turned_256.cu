// e4m3 x e4m3 in tiles of 256 weight rows: large products, and gated ones.
#include "cuda/hopper/kernel.cuh"

void gemm8::detail::hopper::add_turned_256(Entries& entries) {
  using enum DType;
  add_turned<e4m3, e4m3, Sum::promoted, 256, 72, 88, 96, 104, 112, 120>(entries);
}

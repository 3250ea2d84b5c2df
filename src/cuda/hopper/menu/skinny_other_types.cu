// The other pairs of equal width. A kernel that scales each step takes any scales, so every pair has one.
#include "cuda/hopper/kernel.cuh"

void gemm8::detail::hopper::add_skinny_other_types(Entries& entries) {
  using enum DType;
  add_skinny<e4m3, e5m2, Sum::group_scaled, 64, 16, 64>(entries);
  add_skinny<e5m2, e4m3, Sum::group_scaled, 64, 16, 64>(entries);
  add_skinny<e5m2, e5m2, Sum::group_scaled, 64, 16, 64>(entries);
  add_skinny<int8, int8, Sum::chained, 64, 16, 64>(entries);
  add_skinny<int8, int8, Sum::group_scaled, 64, 16, 64>(entries);
  add_skinny<bf16, bf16, Sum::promoted, 64, 16, 64, 128>(entries);
  add_skinny<fp16, fp16, Sum::promoted, 64, 16, 64, 128>(entries);
  add_skinny<bf16, bf16, Sum::group_scaled, 64, 64>(entries);
  add_skinny<fp16, fp16, Sum::group_scaled, 64, 64>(entries);
}

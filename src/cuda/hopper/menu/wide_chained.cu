// Many tokens, where the tensor cores' own sum is good enough: 16-bit types, int8, and FP8's fast mode.
#include "cuda/hopper/kernel.cuh"

void gemm8::detail::hopper::add_wide_chained(Entries& entries) {
  using enum DType;
  add_wide<bf16, bf16, Sum::chained, 32, 64, 128, 160, 256>(entries);
  add_wide<fp16, fp16, Sum::chained, 32, 64, 128, 160, 256>(entries);
  add_wide<int8, int8, Sum::chained, 128, 256>(entries);
  add_wide<e4m3, e4m3, Sum::chained, 256>(entries);
}

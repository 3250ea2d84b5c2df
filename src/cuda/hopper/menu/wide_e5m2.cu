// Many tokens, with an e5m2 operand.
#include "cuda/hopper/kernel.cuh"

void gemm8::detail::hopper::add_wide_e5m2(Entries& entries) {
  using enum DType;
  add_wide<e4m3, e5m2, Sum::promoted, 256>(entries);
  add_wide<e5m2, e4m3, Sum::promoted, 256>(entries);
  add_wide<e5m2, e5m2, Sum::promoted, 256>(entries);
}

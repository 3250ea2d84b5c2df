// Many tokens, e4m3 x e4m3, with scales that vary along K.
#include "cuda/hopper/kernel.cuh"

void gemm8::detail::hopper::add_wide_e4m3_scaled(Entries& entries) {
  using enum DType;
  add_wide<e4m3, e4m3, Sum::block_scaled, 64, 96, 128, 160, 192, 224, 256>(entries);
  add_wide<e4m3, e4m3, Sum::group_scaled, 128>(entries);
}

// e4m3 tokens times 4-bit integers, on the FP8 tensor cores.
#include "cuda/hopper/kernel.cuh"

void gemm8::detail::hopper::add_four_bits_e4m3(Entries& entries) {
  using enum DType;
  add_skinny<e4m3, int4, Sum::promoted, 64, 16>(entries);
  add_skinny<e4m3, int4, Sum::promoted, 128, 64, 128>(entries);
  add_turned<e4m3, int4, Sum::promoted, 128, 128, 160>(entries);
}

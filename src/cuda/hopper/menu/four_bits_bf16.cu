// bf16 tokens times 4-bit weights.
#include "cuda/hopper/kernel.cuh"

void gemm8::detail::hopper::add_four_bits_bf16(Entries& entries) {
  using enum DType;
  add_skinny<bf16, int4, Sum::promoted, 64, 16, 32, 64>(entries);
  add_skinny<bf16, int4, Sum::promoted, 128, 64, 128>(entries);
  add_turned<bf16, int4, Sum::promoted, 128, 64, 80, 96, 112, 128, 160>(entries);
}

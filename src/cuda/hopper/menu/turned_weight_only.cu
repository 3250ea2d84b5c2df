// Many 16-bit tokens times 8-bit weights, which are widened in registers.
#include "cuda/hopper/kernel.cuh"

namespace gemm8::detail::hopper {

template <DType Tokens, DType... Weights>
void add_for_types(Entries& entries) {
  (add_turned<Tokens, Weights, Sum::chained, 128, 64, 96, 128, 160>(entries), ...);
}

void add_turned_weight_only(Entries& entries) {
  using enum DType;
  add_for_types<bf16, e4m3, int8>(entries);
  add_for_types<fp16, e4m3, int8>(entries);
  add_turned<bf16, e4m3, Sum::block_scaled, 128, 128>(entries);
  add_turned<bf16, e4m3, Sum::chained, 64, 32, 64>(entries);
  add_turned<bf16, int8, Sum::chained, 64, 32, 64>(entries);
  add_skinny<bf16, e4m3, Sum::chained, 128, 64, 128>(entries);
  add_skinny<bf16, int8, Sum::chained, 128, 64, 128>(entries);
}

}  // namespace gemm8::detail::hopper

// 16-bit tokens times 8-bit weights, which are widened in registers.
#include "cuda/hopper/kernel.cuh"

namespace gemm8::detail::hopper {

template <DType Tokens, DType... Weights>
void add_any_scales(Entries& entries) {
  (add_skinny<Tokens, Weights, Sum::group_scaled, 64, 16>(entries), ...);
  (add_skinny<Tokens, Weights, Sum::group_scaled, 128, 64>(entries), ...);
}

void add_skinny_weight_only(Entries& entries) {
  using enum DType;
  add_any_scales<bf16, e4m3, e5m2, int8>(entries);
  add_any_scales<fp16, e4m3, e5m2, int8>(entries);
  add_skinny<bf16, e4m3, Sum::chained, 64, 16>(entries);
  add_skinny<bf16, int8, Sum::chained, 64, 16>(entries);
}

}  // namespace gemm8::detail::hopper

// 16-bit weights that lie as [K, N].
#include "cuda/hopper/kernel.cuh"

namespace gemm8::detail::hopper {

template <DType Type>
void add_for_type(Entries& entries) {
  entries.push_back(entry<Compiled<Family::wide, Type, Type, 128, 64, Sum::chained, true>>());
  entries.push_back(entry<Compiled<Family::wide, Type, Type, 128, 256, Sum::chained, true>>());
  entries.push_back(entry<Compiled<Family::skinny, Type, Type, 16, 64, Sum::promoted, true>>());
  entries.push_back(entry<Compiled<Family::skinny, Type, Type, 128, 64, Sum::promoted, true>>());
}

void add_row_major(Entries& entries) {
  add_for_type<DType::bf16>(entries);
  add_for_type<DType::fp16>(entries);
}

}  // namespace gemm8::detail::hopper

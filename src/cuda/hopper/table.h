// The Hopper kernels in this build. Each file under menu/ compiles some, so that they build in parallel and apart.
#pragma once

#include <vector>

#include "cuda/hopper/variant.h"
#include "plan/kernel.h"

namespace gemm8::detail::hopper {

struct Entry {
  Variant variant;
  const void* function;
};
using Entries = std::vector<Entry>;

void add_wide_e4m3(Entries& entries);
void add_wide_e4m3_scaled(Entries& entries);
void add_wide_e5m2(Entries& entries);
void add_wide_chained(Entries& entries);
void add_turned_64(Entries& entries);
void add_turned_128(Entries& entries);
void add_turned_256(Entries& entries);
void add_row_major(Entries& entries);
void add_skinny_e4m3(Entries& entries);
void add_skinny_other_types(Entries& entries);
void add_skinny_weight_only(Entries& entries);
void add_turned_weight_only(Entries& entries);
void add_four_bits_bf16(Entries& entries);
void add_four_bits_fp16(Entries& entries);
void add_four_bits_e4m3(Entries& entries);

void add_kernels(KernelTable& table);

}  // namespace gemm8::detail::hopper

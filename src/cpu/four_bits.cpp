// Weights into and out of 4 bits, on the CPU.
#include "core/packing.h"
#include "cpu/rows.h"
#include "cpu/threads.h"
#include "plan/backends.h"

namespace gemm8::detail::cpu {
namespace {

float amax_of(const Packing& packing, int index, int threads) {
  std::vector<float> tops(threads);
  for_each_task(packing.m, threads, [&](std::int64_t row, int thread) {
    const Row x(packing.x, packing.batch, index, static_cast<int>(row), packing.k);
    float top = tops[thread], values[kGroup];
    for (int group = 0; group < ceil_div(packing.k, kGroup); ++group) {
      x.read(group, values);
      top = std::max(top, usual_microkernel().amax(values));
    }
    tops[thread] = top;
  });
  return *std::ranges::max_element(tops);
}

}  // namespace

void launch(const Packing& packing, const Context& context) {
  const int threads = thread_count(context.stream, 4.0 * packing.m * packing.k);
  for (int index = 0; index < packing.batch.count; ++index) {
    float matrix_scale = 1;
    if (packing.scale.present) {
      matrix_scale = matrix_scale_for(amax_of(packing, index, threads));
      *reinterpret_cast<float*>(packing.scale.address(packing.batch, index)) = matrix_scale;
    }
    for_each_task(packing.m, threads, [&](std::int64_t row, int) {
      for (int group = 0; group < packing.groups.count(packing.k); ++group)
        pack_group(packing, index, static_cast<int>(row), group, matrix_scale);
    });
  }
}

void restore(const Copy& copy, const Context& context) {
  const std::int64_t rows = std::int64_t{copy.batch.count} * copy.m;
  for_each_task(rows, thread_count(context.stream, 1.0 * copy.batch.count * copy.m * copy.k),
                [&](std::int64_t row, int) {
                  for (int half = 0; half < ceil_div(copy.k, kHalfChunk); ++half)
                    restore_half_chunk(copy, row / copy.m, static_cast<int>(row % copy.m), half * kHalfChunk);
                });
}

}  // namespace gemm8::detail::cpu

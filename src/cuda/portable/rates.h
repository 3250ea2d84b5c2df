// Rough speeds of each kind of GPU, from NVIDIA's data sheets and the kernels' cycles on an H100. They decide between
// ways that differ by far more than they can be wrong. `gemm8 tune` measures instead.
#pragma once

#include "plan/kernel.h"

namespace gemm8::detail::portable {

/// Each is for one microsecond.
struct Rates {
  double memory_bytes;
  double products;         // of 16-bit values, added up by one multiprocessor in a `pipelined` kernel
  double library_speedup;  // of cuBLASLt over that, which is large where there is a newer instruction
  double fp32_products;
};

inline Rates rates_of(const DeviceInfo& device) {
  if (device.compute_capability == 80) return {1.7e6, 0.95e6, 1.4, 0.08e6};  // A100
  if (device.is_hopper()) return {2.9e6, 1.2e6, 2.3, 0.17e6};
  if (device.compute_capability / 10 == 10) return {7e6, 1.2e6, 4.3, 0.17e6};  // B200
  return {0.9e6, 1.1e6, 1.1, 0.2e6};                                           // cards with GDDR memory
}

/// Of all the weights that a product reads.
inline double weight_bytes(const Problem& problem) {
  const int entries = problem.segmented() ? std::min(problem.batch.count, problem.m) : problem.batch.count;
  return 1.0 * entries * problem.n * problem.projections() *
         static_cast<double>(problem.weights[0].b.format().bytes_of(problem.usual_k()));
}

}  // namespace gemm8::detail::portable

// Spreads independent tasks over OpenMP's threads, which are PyTorch's too.
#pragma once

#include <omp.h>

#include <algorithm>
#include <cstdint>

#include "gemm8/plan.h"

namespace gemm8::detail::cpu {

/// No more threads than have a few microseconds of work each, since waking one costs as much.
inline int thread_count(Stream stream, double elements) {
  constexpr double kElementsPerThread = 32768;
  const int allowed = stream.cpu_threads > 0 ? stream.cpu_threads : omp_get_max_threads();
  return static_cast<int>(std::clamp<double>(elements / kElementsPerThread, 1, allowed));
}

/// Calls `body(task, thread)`, which must not throw.
template <class Body>
void for_each_task(std::int64_t tasks, int threads, Body&& body) {
  if (threads == 1 || tasks == 1) {  // never enters OpenMP, whose pool does not survive a fork
    for (std::int64_t task = 0; task < tasks; ++task) body(task, 0);
    return;
  }
  const std::int64_t chunk = std::max<std::int64_t>(1, tasks / (std::int64_t{16} * threads));
#pragma omp parallel for num_threads(threads) schedule(dynamic, chunk)
  for (std::int64_t task = 0; task < tasks; ++task) body(task, omp_get_thread_num());
}

}  // namespace gemm8::detail::cpu

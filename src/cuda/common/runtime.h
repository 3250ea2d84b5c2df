// The CUDA runtime as the launchers use it.
#pragma once

#include <cuda_runtime_api.h>

#include <atomic>

#include "plan/kernel.h"

namespace gemm8::detail::cuda {

/// Throws `Error` for a failure of `action`.
void check(cudaError_t status, const char* action);

/// A function of the driver, looked up at run time so that nothing links libcuda.
void* driver_function(const char* name);

/// Raises one function's limit on shared memory to the most that a GPU allows, once for each device.
class SharedMemoryLimit {
 public:
  void allow(const void* function, Device device);

 private:
  std::atomic<std::uint64_t> raised_{0};  // a bit for each device
};

struct Grid {
  dim3 blocks;
  int threads;
  int shared_bytes = 0;
  bool clustered = false;  // along x
  bool may_start_early = true;
};

/// Launches a kernel of one parameter, as a dependent launch where the device runs code that waits.
void launch_kernel(const void* function, const Grid& grid, const void* parameter, const Context& context);

/// Blocks for a kernel that loops over `count` items with a stride of the grid.
inline unsigned blocks_for(std::int64_t count) { return count < INT32_MAX ? static_cast<unsigned>(count) : INT32_MAX; }

}  // namespace gemm8::detail::cuda

#include "cuda/common/runtime.h"

#include "core/text.h"
#include "plan/backends.h"
#include "plan/dependent_launch.h"

namespace gemm8::detail::cuda {

void check(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // so that it is not reported again by a later call
  refuse("CUDA failed while ", action, ": ", cudaGetErrorString(status), ".");
}

void* driver_function(const char* name) {
  void* function = nullptr;
  check(cudaGetDriverEntryPointByVersion(name, &function, 12000, cudaEnableDefault, nullptr), "opening the driver");
  if (!function) refuse("the NVIDIA driver has no ", name, ". Update it.");
  return function;
}

void SharedMemoryLimit::allow(const void* function, Device device) {
  const std::uint64_t device_bit = device.index() < 64 ? std::uint64_t{1} << device.index() : 0;
  if (raised_.load(std::memory_order_acquire) & device_bit) return;
  check(cudaFuncSetAttribute(function, cudaFuncAttributeMaxDynamicSharedMemorySize,
                             device_info(device.index()).shared_bytes),
        "loading a kernel");
  check(cudaFuncSetAttribute(function, cudaFuncAttributePreferredSharedMemoryCarveout, cudaSharedmemCarveoutMaxShared),
        "loading a kernel");
  raised_ |= device_bit;
}

void launch_kernel(const void* function, const Grid& grid, const void* parameter, const Context& context) {
  cudaLaunchAttribute attributes[3]{};
  unsigned count = 0;
  // Later GPUs run the sm_80 code, which does not wait.
  if (context.device.is_hopper() && grid.may_start_early && uses_dependent_launch()) {
    attributes[count].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[count++].val.programmaticStreamSerializationAllowed = 1;
    // Kernels share a multiprocessor only if they divide its L1 alike. A large grid needs the cache more than company.
    if (grid.shared_bytes == 0 && grid.blocks.x <= 2U * context.device.multiprocessors) {
      attributes[count].id = cudaLaunchAttributePreferredSharedMemoryCarveout;
      attributes[count++].val.sharedMemCarveout = cudaSharedmemCarveoutMaxShared;
    }
  }
  if (grid.clustered) {
    attributes[count].id = cudaLaunchAttributeClusterDimension;
    attributes[count++].val.clusterDim = {grid.blocks.x, 1, 1};
  }
  const cudaLaunchConfig_t config{grid.blocks,         dim3(grid.threads), static_cast<std::size_t>(grid.shared_bytes),
                                  context.stream.cuda, attributes,         count};
  void* parameters[]{const_cast<void*>(parameter)};
  check(cudaLaunchKernelExC(&config, function, parameters), "launching a kernel");
}

}  // namespace gemm8::detail::cuda

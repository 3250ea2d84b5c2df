// The GPUs that there are, their kernels and their contexts.
#include <cuda.h>

#include <algorithm>
#include <cstdlib>
#include <utility>

#include "core/text.h"
#include "cuda/common/runtime.h"
#include "cuda/cublaslt/library.h"
#include "cuda/hopper/table.h"
#include "cuda/portable/direct.h"
#include "cuda/portable/pipelined.h"
#include "cuda/portable/product.h"
#include "cuda/stream/kernel.h"
#include "plan/backends.h"

namespace gemm8::detail::cuda {
namespace {

constexpr int kOldestCapability = 80;

std::string version_text(int version) { return text(version / 1000, '.', version % 1000 / 10); }

struct Census {
  std::vector<DeviceInfo> devices;
  std::string why_none;
};

/// Makes a GPU stand for an older one, under a name of its own so that the two share no tuning table.
void lower(DeviceInfo& device, int capability) {
  if (capability == device.compute_capability) return;
  device.name += text(" as sm_", capability);
  device.compute_capability = capability;
  device.shared_bytes = std::min(device.shared_bytes, (capability == 80 ? 163 : 99) * 1024);
}

Census take_census() {
  const char* variable = std::getenv("GEMM8_CAPABILITY");
  const std::string asked = variable ? variable : "";
  if (!asked.empty() && asked != "80" && asked != "89")
    return {{}, text("GEMM8_CAPABILITY is \"", asked, "\". Use 80 or 89, or unset it")};
  int driver = 0, count = 0;
  cudaDriverGetVersion(&driver);
  if (driver == 0) return {{}, "no NVIDIA driver is installed"};
  if (driver / 1000 < CUDART_VERSION / 1000)
    return {{},
            text("the driver supports CUDA ", version_text(driver), ", but this build needs ", CUDART_VERSION / 1000,
                 ".0. Update the driver, or build gemm8 with an older toolkit")};
  if (const cudaError_t status = cudaGetDeviceCount(&count); status != cudaSuccess)
    return {{}, cudaGetErrorString(status)};
  Census census{{}, "no GPU is visible"};
  for (int index = 0; index < count; ++index) {
    cudaDeviceProp properties{};
    check(cudaGetDeviceProperties(&properties, index), "reading a GPU's properties");
    DeviceInfo& device = census.devices.emplace_back(
        Device::cuda(index), properties.name, 10 * properties.major + properties.minor, properties.multiProcessorCount,
        static_cast<int>(properties.sharedMemPerBlockOptin), cublaslt::offers);
    if (asked.empty()) continue;
    if (std::stoi(asked) > device.compute_capability)
      return {{},
              text("GEMM8_CAPABILITY is ", asked, ", and ", device.name, " has only ", device.compute_capability,
                   ". Unset it")};
    lower(device, std::stoi(asked));
  }
  return census;
}

const Census& census() {
  static const Census taken = take_census();
  return taken;
}

}  // namespace

const DeviceInfo& device_info(int index) {
  const std::vector<DeviceInfo>& devices = census().devices;
  if (devices.empty()) refuse("the tensors are on cuda:", index, ", but ", census().why_none, ".");
  if (index >= std::ssize(devices))
    refuse("the tensors are on cuda:", index, ", but there are ", devices.size(), " GPUs.");
  if (devices[index].compute_capability < kOldestCapability)
    refuse(devices[index].name, " is older than Ampere (sm_80), which gemm8 needs. Use the CPU.");
  return devices[index];
}

std::vector<BackendStatus> statuses() {
  std::vector<BackendStatus> all;
  for (const DeviceInfo& device : census().devices) {
    const bool usable = device.compute_capability >= kOldestCapability;
    all.push_back({text(device.device), usable,
                   text(device.name, ", sm_", device.compute_capability, ", ", device.multiprocessors, " SMs: ",
                        device.is_hopper() ? "Hopper kernels"
                        : device.has_fp8() ? "mma.sync kernels, and cuBLASLt for many FP8 or int8 tokens"
                        : usable           ? "mma.sync kernels, and cuBLASLt for many int8 tokens"
                                           : "older than sm_80",
                        ", built with CUDA ", version_text(CUDART_VERSION))});
  }
  if (all.empty()) return {{"cuda", false, census().why_none}, {"cublaslt", false, "it needs a GPU"}};
  all.push_back(cublaslt::status());
  return all;
}

void add_kernels(KernelTable& table) {
  hopper::add_kernels(table);
  stream::add_kernel(table);
  portable::add_pipelined_kernels(table);
  portable::add_kernel(table);
  portable::add_direct_kernel(table);
  cublaslt::add_routes(table);
  cublaslt::add_peer(table);
}

// Restoring the context, and not the device, never creates one on a GPU that the caller does not use.
DeviceScope::DeviceScope(int index) {
  static const auto get_context = reinterpret_cast<decltype(&cuCtxGetCurrent)>(driver_function("cuCtxGetCurrent"));
  thread_local std::pair<int, CUcontext> selected{-1, nullptr};  // the latest device, and its context
  CUcontext previous = nullptr, current = nullptr;
  get_context(&previous);
  if (selected == std::pair(index, previous)) return;
  check(cudaSetDevice(index), "selecting the GPU");
  get_context(&current);
  selected = {index, current};
  switched_ = previous != current;
  previous_context_ = previous;
}

DeviceScope::~DeviceScope() {
  if (!switched_) return;
  void* set_context = nullptr;
  cudaGetDriverEntryPointByVersion("cuCtxSetCurrent", &set_context, 12000, cudaEnableDefault, nullptr);
  if (set_context) reinterpret_cast<decltype(&cuCtxSetCurrent)>(set_context)(static_cast<CUcontext>(previous_context_));
}

}  // namespace gemm8::detail::cuda

// What this processor can run.
#include "cpu/microkernel.h"
#include "plan/backends.h"

namespace gemm8::detail::cpu {

const std::vector<const Microkernel*>& microkernels() {
  static const auto supported = [] {
    std::vector<const Microkernel*> list;
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) list.push_back(&kAvx2);
#endif
    list.push_back(&kPortable);
    return list;
  }();
  return supported;
}

const DeviceInfo& device_info() {
  static const DeviceInfo info{.name = "the CPU"};
  return info;
}

BackendStatus status() { return {"cpu", true, std::string("microkernel ") + microkernels().front()->name}; }

}  // namespace gemm8::detail::cpu

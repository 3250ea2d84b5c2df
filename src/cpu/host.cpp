// What this processor can run.
#include <algorithm>
#include <atomic>

#include "cpu/microkernel.h"
#include "plan/backends.h"

namespace gemm8::detail::cpu {
namespace {
std::atomic<const Microkernel*> preferred;
}

const std::vector<const Microkernel*>& microkernels() {
  static const auto supported = [] {
    std::vector<const Microkernel*> list;
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl")) list.push_back(&kAvx512);
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) list.push_back(&kAvx2);
#elif defined(__aarch64__)
    list.push_back(&kNeon);
#endif
    list.push_back(&kPortable);
    return list;
  }();
  return supported;
}

const Microkernel& usual_microkernel() {
  const Microkernel* asked = preferred.load(std::memory_order_relaxed);
  return asked ? *asked : *microkernels().front();
}

void prefer_microkernel(std::string_view prefix) {
  const auto found = std::ranges::find_if(
      microkernels(), [&](const Microkernel* each) { return std::string_view(each->name).starts_with(prefix); });
  preferred = found == microkernels().end() ? nullptr : *found;
}

const DeviceInfo& device_info() {
  static const DeviceInfo info{.name = "the CPU"};
  return info;
}

BackendStatus status() { return {"cpu", true, std::string("microkernel ") + usual_microkernel().name}; }

}  // namespace gemm8::detail::cpu

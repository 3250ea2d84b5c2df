// What each back end provides. CMake links either the CUDA one or its stub.
#pragma once

#include <span>

#include "core/routing.h"
#include "core/training.h"
#include "plan/kernel.h"

namespace gemm8::detail {

namespace cpu {
const DeviceInfo& device_info();
BackendStatus status();
void prefer_microkernel(std::string_view prefix);
void add_kernels(KernelTable& table);
void launch(const Cast& cast, const Context& context);
void launch(const TwoWayCast& cast, const Context& context);
void launch(const Activating& pass, const Context& context);
void launch(std::span<const Copy> copies, const Context& context);
void launch(const Sorting& sorting, const Context& context);
void launch(const Mixing& mixing, const Context& context);
void launch(const Packing& packing, const Context& context);
/// A copy from 4 bits.
void restore(const Copy& copy, const Context& context);
}  // namespace cpu

namespace cuda {
/// Refuses a device that is missing or too old.
const DeviceInfo& device_info(int index);
std::vector<BackendStatus> statuses();
void add_kernels(KernelTable& table);
std::size_t scratch_bytes(const Cast& cast);
std::size_t scratch_bytes(const TwoWayCast& cast);
void launch(const Cast& cast, const Context& context);
void launch(const TwoWayCast& cast, const Context& context);
void launch(const Activating& pass, const Context& context);
void launch(std::span<const Copy> copies, const Context& context);
void launch(const Sorting& sorting, const Context& context);
void launch(const Mixing& mixing, const Context& context);
std::size_t scratch_bytes(const Packing& packing);
void launch(const Packing& packing, const Context& context);
void restore(const Copy& copy, const Context& context);
/// Of one matrix, exactly, into aligned and padded rows. e2m1 is multiplied by its groups' scales. Integers have
/// one for each row, which `scales` receives in fp32, times the outer scale.
void widen_codes(const Copy& copy, const Matrix& scales, const Context& context);

/// For a few tokens, two launches can stand for all of a mixture's steps, if none of those repacks an input.
bool can_stream(const Mixture& mixture, const DeviceInfo& device);
bool gains_by_streaming(const Mixture& mixture);
std::size_t scratch_bytes(const Mixture& mixture);
void launch(const Mixture& mixture, const Context& context);

/// Makes a device current on this thread for a while, with a context even if the thread had none.
class DeviceScope {
 public:
  explicit DeviceScope(int index);
  ~DeviceScope();
  DeviceScope(const DeviceScope&) = delete;
  DeviceScope& operator=(const DeviceScope&) = delete;

 private:
  void* previous_context_ = nullptr;
  bool switched_ = false;
};
}  // namespace cuda

}  // namespace gemm8::detail

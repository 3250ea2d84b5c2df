// Picks a kernel and its configuration from the table.
#pragma once

#include "plan/kernel.h"

namespace gemm8::detail {

/// Refuses a problem that no kernel of its back end can compute.
GEMM8_API std::vector<Candidate> candidates(const Problem& problem, const DeviceInfo& device);

/// What the kernels that might serve the problem read, taken together.
Layouts layouts_read(const Problem& problem, const DeviceInfo& device);

struct Choice {
  Config config;
  bool tuned = false;
};
/// The candidate that the tuning table names, or else the one with the lowest estimate.
GEMM8_API Choice choose(const Problem& problem, const DeviceInfo& device);
/// The kernel that a configuration names. Refuses one that is not legal for the problem.
GEMM8_API const Kernel& legal_kernel(const Config& config, const Problem& problem, const DeviceInfo& device);

/// The prefix that `restrict_kernels` was last given.
std::string kernel_restriction();

/// Changes whenever `choose` may answer differently.
unsigned choice_generation();
void invalidate_choices();

const DeviceInfo& device_info(Device device);

}  // namespace gemm8::detail

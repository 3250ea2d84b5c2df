// The cost model: how long a configuration should take.
#pragma once

#include "cuda/hopper/cost_model.h"
#include "cuda/hopper/variant.h"
#include "plan/kernel.h"

namespace gemm8::detail::hopper {

double estimate_microseconds(const Variant& variant, const Problem& problem, const DeviceInfo& device,
                             const Config& config, const CostModel& model = {});

}  // namespace gemm8::detail::hopper

// Validation: from the caller's views to problems, or to an `Error` that says what is wrong.
#pragma once

#include "core/norm.h"
#include "core/problem.h"
#include "core/routing.h"
#include "core/training.h"
#include "gemm8/activate.h"
#include "gemm8/experts.h"

namespace gemm8::detail {

GEMM8_API Problem describe(const Matmul& product);
GEMM8_API Cast describe(const Quantize& quantization);
Cast describe(const Normalize& normalization);
TwoWayCast describe(const QuantizeBothWays& quantization);
Packing describe(const QuantizeWeight& quantization);
Copy describe(const Dequantize& dequantization);
Sorting describe(const SortByExpert& sort);
Mixing describe(const SumExperts& sum);
Activating describe(const Activate& pass);

Nonlinearity nonlinearity_of(Activation activation, const GateClamp& clamp);

}  // namespace gemm8::detail

// What tests, benchmarks and the Python package may ask of the planner. Not part of the public API.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "gemm8/plan.h"
#include "plan/config.h"

namespace gemm8::detail {

struct Candidate {
  Config config;
  double microseconds;  // the cost model's estimate
};

/// Every legal way to run the product on its device. With `Backend::cublaslt`, cuBLASLt's first 8 algorithms.
GEMM8_API std::vector<Candidate> candidates(const Matmul& product);
/// The plan that runs one of `candidates(product)`.
GEMM8_API Plan plan_with(const Matmul& product, const Config& config);

/// The names in the kernel table that this device can run.
GEMM8_API std::vector<std::string_view> kernel_names(Device device);
/// Makes `plan` choose among kernels whose name starts with `prefix`, on devices that have one. "" lifts the limit.
GEMM8_API void restrict_kernels(const std::string& prefix);

/// The checks of `plan` that need no device, for tensors that are only traced.
GEMM8_API void validate(const Matmul& product);
GEMM8_API void validate(const Quantize& quantization);
GEMM8_API void validate(const QuantizeBothWays& quantization);
GEMM8_API void validate(const QuantizeWeight& quantization);
GEMM8_API void validate(const Dequantize& dequantization);
GEMM8_API void validate(const SortByExpert& sort);
GEMM8_API void validate(const SumExperts& sum);
GEMM8_API void validate(const Activate& pass);

/// The row stride that kernels read best for an operand of `k` columns.
GEMM8_API std::int64_t operand_pitch(std::int64_t k, DType dtype);

struct BackendStatus {
  std::string name;  // "cpu", "cuda:0" (or "cuda" when there is none), "cublaslt"
  bool available;
  std::string detail;  // what it is, or why it is missing
};
GEMM8_API std::vector<BackendStatus> backends();

}  // namespace gemm8::detail

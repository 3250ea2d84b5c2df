// Planning an operation, and running the plan.
#pragma once

#include <memory>
#include <string>

#include "gemm8/activate.h"
#include "gemm8/experts.h"
#include "gemm8/matmul.h"
#include "gemm8/quantize.h"

struct CUstream_st;

namespace gemm8 {

/// Scratch memory on the tensors' device, aligned to 16 bytes. Calls that may run at the same time each need their own.
struct Workspace {
  void* data = nullptr;
  std::size_t bytes = 0;
};

/// Where work runs: a `cudaStream_t` for CUDA tensors, a number of threads for CPU tensors.
struct Stream {
  Stream(CUstream_st* cuda = nullptr) : cuda(cuda) {}

  CUstream_st* cuda;
  int cpu_threads = 0;  ///< 0 is OpenMP's default.
};

// In layers.h, with their `plan`.
struct Linear;
struct Mlp;
struct Moe;

namespace detail {
struct PlanState;
}

/// The kernels chosen for one layout of an operation. It holds no pointer to the tensors and never changes, so any
/// thread may run it, on any tensors with the same shapes, strides, types, device and 16-byte alignment.
class GEMM8_API Plan {
 public:
  explicit Plan(std::shared_ptr<const detail::PlanState> state) : state_(std::move(state)) {}

  std::size_t workspace_bytes() const;
  /// Every step that `run` takes, a line each.
  std::string explain() const;

  /// On a GPU these queue the work and return: they never allocate device memory, synchronise or read from the device.
  void run(const Matmul& product, Workspace workspace = {}, Stream stream = {}) const;
  void run(const Quantize& quantization, Workspace workspace = {}, Stream stream = {}) const;
  void run(const QuantizeBothWays& quantization, Workspace workspace = {}, Stream stream = {}) const;
  void run(const QuantizeWeight& quantization, Workspace workspace = {}, Stream stream = {}) const;
  void run(const Dequantize& dequantization, Workspace workspace = {}, Stream stream = {}) const;
  void run(const SortByExpert& sort, Workspace workspace = {}, Stream stream = {}) const;
  void run(const SumExperts& sum, Workspace workspace = {}, Stream stream = {}) const;
  void run(const Activate& pass, Workspace workspace = {}, Stream stream = {}) const;
  void run(const Linear& layer, Workspace workspace = {}, Stream stream = {}) const;
  void run(const Mlp& layer, Workspace workspace = {}, Stream stream = {}) const;
  void run(const Moe& layer, Workspace workspace = {}, Stream stream = {}) const;

 private:
  friend struct detail::PlanState;

  std::shared_ptr<const detail::PlanState> state_;
};

/// These validate, or throw `Error`. Data pointers may still be null; they then count as aligned.
GEMM8_API Plan plan(const Matmul& product);
GEMM8_API Plan plan(const Quantize& quantization);
GEMM8_API Plan plan(const QuantizeBothWays& quantization);
GEMM8_API Plan plan(const QuantizeWeight& quantization);
GEMM8_API Plan plan(const Dequantize& dequantization);
GEMM8_API Plan plan(const SortByExpert& sort);
GEMM8_API Plan plan(const SumExperts& sum);
GEMM8_API Plan plan(const Activate& pass);

GEMM8_API const char* version();

}  // namespace gemm8

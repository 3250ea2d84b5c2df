// A layer as the operations that compute it, in order, with the tensors between them laid out in the workspace.
#pragma once

#include "gemm8/layers.h"
#include "plan/sequence.h"

namespace gemm8::detail::layers {

class Chain {
 public:
  /// Temporaries lie in `workspace`, which is null or a `stand_in`. A chain's addresses are never read.
  Chain(Device device, void* workspace, std::size_t most_steps)
      : device_(device), workspace_(static_cast<std::byte*>(workspace)) {
    steps_.reserve(most_steps);
  }

  /// A temporary that a later step multiplies, with its rows padded as the kernels read them best.
  MutableView operand(DType dtype, const Dims& shape);
  /// A temporary for the scales of a tensor of this shape.
  MutableView scales(const Dims& shape, Scaling scaling);
  MutableView indices(const Dims& shape);

  template <class Operation>
  void add(const Operation& operation, const char* a = nullptr, const char* b = nullptr) {
    steps_.emplace_back(operation, a, b);
  }

  std::span<const Step> steps() const { return steps_; }
  std::size_t temporaries_bytes() const { return bytes_; }

 private:
  MutableView placed(MutableView layout, std::int64_t elements);

  Device device_;
  std::byte* workspace_;
  std::size_t bytes_ = 0;
  std::vector<Step> steps_;
};

/// These check what the steps could not refuse in the caller's words. Each step has its own checks still to pass.
GEMM8_API Chain chain_of(const Linear& layer, void* workspace = nullptr);
GEMM8_API Chain chain_of(const Mlp& layer, void* workspace = nullptr);
GEMM8_API Chain chain_of(const Moe& layer, void* workspace = nullptr);

/// The checks of `plan_chain` that need no device, for tensors that are only traced.
GEMM8_API void validate(const Chain& chain);
/// The Python package passes a `plan_product` of its own, which may tune the product or force its config.
GEMM8_API Plan plan_chain(const Chain& chain, Plan (*plan_product)(const Matmul&) = gemm8::plan);
GEMM8_API std::size_t max_workspace_bytes(const Chain& chain, const DeviceInfo& device);

}  // namespace gemm8::detail::layers

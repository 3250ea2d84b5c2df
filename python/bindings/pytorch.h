// All that the binding knows of PyTorch. It goes through Python and DLPack, so no version of PyTorch is built in.
#pragma once

#include <nanobind/nanobind.h>

#include <optional>

#include "gemm8/gemm8.h"

namespace nb = nanobind;

namespace gemm8::python::pytorch {

/// Imports torch. Comes before every other function here.
void load();

bool is_tensor(nb::handle object);
/// A Tensor or a Parameter, not a subclass that may have its own idea of an operator.
bool is_plain_tensor(nb::handle object);
/// Not even a Parameter.
bool is_bare_tensor(nb::handle object);
bool is_negated(nb::handle tensor);
bool is_grad_enabled();
bool requires_grad(nb::handle tensor);
/// The count of its writes. Null for an inference tensor, which keeps none.
nb::object version_of(nb::handle tensor);
/// Tells autograd that the tensor was written.
void increment_version(nb::handle tensor);

/// Empty unless the tensor is dense, has memory on the CPU or a CUDA device, and has a type and rank that gemm8 takes.
std::optional<View> view_of(nb::handle tensor);
/// Empty if gemm8 has no such type.
std::optional<DType> dtype_of(nb::handle torch_dtype);

/// A tensor from PyTorch's allocator, and its address.
struct Allocation {
  nb::object tensor;
  void* data;
};
Allocation allocate(DType dtype, Device device, const Dims& shape, const Dims& strides);

/// The device's current stream, or the CPU's number of threads.
Stream current_stream(Device device);

}  // namespace gemm8::python::pytorch

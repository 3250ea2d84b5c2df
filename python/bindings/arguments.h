// Python's options as the library's types, and values as text for errors.
#pragma once

#include <string>

#include "pytorch.h"

namespace gemm8::python {

inline bool is_fp8(DType dtype) { return dtype == DType::e4m3 || dtype == DType::e5m2; }
inline bool is_8bit(DType dtype) { return is_fp8(dtype) || dtype == DType::int8; }
inline bool is_index(DType dtype) { return dtype == DType::int32 || dtype == DType::int64; }

// These throw an Error that names the argument and lists what it may be.
DType parse_dtype(const char* name, nb::handle value);
Scaling parse_scaling(nb::handle value);
Activation parse_activation(nb::handle value);
Accumulate parse_accumulate(nb::handle value);
Backend parse_backend(nb::handle value);
float parse_number(const char* name, nb::handle value);
bool parse_flag(const char* name, nb::handle value);

/// How a layer quantises its input.
enum class InputScaling : std::uint8_t { none, automatic, tensor, row, group, block };
InputScaling parse_input_scaling(nb::handle value);

std::string text(const Dims& shape);
std::string text(nb::handle value);
std::string type_text(nb::handle value);

}  // namespace gemm8::python

// Python's options as the library's types, and values as text for errors.
#pragma once

#include <string>

#include "core/problem.h"
#include "parameters.h"

namespace gemm8::python {

inline bool is_index(DType dtype) { return dtype == DType::int32 || dtype == DType::int64; }
/// Whether an operand or a result can have it.
inline bool is_number(DType dtype) { return dtype <= DType::fp32; }

// These throw an Error that names the argument and lists what it may be.
DType parse_dtype(Argument value);
DType parse_four_bit_format(Argument value);
Scaling parse_scaling(Argument value);
InputScaling parse_input_scaling(Argument value);
detail::NormKind parse_norm(Argument value);
/// Also sets `clamp`, if the value is a result of `gemm8.clamped_swiglu`.
Activation parse_activation(Argument value, GateClamp& clamp);
Accumulate parse_accumulate(Argument value);
Backend parse_backend(Argument value);
float parse_number(Argument value);
int parse_count(Argument value);
bool parse_flag(Argument value);

Error type_error(Argument value, const char* wanted);

std::string text(const Dims& shape);
std::string text(nb::handle value);
std::string type_text(nb::handle value);

}  // namespace gemm8::python

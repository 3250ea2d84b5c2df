#include "arguments.h"

#include <nanobind/stl/string_view.h>

#include <algorithm>
#include <initializer_list>
#include <span>
#include <string_view>
#include <utility>

#include "core/activation.h"

namespace gemm8::python {
namespace {

template <typename Value>
struct Choice {
  std::string_view name;  // empty for None
  Value value;
};

template <typename Value>
Value choose(Argument value, std::span<const Choice<Value>> choices) {
  std::string_view given;
  if (value.is_none() || (nb::try_cast(value, given) && !given.empty())) {
    for (const auto& choice : choices) {
      if (choice.name == given) return choice.value;
    }
  }
  std::string list;
  for (const auto& choice : choices) {
    if (!list.empty()) list += &choice == &choices.back() ? " or " : ", ";
    list += choice.name.empty() ? "None" : std::string("'").append(choice.name) + "'";
  }
  throw Error(std::string(value.name) + " is " + nb::repr(value).c_str() + ". Use " + list + ".");
}

template <typename Value>
Value choose(Argument value, std::initializer_list<Choice<Value>> choices) {
  return choose<Value>(value, std::span(choices));
}

constexpr auto kActivationChoices = [] {
  std::array<Choice<Activation>, detail::kActivations.size()> choices{};
  std::ranges::transform(detail::kActivations, choices.begin(), [](const detail::NamedActivation& activation) {
    return Choice<Activation>{activation.name, activation.value};
  });
  return choices;
}();

/// Reads what follows the bracket in "clamped_swiglu(limit,alpha,up_offset)".
bool read_clamp(const std::string& numbers, GateClamp& clamp) {
  const char* next = numbers.c_str();
  for (const auto& [field, mark] : {std::pair(&clamp.limit, ','), {&clamp.alpha, ','}, {&clamp.up_offset, ')'}}) {
    char* end = nullptr;
    *field = static_cast<float>(PyOS_string_to_double(next, &end, nullptr));  // strtod obeys the locale
    if (end == next) {
      PyErr_Clear();
      return false;
    }
    if (*end != mark) return false;
    next = end + 1;
  }
  return next == numbers.c_str() + numbers.size();
}

}  // namespace

DType parse_dtype(Argument value) {
  if (const auto dtype = pytorch::dtype_of(value); dtype && is_number(*dtype)) return *dtype;
  throw Error(std::string(value.name) + " is " + nb::repr(value).c_str() +
              ". gemm8 works with torch.float8_e4m3fn, float8_e5m2, int8, bfloat16, float16 and float32.");
}

DType parse_four_bit_format(Argument value) {
  using enum DType;
  return choose<DType>(value, {{"int4", int4}, {"uint4", uint4}, {"e2m1", e2m1}});
}

Scaling parse_scaling(Argument value) {
  using enum Scaling;
  return choose<Scaling>(value, {{"tensor", tensor}, {"row", row}, {"group", group}, {"block", block}});
}

InputScaling parse_input_scaling(Argument value) {
  using enum InputScaling;
  return choose<InputScaling>(
      value, {{"auto", automatic}, {"tensor", tensor}, {"row", row}, {"group", group}, {"block", block}, {"", none}});
}

detail::NormKind parse_norm(Argument value) {
  using enum detail::NormKind;
  return choose<detail::NormKind>(value, {{"rms", rms}, {"layer", layer}});
}

Activation parse_activation(Argument value, GateClamp& clamp) {
  if (value.is_none()) return Activation::none;
  constexpr std::string_view kClamped = "clamped_swiglu(";
  std::string_view given;
  if (nb::try_cast(value, given) && given.starts_with(kClamped) &&
      read_clamp(std::string(given.substr(kClamped.size())), clamp))
    return Activation::clamped_swiglu;
  return choose<Activation>(value, kActivationChoices);
}

Accumulate parse_accumulate(Argument value) {
  using enum Accumulate;
  return choose<Accumulate>(value, {{"precise", precise}, {"exact", exact}, {"fast", fast}});
}

Backend parse_backend(Argument value) {
  using enum Backend;
  return choose<Backend>(value, {{"auto", automatic}, {"native", native}, {"cublaslt", cublaslt}});
}

float parse_number(Argument value) {
  double number = 0;
  // A tensor would convert too, by waiting for its device.
  if (!pytorch::is_tensor(value) && nb::try_cast(value, number)) return static_cast<float>(number);
  throw type_error(value, "a number");
}

int parse_count(Argument value) {
  int count = 0;
  if (!pytorch::is_tensor(value) && nb::try_cast(value, count)) return count;
  throw type_error(value, "a whole number below 2^31");
}

bool parse_flag(Argument value) {
  bool flag = false;
  if (nb::try_cast(value, flag)) return flag;
  throw Error(std::string(value.name) + " is " + nb::repr(value).c_str() + ". Use True or False.");
}

Error type_error(Argument value, const char* wanted) {
  return Error(std::string(value.name) + " has type " + type_text(value) + ". Use " + wanted + ".");
}

std::string text(const Dims& shape) {
  std::string sizes;
  for (const std::int64_t size : shape) sizes += (sizes.empty() ? "" : ", ") + std::to_string(size);
  return "[" + sizes + "]";
}

std::string text(nb::handle value) { return nb::str(value).c_str(); }

std::string type_text(nb::handle value) { return nb::inst_name(value).c_str(); }

}  // namespace gemm8::python

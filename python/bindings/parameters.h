// A function's parameters are listed once, as text. The binding finds its arguments in that list by name, while it is
// compiled, and Python makes the operators' schemas from the same list.
#pragma once

#include <string_view>

#include "pytorch.h"

namespace gemm8::python {

/// A value, with the name that errors give it.
struct Argument : nb::handle {
  Argument called(const char* other_name) const { return {*this, other_name}; }

  const char* name;
};

/// The arguments of one call. `kParameters` is "type name, type name, ...", with the types of a PyTorch schema and two
/// more: `Scale` is a tensor, a number or None, and `Tensor!` is a tensor that the function writes. A `+`
/// after the type of a weight's scale says that it may also be the `GroupScales` of a 4-bit weight.
template <const char* kParameters>
class Arguments {
 public:
  struct Name {
    consteval Name(const char* text) : text(text) {
      for (std::string_view rest = kParameters;; ++position) {
        const std::size_t comma = rest.find(',');
        const std::string_view parameter = rest.substr(0, comma);
        if (parameter.substr(parameter.rfind(' ') + 1) == text) return;
        if (comma == std::string_view::npos) throw Error("no such parameter");  // stops the compiler
        rest.remove_prefix(comma + 1);
      }
    }

    const char* text;
    std::size_t position = 0;
  };

  explicit Arguments(const nb::tuple& values) : values_(values), count_(values.size()) {}

  /// Those that the caller left off the end are None.
  Argument operator[](Name name) const {
    return {name.position < count_ ? nb::handle(values_[name.position]) : nb::handle(Py_None), name.text};
  }

 private:
  const nb::tuple& values_;
  std::size_t count_;
};

}  // namespace gemm8::python

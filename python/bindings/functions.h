// The functions of gemm8._core, by the file that defines them.
#pragma once

#include <utility>

#include "call.h"

namespace gemm8::python {

void define_operations(nb::module_& module);
void define_layers(nb::module_& module);
void define_inspection(nb::module_& module);
void define_tuning(nb::module_& module);

/// The entry of the tuning table that a product would use, as a dict; None if it has nothing to tune.
nb::object tuning_case(Call& call, const Matmul& product, const nb::object& out);

inline Device device_at(std::optional<int> cuda_index) {
  return cuda_index ? Device::cuda(*cuda_index) : Device::cpu();
}

/// Raises gemm8.Error on behalf of a public function.
[[noreturn]] void raise(const char* function, const Error& error);

/// Defines `name(route, arguments)`, which spreads the tuple over the function's parameters, with None for any left
/// over. It returns NotImplemented for a call that must go through the dispatcher. Errors give `public_name`, if any.
template <typename... Handles>
void define(nb::module_& module, const char* name, nb::object (*function)(Call&, Handles...),
            const char* public_name = nullptr) {
  module.def(
      name, [name = public_name ? public_name : name, function](Route route, const nb::tuple& arguments) -> nb::object {
        const std::size_t count = arguments.size();
        const auto argument = [&](std::size_t i) { return i < count ? nb::handle(arguments[i]) : nb::handle(Py_None); };
        try {
          Call call(route);
          return [&]<std::size_t... I>(std::index_sequence<I...>) {
            return function(call, argument(I)...);
          }(std::index_sequence_for<Handles...>{});
        } catch (const NeedsDispatcher&) {
          return nb::not_implemented();
        } catch (const Error& error) {
          raise(name, error);
        }
      });
}

}  // namespace gemm8::python

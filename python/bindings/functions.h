// The functions of gemm8._core, by the file that defines them.
#pragma once

#include "call.h"

namespace gemm8::python {

void define_operations(nb::module_& module);
void define_layers(nb::module_& module);
void define_training(nb::module_& module);
void define_inspection(nb::module_& module);
void define_tuning(nb::module_& module);

/// The entry of the tuning table that a product would use, as a dict; None if it has nothing to tune.
nb::object tuning_case(const Matmul& product);
/// A product that the tuner can launch many times with one call from Python.
nb::object planned_product(const Matmul& product);

inline Device device_at(std::optional<int> cuda_index) {
  return cuda_index ? Device::cuda(*cuda_index) : Device::cpu();
}

/// Raises gemm8.Error on behalf of a public function.
[[noreturn]] void raise(const char* function, const Error& error);

/// Defines `name(route, arguments)`, and puts the list of its parameters in the module's `parameters`. It returns
/// NotImplemented for a call that must go through the dispatcher. Errors give `public_name`, if there is one.
template <const char* kParameters>
void define(nb::module_& module, const char* name, nb::object (*function)(Call&, Arguments<kParameters>),
            const char* public_name = nullptr) {
  module.attr("parameters")[name] = kParameters;
  module.def(name,
             [name = public_name ? public_name : name, function](Route route, const nb::tuple& values) -> nb::object {
               try {
                 const Arguments<kParameters> arguments(values);
                 Call call(route, false);
                 nb::object result = function(call, arguments);
                 if (!call.awaits_copies()) return result;
                 Call with_copies(route, true);
                 return function(with_copies, arguments);
               } catch (const NeedsDispatcher&) {
                 return nb::not_implemented();
               } catch (const Error& error) {
                 raise(name, error);
               }
             });
}

}  // namespace gemm8::python

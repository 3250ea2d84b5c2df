#include "core/activation.h"
#include "functions.h"
#include "gemm8/process.h"

namespace gemm8::python {

void raise(const char* function, const Error& error) {
  const nb::object type = nb::module_::import_("gemm8._error").attr("Error");
  PyErr_Format(type.ptr(), "gemm8.%s: %s", function, error.reason());
  throw nb::python_error();
}

}  // namespace gemm8::python

NB_MODULE(_core, module) {
  using namespace gemm8::python;
  nb::set_leak_warnings(false);  // PyTorch's operator registry holds the functions until the process has ended
  pytorch::load();
  module.attr("version") = gemm8::version();
  nb::dict is_gated;
  for (const auto& activation : gemm8::detail::kActivations) {
    if (activation.value != gemm8::Activation::none) is_gated[activation.name] = activation.computes.gated;
  }
  module.attr("is_gated") = is_gated;
  nb::enum_<Route>(module, "Route")
      .value("direct", Route::direct)
      .value("dispatched", Route::dispatched)
      .value("traced", Route::traced)
      .value("inspected", Route::inspected);
  module.def("exchange_batch_invariant", [](bool on) { return std::exchange(settings().batch_invariant, on); });
  module.def("exchange_max_sms", [](int limit) { return std::exchange(settings().max_sms, limit); });
  module.def("exchange_dependent_launch", gemm8::exchange_dependent_launch);
  module.attr("parameters") = nb::dict();
  define_operations(module);
  define_layers(module);
  define_training(module);
  define_inspection(module);
  define_tuning(module);
}

// The planner's side door, for tests and benchmarks.
#include "plan/inspect.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "functions.h"

namespace gemm8::python {
namespace {

using detail::Config, detail::kShareNames;

std::string_view get_share(const Config& config) { return kShareNames[static_cast<int>(config.share)]; }

void set_share(Config& config, std::string_view name) {
  for (std::size_t i = 0; i < kShareNames.size(); ++i) {
    if (kShareNames[i] != name) continue;
    config.share = static_cast<detail::Share>(i);
    return;
  }
  std::string message = "share must be one of:";
  for (const std::string_view each : kShareNames) message.append(" ").append(each);
  throw nb::value_error(message.c_str());
}

nb::object replace(const Config& config, const nb::kwargs& changes) {
  nb::object copy = nb::cast(config, nb::rv_policy::copy);
  for (const auto [field, value] : changes) nb::setattr(copy, field, value);
  return copy;
}

}  // namespace

void define_inspection(nb::module_& module) {
  nb::class_<Config>(module, "Config")
      .def_ro("kernel", &Config::kernel)
      .def_rw("tile_n", &Config::tile_n)
      .def_rw("splits", &Config::splits)
      .def_prop_rw("share", get_share, set_share)
      .def_rw("stages", &Config::stages)
      .def_rw("blocks", &Config::blocks)
      .def_rw("band", &Config::band)
      .def_rw("prefetch_steps", &Config::prefetch_steps)
      .def("replace", replace)
      .def("__eq__", &Config::operator==, nb::is_operator())
      .def("__repr__", [](const Config& config) { return detail::to_string(config); });
  nb::class_<detail::Candidate>(module, "Candidate")
      .def_ro("config", &detail::Candidate::config)
      .def_ro("microseconds", &detail::Candidate::microseconds);
  nb::class_<detail::BackendStatus>(module, "BackendStatus")
      .def_ro("name", &detail::BackendStatus::name)
      .def_ro("available", &detail::BackendStatus::available)
      .def_ro("detail", &detail::BackendStatus::detail);

  module.def(
      "exchange_forced_config",
      [](const std::optional<Config>& config) { return std::exchange(forced_config(), config); },
      nb::arg("config").none());
  module.def(
      "kernel_names",
      [](std::optional<int> cuda_index) {
        try {
          return detail::kernel_names(device_at(cuda_index));
        } catch (const Error& error) {
          raise("kernel_names", error);
        }
      },
      nb::arg("cuda_index").none());
  module.def("restrict_kernels", detail::restrict_kernels);
  module.def("backends", detail::backends);
}

}  // namespace gemm8::python

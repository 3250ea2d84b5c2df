// The tuning table as the tuner sees it, and the hook through which products reach the tuner.
#include "plan/tuning.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>

#include "functions.h"

namespace gemm8::python {
namespace {

namespace tuning = detail::tuning;
using CudaIndex = std::optional<int>;

thread_local PyObject* tuner = nullptr;  // owned, but not by a type whose destructor would run without the GIL

nb::object set_tuner(nb::object callback) {
  PyObject* previous = std::exchange(tuner, callback.is_none() ? nullptr : callback.release().ptr());
  return previous ? nb::steal(previous) : nb::none();
}

nb::dict to_dict(const tuning::Case& key) {
  nb::dict fields;
  tuning::visit_fields(key, [&](const char* name, const auto& field) { fields[name] = field; });
  return fields;
}

tuning::Case to_case(const nb::dict& fields) {
  tuning::Case key;
  tuning::visit_fields(key,
                       [&]<class Field>(const char* name, Field& field) { field = nb::cast<Field>(fields[name]); });
  return key;
}

/// It points into the tensors that it was made from, so its owner keeps those alive.
struct PlannedProduct {
  Matmul product;
  Plan plan;
};

/// Runs the product once for each (b, scale_b). The GIL is given up only once, so other threads cannot space them out.
void run_with_weights(const PlannedProduct& planned, const nb::list& weights) try {
  if (weights.size() == 0) return;
  Call call(Route::inspected, true);
  std::vector<Matmul> products;
  for (const nb::handle weight : weights) {
    const auto [b, scale_b] = std::pair(nb::object(weight[0]), nb::object(weight[1]));
    Matmul& product = products.emplace_back(planned.product);
    const Weight read = call.weight({b, "b"}, {scale_b, "scale_b"});
    product.b = read.data, product.scale_b = read.scale, product.groups_b = read.groups;
  }
  call.run_each(planned.plan, products);
} catch (const Error& error) {
  raise("autotune", error);
}

/// The reason for a failure may quote a damaged file, which need not be UTF-8.
nb::object save(CudaIndex cuda) {
  const std::string reason = tuning::save(device_at(cuda));
  return nb::bytes(reason.data(), reason.size()).attr("decode")("utf-8", "replace");
}

// The library warns while it plans, which the binding does with the GIL held.
void warn(const std::string& message) {
  if (PyErr_WarnFormat(PyExc_RuntimeWarning, 1, "%s", message.c_str()) < 0) throw nb::python_error();
}

}  // namespace

bool has_tuner() { return tuner != nullptr; }

void offer_to_tuner(const Matmul& product) {
  if (!tuner || forced_config()) return;
  const Device device = product.a.device;
  const auto key = tuning::case_of(product);
  if (!key || tuning::has_entry(device, *key)) return;
  const nb::object callback = set_tuner(nb::none());
  try {
    callback(device.is_cuda() ? CudaIndex(device.index()) : std::nullopt, to_dict(*key));
  } catch (...) {
    set_tuner(callback);
    throw;
  }
  set_tuner(callback);
}

nb::object tuning_case(const Matmul& product) {
  const auto key = tuning::case_of(product);
  return key ? nb::object(to_dict(*key)) : nb::none();
}

nb::object planned_product(const Matmul& product) { return nb::cast(PlannedProduct{product, plan_product(product)}); }

void define_tuning(nb::module_& module) {
  nb::class_<PlannedProduct>(module, "PlannedProduct").def("run", run_with_weights);
  tuning::on_warning(warn);
  const auto index = nb::arg("cuda_index").none();
  module.def("set_tuner", set_tuner, nb::arg("tuner").none());
  module.def("tuning_token_range", tuning::token_range);
  module.def(
      "is_tuned", [](CudaIndex cuda, const nb::dict& key) { return tuning::has_entry(device_at(cuda), to_case(key)); },
      index, nb::arg("case"));
  module.def(
      "record_tuning",
      [](CudaIndex cuda, const nb::dict& key, const std::optional<detail::Config>& winner) {
        tuning::record(device_at(cuda), to_case(key), winner);
      },
      index, nb::arg("case"), nb::arg("config").none());
  module.def("save_tuning", save, index);
  module.def("tuning_path", [](CudaIndex cuda) { return tuning::path(device_at(cuda)); }, index);
  module.def("forget_tuning", tuning::forget);
}

}  // namespace gemm8::python

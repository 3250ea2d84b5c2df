#include "call.h"

#include <algorithm>

#include "arguments.h"
#include "core/formats.h"
#include "plan/inspect.h"

namespace gemm8::python {
namespace {

Dims to_dims(const std::string& name, nb::handle sizes) {
  if (nb::len(sizes) > Dims::kMaxRank) {
    throw Error(name + " has " + std::to_string(nb::len(sizes)) + " axes, but the limit is " +
                std::to_string(Dims::kMaxRank) + ". Merge some of its batch axes.");
  }
  Dims dims;
  for (const nb::handle size : sizes) dims.push_back(nb::cast<std::int64_t>(size));
  return dims;
}

DType dtype_of(const std::string& name, nb::handle tensor) {
  return parse_dtype(("the dtype of " + name).c_str(), tensor.attr("dtype"));
}

View read_layout(const std::string& name, nb::handle layout) {
  const auto dtype = pytorch::dtype_of(layout.attr("dtype"));
  return {nullptr, dtype ? *dtype : dtype_of(name, layout), Device::cpu(), to_dims(name, layout.attr("shape")),
          to_dims(name, layout.attr("strides"))};
}

[[noreturn]] void refuse_unreadable(const std::string& name, nb::handle tensor) {
  if (!pytorch::dtype_of(tensor.attr("dtype"))) dtype_of(name, tensor);
  const std::string layout = text(tensor.attr("layout"));
  if (layout != "torch.strided") throw Error(name + " has layout " + layout + ". Use a dense tensor.");
  to_dims(name, tensor.attr("shape"));
  throw Error(name + " is a " + type_text(tensor) + " on " + text(tensor.attr("device")) +
              " whose memory gemm8 cannot read. Use a plain tensor on the CPU or a CUDA device.");
}

// Row-major over the first `rank` axes. Any axis after them is the slowest.
Dims dense_strides(const Dims& shape, int rank) {
  Dims strides = shape;
  std::int64_t stride = 1;
  for (int axis = rank - 1; axis >= 0; --axis) {
    strides[axis] = stride;
    stride *= std::max<std::int64_t>(shape[axis], 1);
  }
  if (rank < shape.size()) strides[rank] = stride;
  return strides;
}

}  // namespace

Settings& settings() {
  static Settings current;
  return current;
}

void apply_settings(Matmul& product) {
  product.batch_invariant = settings().batch_invariant;
  product.max_sms = settings().max_sms;
}

std::optional<detail::Config>& forced_config() {
  thread_local std::optional<detail::Config> config;
  return config;
}

Plan plan_product(const Matmul& product) {
  const auto& config = forced_config();
  return config ? detail::plan_with(product, *config) : plan(product);
}

View Call::read_memory(const std::string& name, nb::handle tensor) const {
  if (!pytorch::is_tensor(tensor)) throw Error(name + " has type " + type_text(tensor) + ". Use a torch.Tensor.");
  if (route_ == Route::direct && !pytorch::is_plain_tensor(tensor)) throw NeedsDispatcher{};
  if (const auto view = pytorch::view_of(tensor)) return *view;
  if (route_ == Route::direct) throw NeedsDispatcher{};
  refuse_unreadable(name, tensor);
}

View Call::read(const std::string& name, nb::handle tensor) {
  const bool traced = route_ == Route::traced;
  const View view = traced ? read_layout(name, tensor) : read_memory(name, tensor);
  if (!torch_device_.is_valid()) {
    first_name_ = name;
    torch_device_ = tensor.attr("device");
    device_ = view.device;
  } else if (traced ? !torch_device_.equal(tensor.attr("device")) : view.device != device_) {
    throw Error(name + " is on " + text(tensor.attr("device")) + ", but " + first_name_ + " is on " +
                text(torch_device_) + ". Move them to one device.");
  }
  if (route_ != Route::inspected && pytorch::needs_gradient(tensor)) {
    throw Error(name + " requires a gradient, which this function does not compute. Call it under torch.no_grad(), " +
                "or detach " + name + ".");
  }
  return view;
}

View Call::read_resolved(const std::string& name, nb::handle tensor) {
  const View view = read(name, tensor);
  if (route_ == Route::traced) return view;
  // A tensor that maps a safetensors file may start at any byte.
  const bool misaligned = reinterpret_cast<std::uintptr_t>(view.data) % detail::size_of(view.dtype) != 0;
  if (!misaligned && !pytorch::is_negated(tensor)) return view;
  return read(name, copies_.emplace_back(tensor.attr("clone")()));
}

View Call::input(const std::string& name, nb::handle tensor) {
  const View view = read_resolved(name, tensor);
  if (is_index(view.dtype)) dtype_of(name, tensor);  // throws, with the types that would do
  return view;
}

View Call::indices(const std::string& name, nb::handle tensor) {
  if (route_ == Route::traced || pytorch::is_tensor(tensor)) {
    const nb::object dtype = tensor.attr("dtype");
    if (!is_index(pytorch::dtype_of(dtype).value_or(DType::fp32))) {
      throw Error(name + " has dtype " + text(dtype) + ". Use torch.int32 or torch.int64.");
    }
  }
  return read_resolved(name, tensor);
}

std::optional<View> Call::optional_input(const std::string& name, nb::handle tensor) {
  if (tensor.is_none()) return {};
  return input(name, tensor);
}

std::optional<MutableView> Call::optional_output(const std::string& name, nb::handle tensor) {
  if (tensor.is_none()) return {};
  const std::size_t copies = copies_.size();
  const View view = input(name, tensor);
  written_.push_back({tensor, copies_.size() > copies ? nb::handle(copies_.back()) : nb::handle()});
  return writable(view);
}

Scale Call::scale(const std::string& name, nb::handle value) {
  if (value.is_none()) return {};
  const bool is_grid = route_ == Route::traced ? nb::hasattr(value, "strides") : pytorch::is_tensor(value);
  if (is_grid) return input(name, value);
  double number = 0;
  if (nb::try_cast(value, number)) return static_cast<float>(number);
  throw Error(name + " has type " + type_text(value) + ". Use a number or a torch.Tensor.");
}

Output Call::allocate(DType dtype, const Dims& shape, const Dims& strides) {
  if (route_ == Route::traced || route_ == Route::inspected) {
    return {nb::none(), {nullptr, dtype, device_, shape, strides}};
  }
  auto [tensor, data] = pytorch::allocate(dtype, torch_device_, shape, strides);
  return {owned_.emplace_back(std::move(tensor)), {data, dtype, device_, shape, strides}};
}

Output Call::allocate(DType dtype, const Dims& shape) {
  return allocate(dtype, shape, dense_strides(shape, shape.size()));
}

Output Call::allocate_padded(DType dtype, const Dims& shape, std::int64_t pitch) {
  Dims padded = shape;
  padded[shape.size() - 1] = pitch;
  return allocate(dtype, shape, dense_strides(padded, shape.size()));
}

MutableView Call::allocate_operand(DType dtype, const Dims& shape) {
  return allocate_padded(dtype, shape, detail::operand_pitch(shape[shape.size() - 1], dtype)).view;
}

Output Call::allocate_scale(const Dims& shape, Scaling scaling) {
  const Dims grid = scale_shape(shape, scaling);
  if (scaling != Scaling::group || grid.size() == 0) return allocate(DType::fp32, grid);
  // A step of K reads one scale from each of a tile's rows. With K slowest of all, batch axes also fold into the rows.
  return allocate(DType::fp32, grid, dense_strides(grid, grid.size() - 1));
}

void Call::add(const Operation& operation, std::string legend) { steps_.emplace_back(operation, std::move(legend)); }

void Call::prepare(Step& step) const {
  try {
    if (route_ == Route::traced) {
      std::visit([](const auto& operation) { detail::validate(operation); }, step.operation);
    } else if (const auto* product = std::get_if<Matmul>(&step.operation)) {
      offer_to_tuner(*product);
      step.plan = plan_product(*product);
      if (&step != &steps_.front()) detail::validate_addresses(*product);  // the first step's run checks its own
    } else {
      step.plan = std::visit([](const auto& operation) { return plan(operation); }, step.operation);
    }
  } catch (const Error& error) {
    if (step.legend.empty()) throw;
    throw Error(error.reason() + (" " + step.legend));
  }
}

void Call::run() {
  for (Step& step : steps_) prepare(step);
  if (route_ == Route::traced) return;

  // The steps share one workspace: no kernel writes before the one ahead of it has finished.
  Workspace workspace;
  for (const Step& step : steps_) workspace.bytes = std::max(workspace.bytes, step.plan->workspace_bytes());
  if (workspace.bytes > 0) {
    const View memory = allocate(DType::int8, {static_cast<std::int64_t>(workspace.bytes)}).view;
    workspace.data = const_cast<void*>(memory.data);
  }
  const Stream stream = pytorch::current_stream(device_);
  {
    const nb::gil_scoped_release release;
    for (const Step& step : steps_) {
      std::visit([&](const auto& operation) { step.plan->run(operation, workspace, stream); }, step.operation);
    }
  }
  for (const auto& [tensor, copy] : written_) {
    if (copy.is_valid()) tensor.attr("copy_")(copy);
    pytorch::increment_version(tensor);
  }
}

}  // namespace gemm8::python

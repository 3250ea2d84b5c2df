#include "call.h"

#include "arguments.h"
#include "core/four_bits.h"
#include "layers/layout.h"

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
  const nb::object dtype = tensor.attr("dtype");
  return parse_dtype({dtype, ("the dtype of " + name).c_str()});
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

/// The bytes of a 4-bit weight, as the elements that they hold.
View as_elements(const std::string& name, View bytes, DType format, int k, bool transposed) {
  const int axis = bytes.shape.size() - (transposed ? 2 : 1);
  const std::int64_t row_bytes = std::int64_t{detail::ceil_div(k, detail::kChunkCodes)} * detail::kChunkBytes;
  if (bytes.dtype != DType::uint8 || bytes.shape.size() < 2 || bytes.shape[axis] != row_bytes)
    throw Error(name + " holds " + detail::name_of(bytes.dtype) + " " + text(bytes.shape) +
                ", but 4-bit rows with a K of " + std::to_string(k) + " are " + std::to_string(row_bytes) +
                " uint8. Make it with gemm8.quantize or gemm8.Quantized4.from_codes.");
  for (int other = 0; other < bytes.shape.size(); ++other) bytes.strides[other] *= other == axis ? 1 : 2;
  bytes.dtype = format, bytes.shape[axis] = k;
  return bytes;
}

}  // namespace

Settings& settings() {
  static Settings current;
  return current;
}

std::optional<detail::Config>& forced_config() {
  thread_local std::optional<detail::Config> config;
  return config;
}

Plan plan_product(const Matmul& product) {
  const auto& config = forced_config();
  return config ? detail::plan_with(product, *config) : plan(product);
}

Plan tune_and_plan(const Matmul& product) {
  offer_to_tuner(product);
  return plan_product(product);
}

View Call::read_memory(Argument tensor) const {
  if (!pytorch::is_tensor(tensor)) throw type_error(tensor, "a torch.Tensor");
  if (route_ == Route::direct && !pytorch::is_plain_tensor(tensor)) throw NeedsDispatcher{};
  if (const auto view = pytorch::view_of(tensor)) return *view;
  if (route_ == Route::direct) throw NeedsDispatcher{};
  refuse_unreadable(tensor.name, tensor);
}

View Call::read(Argument tensor) {
  const bool traced = route_ == Route::traced;
  const View view = traced ? read_layout(tensor.name, tensor) : read_memory(tensor);
  if (!first_.is_valid()) {
    first_ = tensor;
    device_ = view.device;
  } else if (traced ? !first_.attr("device").equal(tensor.attr("device")) : view.device != device_) {
    throw Error(std::string(tensor.name) + " is on " + text(tensor.attr("device")) + ", but " + first_.name +
                " is on " + text(first_.attr("device")) + ". Move them to one device.");
  }
  if (refuses_gradients_ && pytorch::requires_grad(tensor)) {
    const std::string name = tensor.name;
    throw Error(name + " requires a gradient, which this function does not compute. Call it under torch.no_grad(), " +
                "or detach " + name + ".");
  }
  return view;
}

View Call::read_resolved(Argument tensor) {
  const View view = read(tensor);
  if (route_ == Route::traced) return view;
  // A tensor that maps a safetensors file may start at any byte.
  const bool misaligned = reinterpret_cast<std::uintptr_t>(view.data) % detail::size_of(view.dtype) != 0;
  if (!misaligned && !pytorch::is_negated(tensor)) return view;
  if (may_copy_) return read({copies_.emplace_back(tensor.attr("clone")()), tensor.name});
  awaits_copies_ = true;
  return view;
}

View Call::input(Argument tensor) {
  const View view = read_resolved(tensor);
  if (!is_number(view.dtype)) dtype_of(tensor.name, tensor);  // throws, with the types that would do
  return view;
}

View Call::indices(Argument tensor) {
  if (route_ == Route::traced || pytorch::is_tensor(tensor)) {
    const nb::object dtype = tensor.attr("dtype");
    if (!is_index(pytorch::dtype_of(dtype).value_or(DType::fp32))) {
      throw Error(std::string(tensor.name) + " has dtype " + text(dtype) + ". Use torch.int32 or torch.int64.");
    }
  }
  return read_resolved(tensor);
}

std::optional<View> Call::optional_input(Argument tensor) {
  if (tensor.is_none()) return {};
  return input(tensor);
}

std::optional<MutableView> Call::optional_output(Argument tensor) {
  if (tensor.is_none()) return {};
  const std::size_t copies = copies_.size();
  const View view = input(tensor);
  written_.push_back({tensor, copies_.size() > copies ? nb::handle(copies_.back()) : nb::handle()});
  return writable(view);
}

Scale Call::scale(Argument value) {
  if (value.is_none()) return {};
  const bool is_grid = route_ == Route::traced ? nb::hasattr(value, "strides") : pytorch::is_tensor(value);
  if (is_grid) return input(value);
  double number = 0;
  if (nb::try_cast(nb::handle(value), number)) return static_cast<float>(number);
  throw type_error(value, "a number or a torch.Tensor");
}

std::optional<Scale> Call::optional_scale(Argument value) {
  if (value.is_none()) return {};
  return scale(value);
}

Weight Call::weight(Argument data, Argument scale) {
  enum Field : std::uint8_t { kScales, kZeros, kFactor, kFormat, kGroupSize, kK, kTransposed, kFields };
  if (!PyTuple_Check(scale.ptr()) || PyTuple_Size(scale.ptr()) != kFields)
    return {.data = input(data), .scale = this->scale(scale)};
  const auto field = [&](Field place) { return Argument{PyTuple_GetItem(scale.ptr(), place), scale.name}; };
  const View codes = as_elements(data.name, read_resolved(data), parse_four_bit_format(field(kFormat)),
                                 parse_count(field(kK)), parse_flag(field(kTransposed)));
  Groups groups{.scales = read_resolved(field(kScales)), .size = parse_count(field(kGroupSize))};
  if (!field(kZeros).is_none()) groups.zeros = read_resolved(field(kZeros));
  return {.data = codes, .scale = this->scale(field(kFactor)), .groups = groups};
}

void Call::run_each(const Plan& plan, std::span<const Matmul> products) {
  const Workspace workspace = allocate_workspace(plan.workspace_bytes());
  const Stream stream = pytorch::current_stream(device_);
  const nb::gil_scoped_release release;
  for (const Matmul& product : products) plan.run(product, workspace, stream);
}

nb::object Call::allocate(MutableView& view) const {
  if (detail::is_four_bit(view.dtype)) {
    Dims shape = view.shape;
    std::int64_t& k = shape[shape.size() - 1];
    k = detail::ceil_div(k, detail::kChunkCodes) * detail::kChunkBytes;
    MutableView bytes = detail::layers::dense_layout(DType::uint8, device_, shape);
    nb::object tensor = allocate(bytes);
    view.data = bytes.data;
    return tensor;
  }
  auto [tensor, data] = pytorch::allocate(view.dtype, device_, view.shape, view.strides);
  view.data = data;
  return std::move(tensor);
}

nb::object Call::allocate_results() {
  if (result_count_ == 0) return nb::none();
  if (result_count_ == 1) return allocate(*results_[0]);
  nb::object tensors = nb::steal(PyTuple_New(result_count_));
  if (!tensors.is_valid()) throw nb::python_error();
  for (int i = 0; i < result_count_; ++i) PyTuple_SetItem(tensors.ptr(), i, allocate(*results_[i]).release().ptr());
  return tensors;
}

Workspace Call::allocate_workspace(std::size_t bytes) {
  if (bytes == 0) return {};
  auto [tensor, data] = pytorch::allocate(DType::int8, device_, {static_cast<std::int64_t>(bytes)}, {1});
  workspace_ = std::move(tensor);
  return {data, bytes};
}

void Call::finish_writes() const {
  for (const auto& [tensor, copy] : written_) {
    if (copy.is_valid()) tensor.attr("copy_")(copy);
    pytorch::increment_version(tensor);
  }
}

}  // namespace gemm8::python

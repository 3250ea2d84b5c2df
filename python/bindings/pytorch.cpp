#include "pytorch.h"

#include <nanobind/ndarray.h>

#include <algorithm>
#include <array>

namespace gemm8::python::pytorch {
namespace {

// DLPack 1's DLPackExchangeAPI. Its functions return 0, or set a Python exception.
struct ExchangeTable {
  std::uint32_t major_version, minor_version;
  const ExchangeTable* previous;
  std::array<void*, 3> owning_conversions;
  int (*borrow_tensor)(void* object, nb::dlpack::dltensor* tensor);
  int (*current_stream)(std::int32_t device_type, std::int32_t device_index, CUstream_st** stream);
};

struct Format {
  DType dtype;
  const char* torch_name;
  std::uint8_t dlpack_code, bits;
};

constexpr std::array<Format, 10> kFormats{{{DType::e4m3, "float8_e4m3fn", 10, 8},
                                           {DType::e5m2, "float8_e5m2", 12, 8},
                                           {DType::int8, "int8", 0, 8},
                                           {DType::bf16, "bfloat16", 4, 16},
                                           {DType::fp16, "float16", 2, 16},
                                           {DType::fp32, "float32", 2, 32},
                                           {DType::int32, "int32", 0, 32},
                                           {DType::int64, "int64", 0, 64},
                                           {DType::e8m0, "float8_e8m0fnu", 14, 8},
                                           {DType::uint8, "uint8", 1, 8}}};

const ExchangeTable* exchange_table(nb::handle tensor_type) {
  const auto capsule = nb::cast<nb::capsule>(tensor_type.attr("__dlpack_c_exchange_api__"));
  const auto* table = static_cast<const ExchangeTable*>(capsule.data());
  while (table != nullptr && table->major_version != 1) table = table->previous;
  if (table == nullptr) throw Error("this PyTorch does not offer version 1 of DLPack. Upgrade gemm8.");
  return table;
}

/// None if this PyTorch lacks it.
nb::object private_function(nb::object owner, std::initializer_list<const char*> path) {
  for (const char* name : path) owner = nb::getattr(owner, name, nb::none());
  return owner;
}

// Looked up once, since a look-up costs as much as the call.
struct Torch {
  Torch() {
    for (const Format& format : kFormats) dtypes[static_cast<int>(format.dtype)] = module.attr(format.torch_name);
  }

  nb::object module = nb::module_::import_("torch");
  nb::object tensor_type = module.attr("Tensor");
  nb::object parameter_type = module.attr("nn").attr("Parameter");
  nb::object empty_strided = module.attr("empty_strided");
  // What compiled code allocates with. They skip the parser and the dispatcher, and know only the current device.
  nb::object empty_on_cpu = private_function(module, {"_C", "_dynamo", "guards", "_empty_strided_cpu"});
  nb::object empty_on_cuda = private_function(module, {"_C", "_dynamo", "guards", "_empty_strided_cuda"});
  nb::object current_cuda_index = private_function(module, {"_C", "_cuda_getDevice"});
  nb::object is_grad_enabled = module.attr("is_grad_enabled");
  nb::object get_num_threads = module.attr("get_num_threads");
  nb::object increment_version = module.attr("autograd").attr("graph").attr("increment_version");
  const ExchangeTable* table = exchange_table(tensor_type);
  std::array<nb::object, static_cast<int>(kFormats.back().dtype) + 1> dtypes;
};

// Never destroyed: the interpreter is gone by the time that destructors run.
const Torch* torch = nullptr;

nb::object to_tuple(const Dims& dims) {
  nb::object tuple = nb::steal(PyTuple_New(dims.size()));
  if (!tuple.is_valid()) throw nb::python_error();
  for (int axis = 0; axis < dims.size(); ++axis)
    PyTuple_SetItem(tuple.ptr(), axis, nb::int_(dims[axis]).release().ptr());
  return tuple;
}

nb::object empty(nb::handle dtype, Device device, const nb::object& shape, const nb::object& strides) {
  using nb::literals::operator""_a;
  if (!device.is_cuda()) {
    if (!torch->empty_on_cpu.is_none()) return torch->empty_on_cpu(shape, strides, dtype);
  } else if (!torch->empty_on_cuda.is_none() && !torch->current_cuda_index.is_none() &&
             nb::cast<int>(torch->current_cuda_index()) == device.index()) {
    return torch->empty_on_cuda(shape, strides, dtype);
  }
  const std::string name = device.is_cuda() ? "cuda:" + std::to_string(device.index()) : "cpu";
  return torch->empty_strided(shape, strides, "dtype"_a = dtype, "device"_a = name.c_str());
}

}  // namespace

void load() { torch = new Torch; }

bool is_tensor(nb::handle object) {
  return PyObject_TypeCheck(object.ptr(), reinterpret_cast<PyTypeObject*>(torch->tensor_type.ptr())) != 0;
}

bool is_plain_tensor(nb::handle object) {
  return object.type().is(torch->tensor_type) || object.type().is(torch->parameter_type);
}

bool is_bare_tensor(nb::handle object) { return object.type().is(torch->tensor_type); }

bool is_negated(nb::handle tensor) { return nb::cast<bool>(tensor.attr("is_neg")()); }

bool is_grad_enabled() { return nb::cast<bool>(torch->is_grad_enabled()); }

bool requires_grad(nb::handle tensor) { return nb::cast<bool>(tensor.attr("requires_grad")); }

nb::object version_of(nb::handle tensor) { return nb::getattr(tensor, "_version", nb::handle()); }

void increment_version(nb::handle tensor) { torch->increment_version(tensor); }

std::optional<View> view_of(nb::handle tensor) {
  nb::dlpack::dltensor borrowed;
  if (torch->table->borrow_tensor(tensor.ptr(), &borrowed) != 0) {
    PyErr_Clear();
    return {};
  }
  const bool on_cuda = borrowed.device.device_type == nb::device::cuda::value;
  if (!on_cuda && borrowed.device.device_type != nb::device::cpu::value) return {};
  if (borrowed.ndim > Dims::kMaxRank) return {};

  const Dims shape(borrowed.shape, borrowed.ndim);
  const bool is_empty = std::find(shape.begin(), shape.end(), 0) != shape.end();
  if (borrowed.data == nullptr && !is_empty) return {};

  for (const Format& format : kFormats) {
    if (format.dlpack_code != borrowed.dtype.code || format.bits != borrowed.dtype.bits) continue;
    return View(static_cast<const std::byte*>(borrowed.data) + borrowed.byte_offset, format.dtype,
                on_cuda ? Device::cuda(borrowed.device.device_id) : Device::cpu(), shape,
                Dims(borrowed.strides, borrowed.ndim));
  }
  return {};
}

std::optional<DType> dtype_of(nb::handle torch_dtype) {
  for (const Format& format : kFormats) {
    if (torch_dtype.is(torch->dtypes[static_cast<int>(format.dtype)])) return format.dtype;
  }
  return {};
}

Allocation allocate(DType dtype, Device device, const Dims& shape, const Dims& strides) {
  nb::object tensor = empty(torch->dtypes[static_cast<int>(dtype)], device, to_tuple(shape), to_tuple(strides));
  nb::dlpack::dltensor borrowed;
  if (torch->table->borrow_tensor(tensor.ptr(), &borrowed) != 0) throw nb::python_error();
  return {std::move(tensor), static_cast<std::byte*>(borrowed.data) + borrowed.byte_offset};
}

Stream current_stream(Device device) {
  Stream stream;
  if (!device.is_cuda()) {
    stream.cpu_threads = nb::cast<int>(torch->get_num_threads());
  } else if (torch->table->current_stream(nb::device::cuda::value, device.index(), &stream.cuda) != 0) {
    throw nb::python_error();
  }
  return stream;
}

}  // namespace gemm8::python::pytorch

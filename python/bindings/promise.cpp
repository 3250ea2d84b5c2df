#include "promise.h"

namespace gemm8::python {
namespace {

nb::handle synchronizer;  // owned, and never released: the interpreter is gone by the time that destructors run

}  // namespace

bool settle(nb::handle tensor) {
  if (PyTuple_Check(tensor.ptr())) {  // the `GroupScales` of a 4-bit weight
    bool settled = true;
    for (const nb::handle part : nb::borrow<nb::tuple>(tensor)) settled &= !pytorch::is_tensor(part) || settle(part);
    return settled;
  }
  if (!pytorch::is_bare_tensor(tensor)) return tensor.is_none();
  const nb::object version = pytorch::version_of(tensor);
  if (!version.is_valid()) return false;
  const nb::tuple state = nb::make_tuple(version, tensor.attr("data_ptr")());
  if (state.equal(nb::getattr(tensor, "_gemm8_settled", nb::none()))) return true;
  if (!synchronizer.is_valid() || !nb::cast<bool>(synchronizer(tensor.attr("device")))) return false;
  tensor.attr("_gemm8_settled") = state;
  return true;
}

void set_synchronizer(nb::object synchronize) { std::exchange(synchronizer, synchronize.release()).dec_ref(); }

}  // namespace gemm8::python

// One call from Python: it reads the tensors, gathers the steps, and checks them all before it runs the first.
#pragma once

#include <exception>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "plan/config.h"
#include "pytorch.h"

namespace gemm8::python {

/// How a call arrives.
enum class Route : std::uint8_t {
  direct,      ///< Straight from the caller. Any tensor but an ordinary one throws `NeedsDispatcher`.
  dispatched,  ///< From PyTorch's dispatcher, which has unwrapped what it can.
  traced,      ///< With layouts in place of tensors. Steps are only validated, and results are None.
  inspected,   ///< With real tensors, to be planned and not run. Results are None.
};

struct NeedsDispatcher : std::exception {};

/// What `gemm8.configure` sets for the whole process. The GIL guards it.
struct Settings {
  bool batch_invariant = false;
  int max_sms = 0;
};
Settings& settings();
void apply_settings(Matmul& product);

/// While this is set, it plans every product on this thread.
std::optional<detail::Config>& forced_config();
Plan plan_product(const Matmul& product);
/// Lets the tuner of this thread, if there is one, time a product that the table does not know.
void offer_to_tuner(const Matmul& product);

inline MutableView writable(const View& view) {
  return {const_cast<void*>(view.data), view.dtype, view.device, view.shape, view.strides};
}

struct Output {
  nb::object tensor;
  MutableView view;
};

class Call {
 public:
  using Operation = std::variant<Matmul, Quantize, QuantizeBothWays, Dequantize, SortByExpert, SumExperts>;

  explicit Call(Route route) : route_(route) {}

  // Arguments, under the names that errors give them. The first one read decides the device.
  View input(const std::string& name, nb::handle tensor);
  /// An input of int32 or int64.
  View indices(const std::string& name, nb::handle tensor);
  std::optional<View> optional_input(const std::string& name, nb::handle tensor);
  std::optional<MutableView> optional_output(const std::string& name, nb::handle tensor);
  /// From None, a number or a tensor.
  Scale scale(const std::string& name, nb::handle value);

  /// Whether an input is a copy that this call queued, and so not constant whatever the caller promised.
  bool copied_an_input() const { return !copies_.empty(); }

  /// A contiguous tensor that lives at least as long as the call.
  Output allocate(DType dtype, const Dims& shape);
  /// The same, but with `pitch` elements from one row to the next.
  Output allocate_padded(DType dtype, const Dims& shape, std::int64_t pitch);
  /// A temporary that a later step multiplies, with its rows padded as the kernels read them best.
  MutableView allocate_operand(DType dtype, const Dims& shape);
  /// The scales for a tensor of this shape, laid out as the kernels read them best.
  Output allocate_scale(const Dims& shape, Scaling scaling);

  /// `legend` follows the step's errors, where the library's names for the tensors are not the caller's.
  void add(const Operation& operation, std::string legend = {});
  void run();

 private:
  struct Step {
    Operation operation;
    std::string legend;
    std::optional<Plan> plan{};
  };

  struct Written {
    nb::handle tensor, copy;  // the steps write the copy, if there is one
  };

  View read(const std::string& name, nb::handle tensor);
  View read_resolved(const std::string& name, nb::handle tensor);
  View read_memory(const std::string& name, nb::handle tensor) const;
  Output allocate(DType dtype, const Dims& shape, const Dims& strides);
  void prepare(Step& step) const;

  Route route_;
  std::string first_name_;
  nb::object torch_device_;
  Device device_ = Device::cpu();
  std::vector<Step> steps_;
  std::vector<nb::object> owned_;
  std::vector<nb::object> copies_;  // of misaligned tensors, and of negated views, whose sign is only a flag
  std::vector<Written> written_;
};

}  // namespace gemm8::python

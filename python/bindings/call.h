// One call from Python: it reads the tensors and plans the operation. Only then does it allocate, copy or run anything.
#pragma once

#include <array>
#include <exception>
#include <optional>
#include <span>
#include <vector>

#include "core/addresses.h"
#include "layers/prepared.h"
#include "parameters.h"
#include "plan/inspect.h"

namespace gemm8::python {

/// How a call arrives.
enum class Route : std::uint8_t {
  direct,      ///< Straight from the caller. Any tensor but an ordinary one throws `NeedsDispatcher`.
  dispatched,  ///< From PyTorch's dispatcher, which has unwrapped what it can.
  traced,      ///< With layouts in place of tensors. The operation is only validated, and the result is None.
  inspected,   ///< With real tensors, to be planned and not run.
};

struct NeedsDispatcher : std::exception {};

/// What `gemm8.configure` sets for the whole process. The GIL guards it.
struct Settings {
  bool batch_invariant = false;
  int max_sms = 0;
};
Settings& settings();

template <class Operation>
void apply_settings(Operation& operation) {
  operation.batch_invariant = settings().batch_invariant;
  operation.max_sms = settings().max_sms;
}

/// While this is set, it plans every product on this thread.
std::optional<detail::Config>& forced_config();
Plan plan_product(const Matmul& product);
/// Lets the tuner of this thread, if there is one, time a product that the table does not know.
void offer_to_tuner(const Matmul& product);
bool has_tuner();
Plan tune_and_plan(const Matmul& product);

inline MutableView writable(const View& view) {
  return {const_cast<void*>(view.data), view.dtype, view.device, view.shape, view.strides};
}

template <class Operation>
concept Layer = requires(const Operation& operation) { detail::layers::chain_of(operation); };

class Call {
 public:
  /// Some tensors must be copied before the library can read them: misaligned ones, and negated views, whose sign is
  /// only a flag. A call that meets one, but may not copy, only validates. It is then made again, with `may_copy`.
  Call(Route route, bool may_copy)
      : route_(route),
        may_copy_(may_copy),
        refuses_gradients_(route != Route::inspected && pytorch::is_grad_enabled()) {}
  bool awaits_copies() const { return awaits_copies_; }
  /// Whether an input is a copy that this call queued, and so not constant whatever the caller promised.
  bool copied_an_input() const { return !copies_.empty(); }

  // The first argument read decides the device.
  View input(Argument tensor);
  /// An input of int32 or int64.
  View indices(Argument tensor);
  std::optional<View> optional_input(Argument tensor);
  std::optional<MutableView> optional_output(Argument tensor);
  /// From None, a number or a tensor.
  Scale scale(Argument value);
  std::optional<Scale> optional_scale(Argument value);
  /// From a tensor and its scale, or from the bytes of a 4-bit weight and their `GroupScales`.
  Weight weight(Argument data, Argument scale);

  Device device() const { return device_; }

  /// Makes `view` the next of the tensors that `run` returns. It gets its memory there, so it must not move.
  void add_result(MutableView& view, const MutableView& layout) {
    view = layout;
    results_.at(result_count_++) = &view;
  }

  /// Whether the operation is to be planned. If not, this has validated it.
  template <class Operation>
  bool proceeds(const Operation& operation) const {
    if (route_ != Route::traced && !awaits_copies_) return true;
    if constexpr (Layer<Operation>)
      detail::layers::validate(detail::layers::chain_of(operation));
    else
      detail::validate(operation);
    return false;
  }

  /// Returns None, the one result, or a tuple of them.
  template <class Operation>
  nb::object run(Operation& operation) {
    if (!proceeds(operation)) return nb::none();
    if constexpr (Layer<Operation>) {
      const auto layer = prepared(operation);
      return launch(*layer, operation, layer->plan().workspace_bytes());
    } else {
      const Plan plan = planned(operation);
      // These two write no argument.
      if constexpr (!std::is_same_v<Operation, Dequantize> && !std::is_same_v<Operation, QuantizeWeight>) {
        if (!written_.empty() && (result_count_ > 0 || plan.workspace_bytes() > 0)) check_overlaps(operation);
      }
      return launch(plan, operation, plan.workspace_bytes());
    }
  }

  /// Runs products that share a plan, and have their outputs already.
  void run_each(const Plan& plan, std::span<const Matmul> products);

 private:
  static constexpr int kMostResults = 6;

  struct Written {
    nb::handle tensor, copy;  // the operation writes the copy, if there is one
  };

  template <class Operation>
  static Plan planned(const Operation& operation) {
    if constexpr (std::is_same_v<Operation, Matmul>)
      return tune_and_plan(operation);
    else
      return plan(operation);
  }

  template <Layer Operation>
  static auto prepared(const Operation& layer) {
    using Prepared = detail::layers::Prepared<Operation>;
    if (!has_tuner() && !forced_config()) return Prepared::of(layer);
    const auto chain = detail::layers::chain_of(layer);
    detail::layers::validate(chain);  // or the tuner would time the first steps of a call that is refused
    return std::make_shared<const Prepared>(layer, detail::layers::plan_chain(chain, tune_and_plan));
  }

  template <class Runner, class Operation>
  nb::object launch(const Runner& runner, const Operation& operation, std::size_t workspace_bytes) {
    nb::object results = allocate_results();
    const Workspace workspace = allocate_workspace(workspace_bytes);
    const Stream stream = pytorch::current_stream(device_);
    {
      const nb::gil_scoped_release release;
      runner.run(operation, workspace, stream);
    }
    finish_writes();
    return results;
  }

  /// `Plan::run` would find these too, but only once the results have memory. Until then they pass for empty tensors.
  template <class Operation>
  void check_overlaps(const Operation& operation) {
    std::array<Dims, kMostResults> shapes;
    for (int i = 0; i < result_count_; ++i) shapes[i] = std::exchange(results_[i]->shape, Dims{0});
    detail::check_addresses(operation, {});
    for (int i = 0; i < result_count_; ++i) results_[i]->shape = shapes[i];
  }

  View read(Argument tensor);
  View read_resolved(Argument tensor);
  View read_memory(Argument tensor) const;
  nb::object allocate(MutableView& view) const;
  nb::object allocate_results();
  Workspace allocate_workspace(std::size_t bytes);
  void finish_writes() const;

  Route route_;
  bool may_copy_, refuses_gradients_, awaits_copies_ = false;
  Argument first_{};
  Device device_ = Device::cpu();
  std::array<MutableView*, kMostResults> results_{};
  int result_count_ = 0;
  nb::object workspace_;
  std::vector<nb::object> copies_;
  std::vector<Written> written_;
};

}  // namespace gemm8::python

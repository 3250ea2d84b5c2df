// The public `Plan`: validate, look up or make the steps, check the call against them, run.
#include <array>
#include <atomic>

#include "core/addresses.h"
#include "core/describe.h"
#include "core/text.h"
#include "gemm8/process.h"
#include "plan/backends.h"
#include "plan/choose.h"
#include "plan/dependent_launch.h"
#include "plan/sequence.h"
#include "plan/state.h"
#include "plan/tuning.h"

namespace gemm8 {
namespace detail {
namespace {

std::atomic<bool> dependent_launch = true;

template <class Operation, class... Options>
std::shared_ptr<const PlanState> make_plan(const Operation& layout, Options... options) {
  const DeviceInfo& device = device_info(layout.device);
  WorkspaceLayout workspace;
  Planned<Operation> planned{layout, StepsFor<Operation>(layout, device, workspace, options...)};
  return std::make_shared<const PlanState>(PlanState{device, std::move(planned), workspace.bytes()});
}

/// A model repeats a few layouts, and comparing one costs far less than ranking its candidates.
template <class Operation>
Plan remembered_plan(const Operation& operation, unsigned n = 0) {
  constexpr unsigned kSetBits = 5;
  struct Entry {
    std::shared_ptr<const PlanState> state;
    unsigned generation = 0;
  };
  thread_local std::array<std::array<Entry, 4>, 1U << kSetBits> sets;

  const Operation layout = layout_of(operation);
  const unsigned generation = choice_generation();
  auto& set = sets[(layout.m * 0x9E3779B1U + layout.k * 0x85EBCA77U + n * 0xC2B2AE3DU) >> (32 - kSetBits)];
  for (const Entry& entry : set)
    if (entry.state && entry.generation == generation &&
        std::get<Planned<Operation>>(entry.state->planned).layout == layout)
      return Plan(entry.state);
  Entry fresh{make_plan(layout), generation};
  std::shift_right(set.begin(), set.end(), 1);
  set.front() = std::move(fresh);
  return Plan(set.front().state);
}

template <class Call>
void run_plan(const PlanState& state, const Call& call, Workspace workspace, Stream stream) {
  auto operation = describe(call);
  const auto& steps = checked_steps(state, operation);
  check_addresses(call, checked_workspace(state, workspace));

  std::optional<cuda::DeviceScope> scope;
  if (operation.device.is_cuda()) scope.emplace(operation.device.index());
  const Context context{state.device, stream, workspace.data};
  steps.run(operation, context);
  end_run(context);
}

}  // namespace

bool uses_dependent_launch() { return dependent_launch.load(std::memory_order_relaxed); }

std::vector<Candidate> candidates(const Matmul& product) {
  const Problem layout = layout_of(describe(product));
  if (layout.empty()) return {};
  const DeviceInfo& device = device_info(layout.device);
  return candidates(ProductSteps::repacked(layout, device), device);
}

std::optional<tuning::Case> tuning::case_of(const Matmul& product) {
  const Problem layout = layout_of(describe(product));
  return layout.empty() ? std::nullopt : case_of(ProductSteps::repacked(layout, device_info(layout.device)));
}

Plan plan_with(const Matmul& product, const Config& config) {
  return Plan(make_plan(layout_of(describe(product)), &config));
}

Plan plan(const Normalize& normalization) { return remembered_plan(describe(normalization)); }

void validate(const Normalize& normalization) { describe(normalization); }
void validate(const Matmul& product) { describe(product); }
void validate(const Quantize& quantization) { describe(quantization); }
void validate(const QuantizeBothWays& quantization) { describe(quantization); }
void validate(const QuantizeWeight& quantization) { describe(quantization); }
void validate(const Dequantize& dequantization) { describe(dequantization); }
void validate(const SortByExpert& sort) { describe(sort); }
void validate(const SumExperts& sum) { describe(sum); }
void validate(const Activate& pass) { describe(pass); }

}  // namespace detail

Plan plan(const Matmul& product) {
  const detail::Problem problem = detail::describe(product);
  return detail::remembered_plan(problem, problem.n);
}
Plan plan(const Quantize& quantization) { return detail::remembered_plan(detail::describe(quantization)); }
Plan plan(const QuantizeBothWays& quantization) { return detail::remembered_plan(detail::describe(quantization)); }
Plan plan(const QuantizeWeight& quantization) { return detail::remembered_plan(detail::describe(quantization)); }
Plan plan(const Dequantize& dequantization) { return detail::remembered_plan(detail::describe(dequantization)); }
Plan plan(const SortByExpert& sort) { return detail::remembered_plan(detail::describe(sort)); }
Plan plan(const SumExperts& sum) { return detail::remembered_plan(detail::describe(sum)); }
Plan plan(const Activate& pass) { return detail::remembered_plan(detail::describe(pass)); }

std::size_t Plan::workspace_bytes() const { return state_->workspace_bytes; }

std::string Plan::explain() const {
  return state_->explain() + detail::text("workspace: ", state_->workspace_bytes, " bytes");
}

void Plan::run(const Matmul& product, Workspace workspace, Stream stream) const {
  detail::run_plan(*state_, product, workspace, stream);
}
void Plan::run(const Quantize& quantization, Workspace workspace, Stream stream) const {
  detail::run_plan(*state_, quantization, workspace, stream);
}
void Plan::run(const QuantizeBothWays& quantization, Workspace workspace, Stream stream) const {
  detail::run_plan(*state_, quantization, workspace, stream);
}
void Plan::run(const QuantizeWeight& quantization, Workspace workspace, Stream stream) const {
  detail::run_plan(*state_, quantization, workspace, stream);
}
void Plan::run(const Dequantize& dequantization, Workspace workspace, Stream stream) const {
  detail::run_plan(*state_, dequantization, workspace, stream);
}
void Plan::run(const SortByExpert& sort, Workspace workspace, Stream stream) const {
  detail::run_plan(*state_, sort, workspace, stream);
}
void Plan::run(const SumExperts& sum, Workspace workspace, Stream stream) const {
  detail::run_plan(*state_, sum, workspace, stream);
}
void Plan::run(const Activate& pass, Workspace workspace, Stream stream) const {
  detail::run_plan(*state_, pass, workspace, stream);
}

bool exchange_dependent_launch(bool on) { return detail::dependent_launch.exchange(on); }

const char* version() { return GEMM8_VERSION; }

}  // namespace gemm8

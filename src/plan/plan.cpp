// The public `Plan`: validate, look up or make the steps, check the call against them, run.
#include <array>
#include <variant>

#include "core/addresses.h"
#include "core/describe.h"
#include "core/fold.h"
#include "core/text.h"
#include "plan/backends.h"
#include "plan/choose.h"
#include "plan/steps.h"
#include "plan/tuning.h"

namespace gemm8 {
namespace detail {

template <class Operation, class Steps>
struct Planned {
  Operation layout;
  Steps steps;
};

template <class Operation>
using Plain = Planned<Operation, PlainSteps<Operation>>;

struct PlanState {
  const DeviceInfo& device;
  std::variant<Planned<Problem, ProductSteps>, Planned<Cast, CastSteps>, Planned<Copy, CopySteps>, Plain<TwoWayCast>,
               Plain<Sorting>, Plain<Mixing>>
      planned;
  std::size_t workspace_bytes;
};

namespace {

constexpr std::uintptr_t kAlignment = 16;

/// Forgets what may change between runs of one plan: the addresses, and scales that are numbers.
template <class Operation>
Operation layout_of(Operation operation) {
  visit_matrices(operation, []<class Part>(Part& part) {
    part.data = nullptr;
    if constexpr (std::is_same_v<Part, ScaleGrid>) part.value = 1;
  });
  return operation;
}

/// A GPU kernel reads an operand in place only if it starts on 16 bytes, so that much of its address stays.
Problem layout_of(const Problem& problem) {
  Problem layout = layout_of<Problem>(problem);
  const auto mark = [&](Matrix& operand, const Matrix& actual) {
    alignas(kAlignment) static char misaligned[2];
    if (problem.device.is_cuda() && reinterpret_cast<std::uintptr_t>(actual.data) % kAlignment != 0)
      operand.data = misaligned + 1;
  };
  mark(layout.a, problem.a);
  for (int side = 0; side < 2; ++side) mark(layout.weights[side].b, problem.weights[side].b);
  return layout;
}

template <class Steps, class Operation, class... Options>
std::shared_ptr<const PlanState> make_plan(const Operation& layout, Options... options) {
  const DeviceInfo& device = device_info(layout.device);
  WorkspaceLayout workspace;
  Planned<Operation, Steps> planned{layout, Steps(layout, device, workspace, options...)};
  return std::make_shared<const PlanState>(PlanState{device, std::move(planned), workspace.bytes()});
}

/// A model repeats a few layouts, and comparing one costs far less than ranking its candidates.
template <class Steps, class Operation>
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
        std::get<Planned<Operation, Steps>>(entry.state->planned).layout == layout)
      return Plan(entry.state);
  Entry fresh{make_plan<Steps>(layout), generation};
  std::shift_right(set.begin(), set.end(), 1);
  set.front() = std::move(fresh);
  return Plan(set.front().state);
}

template <class Steps, class Call>
void run_plan(const PlanState& state, const Call& call, Workspace workspace, Stream stream) {
  auto operation = describe(call);
  const auto* planned = std::get_if<Planned<decltype(operation), Steps>>(&state.planned);
  if (!planned || planned->layout != layout_of(operation))
    refuse("this plan was made for other shapes, strides, types, options or alignment. Plan this call first.");
  if (workspace.bytes < state.workspace_bytes)
    refuse("the workspace has ", workspace.bytes, " bytes, but the plan needs ", state.workspace_bytes,
           ". Allocate plan.workspace_bytes().");
  if (state.workspace_bytes > 0 && reinterpret_cast<std::uintptr_t>(workspace.data) % kAlignment != 0)
    refuse("the workspace does not start on a multiple of 16 bytes. Align it.");
  check_addresses(call, {workspace.data, state.workspace_bytes});

  std::optional<cuda::DeviceScope> scope;
  if (operation.device.is_cuda()) scope.emplace(operation.device.index());
  planned->steps.run(operation, {state.device, stream, workspace.data});
}

}  // namespace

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
  return Plan(make_plan<ProductSteps>(layout_of(describe(product)), &config));
}

void validate(const Matmul& product) { describe(product); }
void validate(const Quantize& quantization) { describe(quantization); }
void validate(const QuantizeBothWays& quantization) { describe(quantization); }
void validate(const Dequantize& dequantization) { describe(dequantization); }
void validate(const SortByExpert& sort) { describe(sort); }
void validate(const SumExperts& sum) { describe(sum); }
void validate_addresses(const Matmul& product) { check_addresses(product, {}); }

}  // namespace detail

Plan plan(const Matmul& product) {
  const detail::Problem problem = detail::describe(product);
  return detail::remembered_plan<detail::ProductSteps>(problem, problem.n);
}
Plan plan(const Quantize& quantization) {
  return detail::remembered_plan<detail::CastSteps>(detail::describe(quantization));
}
Plan plan(const QuantizeBothWays& quantization) {
  return detail::remembered_plan<detail::PlainSteps<detail::TwoWayCast>>(detail::describe(quantization));
}
Plan plan(const Dequantize& dequantization) {
  return detail::remembered_plan<detail::CopySteps>(detail::describe(dequantization));
}
Plan plan(const SortByExpert& sort) {
  return detail::remembered_plan<detail::PlainSteps<detail::Sorting>>(detail::describe(sort));
}
Plan plan(const SumExperts& sum) {
  return detail::remembered_plan<detail::PlainSteps<detail::Mixing>>(detail::describe(sum));
}

std::size_t Plan::workspace_bytes() const { return state_->workspace_bytes; }

std::string Plan::explain() const {
  return std::visit([](const auto& planned) { return planned.steps.explain(); }, state_->planned) +
         detail::text("workspace: ", state_->workspace_bytes, " bytes");
}

void Plan::run(const Matmul& product, Workspace workspace, Stream stream) const {
  detail::run_plan<detail::ProductSteps>(*state_, product, workspace, stream);
}
void Plan::run(const Quantize& quantization, Workspace workspace, Stream stream) const {
  detail::run_plan<detail::CastSteps>(*state_, quantization, workspace, stream);
}
void Plan::run(const QuantizeBothWays& quantization, Workspace workspace, Stream stream) const {
  detail::run_plan<detail::PlainSteps<detail::TwoWayCast>>(*state_, quantization, workspace, stream);
}
void Plan::run(const Dequantize& dequantization, Workspace workspace, Stream stream) const {
  detail::run_plan<detail::CopySteps>(*state_, dequantization, workspace, stream);
}
void Plan::run(const SortByExpert& sort, Workspace workspace, Stream stream) const {
  detail::run_plan<detail::PlainSteps<detail::Sorting>>(*state_, sort, workspace, stream);
}
void Plan::run(const SumExperts& sum, Workspace workspace, Stream stream) const {
  detail::run_plan<detail::PlainSteps<detail::Mixing>>(*state_, sum, workspace, stream);
}

const char* version() { return GEMM8_VERSION; }

}  // namespace gemm8

#include "plan/sequence.h"

#include "core/describe.h"
#include "plan/backends.h"
#include "plan/state.h"

namespace gemm8::detail {
namespace {

template <class Operation>
std::size_t planned_bytes(const Operation& operation, const DeviceInfo& device) {
  WorkspaceLayout workspace;
  const StepsFor<Operation> steps(layout_of(operation), device, workspace);
  return workspace.bytes();
}

/// Only a product chooses among kernels. Any other operation needs no more for fewer rows.
template <class Operation>
std::size_t most_bytes(const Operation& operation, const DeviceInfo& device) {
  return planned_bytes(operation, device);
}

/// Fewer rows need no copy that more rows do not, but they may take another kernel. So beside the copies, this counts
/// the most that any kernel could want.
std::size_t most_bytes(Problem problem, const DeviceInfo& device) {
  if (problem.empty()) return 0;
  WorkspaceLayout extra;
  if (problem.out_group_scales.present) {  // for a kernel that leaves them to a second launch
    Temporary::packed(problem.out, DType::fp32, problem.batch, problem.m, problem.n, extra);
    problem.out_group_scales = {};
  }
  const Problem repacked = ProductSteps::repacked(layout_of(problem), device);
  std::size_t scratch = 0;
  for (const auto& kernel : kernel_table())
    if (kernel->runs_on(device) && kernel->name() != "cublaslt")
      scratch = std::max(scratch, kernel->scratch_bytes(repacked));
  extra.reserve(scratch);
  return planned_bytes(problem, device) + extra.bytes();
}

template <class Operation>
const StepsFor<Operation>* steps_of(const Plan& plan) {
  const auto* planned = std::get_if<Planned<Operation>>(&PlanState::of(plan).planned);
  return planned ? &planned->steps : nullptr;
}

bool absorbs(const Plan& later, const Plan& earlier) {
  const CastSteps* cast = steps_of<Cast>(earlier);
  const ProductSteps* product = steps_of<Problem>(later);
  return cast && product && cast->in_place() && product->absorbs(*cast->in_place());
}

}  // namespace

std::string PlannedSequence::explain() const {
  std::string lines;
  for (std::size_t i = 0; i < plans.size(); ++i)
    lines += is_absorbed(i) ? "inside the next kernel: " + steps_of<Cast>(plans[i])->summary()
                            : PlanState::of(plans[i]).explain();
  return lines;
}

Plan in_sequence(std::vector<Plan> plans, std::size_t temporaries_bytes) {
  std::size_t scratch = 0;
  for (const Plan& plan : plans) scratch = std::max(scratch, plan.workspace_bytes());
  unsigned absorbed = 0;
  for (std::size_t i = 0; i + 1 < plans.size(); ++i) absorbed |= absorbs(plans[i + 1], plans[i]) ? 1U << i : 0;
  const DeviceInfo& device = PlanState::of(plans.front()).device;
  return Plan(std::make_shared<const PlanState>(
      PlanState{device, PlannedSequence{std::move(plans), temporaries_bytes, absorbed}, temporaries_bytes + scratch}));
}

Sequence::Sequence(const PlanState& state, std::span<const Step> steps, std::size_t temporaries_bytes,
                   Workspace workspace)
    : state_(state) {
  const auto* planned = std::get_if<PlannedSequence>(&state.planned);
  if (!planned || planned->plans.size() != steps.size() || planned->temporaries_bytes != temporaries_bytes)
    refuse_other_call();
  workspace_ = checked_workspace(state, workspace);
  operations_.reserve(steps.size());
  for (std::size_t i = 0; i < steps.size(); ++i) {
    const auto check = [&](const auto& call) {
      const auto operation = describe(call);
      checked_steps(PlanState::of(planned->plans[i]), operation);
      operations_.emplace_back(operation);
    };
    std::visit(check, steps[i].operation);
  }
}

void Sequence::launch(Stream stream) {
  const auto& planned = std::get<PlannedSequence>(state_.planned);
  Context context{state_.device, stream, static_cast<char*>(workspace_.data) + planned.temporaries_bytes};
  std::optional<cuda::DeviceScope> scope;
  if (const Device device = state_.device.device; device.is_cuda()) scope.emplace(device.index());
  for (std::size_t i = 0; i < operations_.size(); ++i) {
    if (planned.is_absorbed(i)) {
      Cast& cast = std::get<Cast>(operations_[i]);
      fold(cast);
      context.absorbed = &cast;
      continue;
    }
    const auto run = [&]<class Operation>(Operation& operation) {
      steps_of<Operation>(planned.plans[i])->run(operation, context);
    };
    std::visit(run, operations_[i]);
    context.absorbed = nullptr;
  }
}

std::size_t scratch_bytes(const Step& step, const DeviceInfo& device) {
  return std::visit([&](const auto& call) { return planned_bytes(describe(call), device); }, step.operation);
}

std::size_t max_scratch_bytes(const Step& step, const DeviceInfo& device) {
  return std::visit([&](const auto& call) { return most_bytes(describe(call), device); }, step.operation);
}

}  // namespace gemm8::detail

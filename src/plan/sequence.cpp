#include "plan/sequence.h"

#include "core/describe.h"
#include "plan/backends.h"
#include "plan/dependent_launch.h"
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
std::size_t most_bytes_with_its_copies(Problem problem, const DeviceInfo& device) {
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

/// Widened weights are the exception: with too few tokens for them, a product may need other copies.
std::size_t most_bytes(Problem problem, const DeviceInfo& device) {
  const std::size_t most = most_bytes_with_its_copies(problem, device);
  const std::int64_t fewest = WidenedWeights::fewest_tokens(problem, device).value_or(INT64_MAX);
  if (problem.m < fewest) return most;
  problem.m = static_cast<int>(fewest) - 1;
  return std::max(most, most_bytes_with_its_copies(problem, device));
}

bool absorbs(const Plan& later, const Plan& earlier) {
  const CastSteps* cast = steps_of<Cast>(earlier);
  const ProductSteps* product = steps_of<Problem>(later);
  return cast && product && cast->in_place() && product->absorbs(*cast->in_place());
}

// From its top, a stand-in holds its region's number plus one, so that none is null; the region's misalignment; and an
// offset from the aligned address before the region. The checks let no offset reach 2^52.
constexpr int kRegionShift = 56, kMisalignmentShift = 52;

/// Gives an operation the addresses that its stand-ins stand for.
template <class Operation>
void place(Operation& operation, std::span<const void* const> regions) {
  visit_matrices(operation, [&](Matrix& matrix) {
    const auto address = reinterpret_cast<std::uintptr_t>(matrix.data);
    if (address == 0) return;
    const auto start = reinterpret_cast<std::uintptr_t>(regions[(address >> kRegionShift) - 1]);
    const std::uintptr_t offset =
        address % (std::uintptr_t{1} << kMisalignmentShift) - (address >> kMisalignmentShift) % kAlignment;
    matrix.data = reinterpret_cast<char*>(start + offset);  // NOLINT(*-no-int-to-ptr)
  });
}

}  // namespace

std::string PlannedSequence::explain() const {
  if (streamed) return streamed->explanation;
  std::string lines;
  for (std::size_t i = 0; i < plans.size(); ++i)
    lines += is_absorbed(i)                ? "inside the next kernel: " + steps_of<Cast>(plans[i])->summary()
             : steps_of<Problem>(plans[i]) ? steps_of<Problem>(plans[i])->explain(listed_rows[i] > 0)
                                           : PlanState::of(plans[i]).explain();
  return lines;
}

Plan in_sequence(std::vector<Plan> plans, std::size_t temporaries_bytes) {
  std::optional<StreamedMixture> streamed = plan_streaming(plans);
  std::size_t scratch = streamed ? streamed->scratch_bytes : 0;
  for (const Plan& plan : plans) scratch = std::max(scratch, plan.workspace_bytes());
  unsigned absorbed = 0;
  for (std::size_t i = 0; i + 1 < plans.size(); ++i) absorbed |= absorbs(plans[i + 1], plans[i]) ? 1U << i : 0;
  std::vector<int> listed_rows = plan_listing(plans);
  const DeviceInfo& device = PlanState::of(plans.front()).device;
  return Plan(std::make_shared<const PlanState>(PlanState{
      device,
      PlannedSequence{std::move(plans), temporaries_bytes, absorbed, std::move(streamed), std::move(listed_rows)},
      temporaries_bytes + scratch}));
}

void* stand_in(int region, const void* actual) {
  const std::uintptr_t misalignment = reinterpret_cast<std::uintptr_t>(actual) % kAlignment;
  const std::uintptr_t address =
      static_cast<std::uintptr_t>(region + 1) << kRegionShift | misalignment << kMisalignmentShift | misalignment;
  return reinterpret_cast<void*>(address);  // NOLINT(*-no-int-to-ptr)
}

Sequence::Sequence(Plan plan, std::span<const Step> steps, std::size_t temporaries_bytes) : plan_(std::move(plan)) {
  const auto* planned = std::get_if<PlannedSequence>(&PlanState::of(plan_).planned);
  if (!planned || planned->plans.size() != steps.size() || planned->temporaries_bytes != temporaries_bytes)
    refuse_other_call();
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

void Sequence::launch(std::span<const void* const> regions, Stream stream) const {
  const PlanState& state = PlanState::of(plan_);
  const auto& planned = std::get<PlannedSequence>(state.planned);
  char* workspace = static_cast<char*>(const_cast<void*>(regions[kWorkspaceRegion]));
  Context context{state.device, stream, workspace + planned.temporaries_bytes};
  std::optional<cuda::DeviceScope> scope;
  if (const Device device = state.device.device; device.is_cuda()) scope.emplace(device.index());
  if (planned.streamed) {
    auto operations = operations_;
    MixtureFinder finder;
    for (auto& each : operations)
      std::visit([&](auto& operation) { place(operation, regions), finder(operation); }, each);
    return cuda::launch(finder.found, context);
  }
  std::optional<Cast> absorbed;
  for (std::size_t i = 0; i < operations_.size(); ++i) {
    if (planned.is_absorbed(i)) {
      place(absorbed.emplace(std::get<Cast>(operations_[i])), regions);
      fold(*absorbed);
      context.absorbed = &*absorbed;
      continue;
    }
    const auto run = [&]<class Operation>(const Operation& described) {
      Operation operation = described;
      place(operation, regions);
      steps_of<Operation>(planned.plans[i])->run(operation, context);
    };
    context.listed_rows = planned.listed_rows[i];
    std::visit(run, operations_[i]);
    context.absorbed = nullptr;
  }
  end_run(context);
}

std::size_t scratch_bytes(const Step& step, const DeviceInfo& device) {
  return std::visit([&](const auto& call) { return planned_bytes(describe(call), device); }, step.operation);
}

std::size_t max_scratch_bytes(const Step& step, const DeviceInfo& device) {
  return std::visit([&](const auto& call) { return most_bytes(describe(call), device); }, step.operation);
}

}  // namespace gemm8::detail

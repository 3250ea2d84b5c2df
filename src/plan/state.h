// What a `Plan` holds, and the checks of a call against it.
#pragma once

#include <variant>

#include "core/fold.h"
#include "core/routing.h"
#include "core/text.h"
#include "core/training.h"
#include "plan/mixture.h"
#include "plan/steps.h"

namespace gemm8::detail {

constexpr std::uintptr_t kAlignment = 16;

// The steps that compute each kind of operation. Only their types are used.
ProductSteps steps_for(const Problem&);
CastSteps steps_for(const Cast&);
CopySteps steps_for(const Copy&);
template <class Operation>
PlainSteps<Operation> steps_for(const Operation&);

template <class Operation>
using StepsFor = decltype(steps_for(std::declval<Operation>()));

template <class Operation>
struct Planned {
  Operation layout;
  StepsFor<Operation> steps;

  std::string explain() const { return steps.explain(); }
};

/// See sequence.h.
struct PlannedSequence {
  std::vector<Plan> plans;
  std::size_t temporaries_bytes;
  unsigned absorbed = 0;                      // a bit for each cast that the next step's kernel does
  std::optional<StreamedMixture> streamed{};  // if set, it runs in place of all the steps
  std::vector<int> listed_rows{};             // for each step: see `Context`

  bool is_absorbed(std::size_t step) const { return absorbed >> step & 1; }
  std::string explain() const;
};

struct PlanState {
  static const PlanState& of(const Plan& plan) { return *plan.state_; }
  /// Without the line for the workspace.
  std::string explain() const {
    return std::visit([](const auto& kind) { return kind.explain(); }, planned);
  }

  const DeviceInfo& device;
  std::variant<Planned<Problem>, Planned<Cast>, Planned<Copy>, Planned<TwoWayCast>, Planned<Sorting>, Planned<Mixing>,
               Planned<Activating>, Planned<Packing>, PlannedSequence>
      planned;
  std::size_t workspace_bytes;
};

/// Null for a plan of another kind of operation.
template <class Operation>
const StepsFor<Operation>* steps_of(const Plan& plan) {
  const auto* planned = std::get_if<Planned<Operation>>(&PlanState::of(plan).planned);
  return planned ? &planned->steps : nullptr;
}

/// Forgets what may change between runs of one plan: the addresses, and scales that are numbers.
template <class Operation>
Operation layout_of(Operation operation) {
  visit_matrices(operation, []<class Part>(Part& part) {
    part.data = nullptr;
    if constexpr (std::is_same_v<Part, ScaleGrid>) part.value = 1;
  });
  return operation;
}

alignas(kAlignment) inline char aligned_bytes[2];

/// A GPU kernel reads an operand in place only if it starts on 16 bytes, so that much of its address stays.
inline Problem layout_of(const Problem& problem) {
  Problem layout = layout_of<Problem>(problem);
  const auto mark = [&](Matrix& operand, const Matrix& actual) {
    if (problem.device.is_cuda() && reinterpret_cast<std::uintptr_t>(actual.data) % kAlignment != 0)
      operand.data = aligned_bytes + 1;
  };
  mark(layout.a, problem.a);
  for (int side = 0; side < 2; ++side) {
    mark(layout.weights[side].b, problem.weights[side].b);
    mark(layout.groups[side].scales, problem.groups[side].scales);
    mark(layout.groups[side].zeros, problem.groups[side].zeros);
  }
  return layout;
}

[[noreturn]] inline void refuse_other_call() {
  refuse("this plan was made for other shapes, strides, types, options or alignment. Plan this call first.");
}

/// The plan's steps, if it was made for this operation's layout.
template <class Operation>
const StepsFor<Operation>& checked_steps(const PlanState& state, const Operation& operation) {
  const auto* planned = std::get_if<Planned<Operation>>(&state.planned);
  if (!planned || planned->layout != layout_of(operation)) refuse_other_call();
  return planned->steps;
}

/// The part of the workspace that the plan uses.
inline Workspace checked_workspace(const PlanState& state, Workspace workspace) {
  if (workspace.bytes < state.workspace_bytes)
    refuse("the workspace has ", workspace.bytes, " bytes, but the plan needs ", state.workspace_bytes,
           ". Allocate plan.workspace_bytes().");
  if (state.workspace_bytes > 0 && reinterpret_cast<std::uintptr_t>(workspace.data) % kAlignment != 0)
    refuse("the workspace does not start on a multiple of 16 bytes. Align it.");
  return {workspace.data, state.workspace_bytes};
}

}  // namespace gemm8::detail

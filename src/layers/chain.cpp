#include "layers/chain.h"

#include "core/arguments.h"
#include "core/text.h"
#include "layers/layout.h"
#include "plan/inspect.h"

namespace gemm8::detail::layers {
namespace {

constexpr std::size_t kTemporaryAlignment = 256;  // what cudaMalloc would give each of them
constexpr std::int64_t kElementLimit = std::int64_t{1} << 48;

/// Calls `use(step)` for each step. A product's errors speak of a and b, so they are told which tensors those are.
template <class Use>
void for_each_step(const Chain& chain, Use use) {
  for (const Step& step : chain.steps()) {
    try {
      std::visit(use, step.operation);
    } catch (const Error& error) {
      if (!step.a) throw;
      refuse(error.reason(), " Here a is ", step.a, " and b is ", step.b, ".mT.");
    }
  }
}

}  // namespace

MutableView Chain::operand(DType dtype, const Dims& shape) {
  Dims padded = shape;
  std::int64_t& pitch = padded[shape.size() - 1];
  pitch = operand_pitch(pitch, dtype);
  return placed(padded_layout(dtype, device_, shape, pitch), element_count(padded));
}

MutableView Chain::scales(const Dims& shape, Scaling scaling) {
  const MutableView layout = scale_layout(device_, shape, scaling);
  return placed(layout, element_count(layout.shape));
}

MutableView Chain::indices(const Dims& shape) {
  return placed(dense_layout(DType::int32, device_, shape), element_count(shape));
}

MutableView Chain::placed(MutableView layout, std::int64_t elements) {
  if (elements >= kElementLimit) refuse("the workspace would pass 2^48 bytes. Split the call.");
  if (workspace_) layout.data = workspace_ + bytes_;
  bytes_ += round_up(static_cast<std::size_t>(elements) * size_of(layout.dtype), kTemporaryAlignment);
  return layout;
}

void validate(const Chain& chain) {
  for_each_step(chain, [](const auto& operation) { detail::validate(operation); });
}

// Every layer is planned here, with all of its steps in view. A product gets the plan that it would get alone, and so
// the same bits. Its kernel may then take over the cast before it.
Plan plan_chain(const Chain& chain, Plan (*plan_product)(const Matmul&)) {
  std::vector<Plan> plans;
  plans.reserve(chain.steps().size());
  for_each_step(chain, [&]<class Operation>(const Operation& operation) {
    if constexpr (std::is_same_v<Operation, Matmul>)
      plans.push_back(plan_product(operation));
    else
      plans.push_back(plan(operation));
  });
  return in_sequence(std::move(plans), chain.temporaries_bytes());
}

// No temporary is larger for fewer tokens.
std::size_t max_workspace_bytes(const Chain& chain, const DeviceInfo& device) {
  validate(chain);
  std::size_t scratch = 0;
  for (const Step& step : chain.steps()) scratch = std::max(scratch, max_scratch_bytes(step, device));
  return chain.temporaries_bytes() + scratch;
}

}  // namespace gemm8::detail::layers

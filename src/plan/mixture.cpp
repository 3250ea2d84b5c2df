#include "plan/mixture.h"

#include "plan/backends.h"
#include "plan/choose.h"
#include "plan/state.h"

namespace gemm8::detail {

std::optional<StreamedMixture> plan_streaming(std::span<const Plan> plans) {
  MixtureFinder finder;
  bool in_place = true;
  const auto add = [&]<class Kind>(const Kind& planned) {
    if constexpr (requires { finder(planned.layout); }) finder(planned.layout);
    if constexpr (requires { planned.steps.in_place(); }) in_place &= static_cast<bool>(planned.steps.in_place());
  };
  for (const Plan& plan : plans) std::visit(add, PlanState::of(plan).planned);
  const Mixture& mixture = finder.found;
  if (!mixture.sorting || !in_place || !mixture.up->gathered.present ||
      !cuda::can_stream(mixture, PlanState::of(plans.front()).device))
    return {};
  constexpr std::string_view kName = "stream_experts";
  const std::string asked = kernel_restriction();
  if (asked.empty() ? !cuda::gains_by_streaming(mixture) : !kName.starts_with(asked)) return {};
  const auto line = [&](const char* which, const Problem& product, const char* more) {
    return text(kName, ' ', which, " (", mixture.sorting->m, " tokens, ", mixture.sorting->top_k, " of ",
                mixture.sorting->experts, " experts, N ", product.n, ", K ", product.k, ", ", product.a.dtype, " x ",
                product.weights[0].b.dtype, more, ")\n");
  };
  return StreamedMixture{line("up", *mixture.up, "") + line("down", *mixture.down, ", with the weighted sum"),
                         cuda::scratch_bytes(mixture)};
}

}  // namespace gemm8::detail

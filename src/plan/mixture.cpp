#include "plan/mixture.h"

#include <algorithm>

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

std::vector<int> plan_listing(std::span<const Plan> plans) {
  std::vector<int> listed_rows(plans.size());
  const std::size_t sort = std::ranges::find_if(plans, steps_of<Sorting>) - plans.begin();
  if (sort == plans.size()) return listed_rows;
  const std::size_t up = sort + 1, down = plans.size() - 2;
  // A product's own list also clears the rows that no expert has. Only one scale for the whole hidden layer would
  // notice them, and its cast is also the only one that writes to the scratch memory.
  if (down > up + 1 && plans[up + 1].workspace_bytes() > 0) return listed_rows;
  const int rows = steps_of<Problem>(plans[up])->listed_rows();
  listed_rows[sort] = listed_rows[up] = rows;
  if (steps_of<Problem>(plans[down])->listed_rows() == rows) listed_rows[down] = rows;
  return listed_rows;
}

}  // namespace gemm8::detail

// The public functions of `Linear`, `Mlp` and `Moe`.
#include "core/text.h"
#include "layers/prepared.h"
#include "layers/projection.h"
#include "plan/choose.h"
#include "plan/state.h"

namespace gemm8::detail::layers {
namespace {

template <class Layer>
void run(const Plan& plan, const Layer& layer, Workspace workspace, Stream stream) {
  const auto known = Prepared<Layer>::remembered(layer);
  if (known && &PlanState::of(known->plan()) == &PlanState::of(plan)) return known->run(layer, workspace, stream);
  Prepared<Layer>(layer, plan).run(layer, workspace, stream);
}

template <class Layer>
std::size_t bound_for(const Layer& layer) {
  // With batch axes, fewer tokens could break the run of the rows, and so need a copy that the most tokens do not.
  if (layer.x.shape.size() != 2) refuse("x has shape ", layer.x.shape, ". Use [T, K], with T the most tokens.");
  const Chain chain = chain_of(layer);
  return max_workspace_bytes(chain, device_info(layer.x.device));
}

}  // namespace
}  // namespace gemm8::detail::layers

namespace gemm8 {

namespace layers = detail::layers;

Plan plan(const Linear& layer) { return layers::Prepared<Linear>::of(layer)->plan(); }
Plan plan(const Mlp& layer) { return layers::Prepared<Mlp>::of(layer)->plan(); }
Plan plan(const Moe& layer) { return layers::Prepared<Moe>::of(layer)->plan(); }

void Plan::run(const Linear& layer, Workspace workspace, Stream stream) const {
  layers::run(*this, layer, workspace, stream);
}
void Plan::run(const Mlp& layer, Workspace workspace, Stream stream) const {
  layers::run(*this, layer, workspace, stream);
}
void Plan::run(const Moe& layer, Workspace workspace, Stream stream) const {
  layers::run(*this, layer, workspace, stream);
}

Dims output_shape(const Linear& layer) {
  const bool is_pair = layer.second_weight.has_value();
  const std::int64_t rows = layers::rows_of(layers::kWeightNames.first(is_pair).data, layer.weight.data, 2);
  return layers::with_last_size(layer.x.shape, layers::width_of(rows, layer.activation, is_pair));
}
Dims output_shape(const Mlp& layer) {
  return layers::with_last_size(layer.x.shape, layers::rows_of("down", layer.down.data, 2));
}
Dims output_shape(const Moe& layer) {
  return layers::with_last_size(layer.x.shape, layers::rows_of("down", layer.down.data, 3));
}

std::size_t max_workspace_bytes(const Linear& layer) { return layers::bound_for(layer); }
std::size_t max_workspace_bytes(const Mlp& layer) { return layers::bound_for(layer); }
std::size_t max_workspace_bytes(const Moe& layer) { return layers::bound_for(layer); }

}  // namespace gemm8

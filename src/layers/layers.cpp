// The public functions of `Linear`, `Mlp` and `Moe`. A plan holds no tensors, so each of them makes the chain anew.
#include "core/addresses.h"
#include "core/text.h"
#include "layers/chain.h"
#include "layers/projection.h"
#include "plan/choose.h"

namespace gemm8::detail::layers {
namespace {

/// The caller's tensors that a layer reads, but for the residual.
class Reads {
 public:
  explicit Reads(const Linear& layer) {
    add("x", layer.x), add("input_scale", layer.input_scale), add("out_scale", layer.out_scale.grid);
    add(kWeightNames, layer.weight, layer.second_weight), add_norm(layer.norm);
  }
  explicit Reads(const Mlp& layer) { add_perceptron(layer), add_norm(layer.norm); }
  explicit Reads(const Moe& layer) {
    add_perceptron(layer);
    add("expert_ids", layer.expert_ids), add("expert_weights", layer.expert_weights);
  }

  std::span<const NamedView> all() const { return {views_.data(), count_}; }

 private:
  void add(const char* name, const View& view) { views_.at(count_++) = {name, &view}; }
  void add(const char* name, const std::optional<View>& view) {
    if (view) add(name, *view);
  }
  void add(const char* name, const std::optional<Scale>& scale) {
    if (scale) add(name, scale->grid);
  }
  void add(const WeightNames& names, const Weight& weight) {
    add(names.data, weight.data), add(names.scale, weight.scale.grid), add(names.bias, weight.bias);
  }
  void add(const ProjectionNames& names, const Weight& first, const std::optional<Weight>& second) {
    add(names.first(second.has_value()), first);
    if (second) add(names.second, *second);
  }
  void add_norm(const Norm& norm) {
    const auto* layer_norm = std::get_if<LayerNorm>(&norm);
    const auto* rms_norm = std::get_if<RmsNorm>(&norm);
    const View* weight = layer_norm ? &layer_norm->weight : rms_norm ? &rms_norm->weight : nullptr;
    if (weight && is_given(*weight)) add(kNormNames.weight, *weight);
    if (layer_norm) add(kNormNames.bias, layer_norm->bias);
  }
  template <class Layer>
  void add_perceptron(const Layer& layer) {
    add("x", layer.x), add("input_scale", layer.input_scale), add("hidden_scale", layer.hidden_scale);
    add(kUpNames, layer.up, layer.second_up), add(kDownNames.single, layer.down);
  }

  std::array<NamedView, 16> views_{};
  std::size_t count_ = 0;
};

template <class Layer>
void run(const PlanState& state, const Layer& layer, Workspace workspace, Stream stream) {
  const Chain chain = chain_of(layer, workspace.data);
  Sequence sequence(state, chain.steps(), chain.temporaries_bytes(), workspace);
  // The temporaries lie apart by construction, so only the caller's own tensors can overlap.
  check_addresses(layer.out, Reads(layer).all(), layer.residual, sequence.workspace());
  sequence.launch(stream);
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

Plan plan(const Linear& layer) { return layers::plan_chain(layers::chain_of(layer)); }
Plan plan(const Mlp& layer) { return layers::plan_chain(layers::chain_of(layer)); }
Plan plan(const Moe& layer) { return layers::plan_chain(layers::chain_of(layer)); }

void Plan::run(const Linear& layer, Workspace workspace, Stream stream) const {
  layers::run(*state_, layer, workspace, stream);
}
void Plan::run(const Mlp& layer, Workspace workspace, Stream stream) const {
  layers::run(*state_, layer, workspace, stream);
}
void Plan::run(const Moe& layer, Workspace workspace, Stream stream) const {
  layers::run(*state_, layer, workspace, stream);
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

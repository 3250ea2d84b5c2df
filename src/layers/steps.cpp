// The steps of each layer: what is quantised and how, and what a product does on its way out.
#include "core/text.h"
#include "layers/chain.h"
#include "layers/projection.h"

namespace gemm8::detail::layers {
namespace {

bool is_quantized(DType dtype) { return format_of(dtype).quantized(); }

/// The type of a hidden layer that the up product does not quantise.
DType unquantized_hidden_type(DType x, DType down) {
  if (!is_quantized(down)) return down;
  return is_quantized(x) ? DType::bf16 : x;
}

const Weight* pointer_to(const std::optional<Weight>& weight) { return weight ? &*weight : nullptr; }

void check_residual(const std::optional<View>& residual, const Dims& shape) {
  if (residual && !broadcasts_to(residual->shape, shape))
    refuse("residual has shape ", residual->shape, ", but the result has shape ", shape,
           ". Use that shape, or one that broadcasts to it.");
}

bool is_set(const Norm& norm) { return !std::holds_alternative<std::monostate>(norm); }

void check_norm(const Arguments& arguments, const Norm& norm, const View& x) {
  if (!is_set(norm)) return;
  if (is_quantized(x.dtype))
    refuse("norm is given, but x is already quantised to ", x.dtype, ". Pass x in 16 or 32 bits, or leave norm unset.");
  const auto* rms_norm = std::get_if<RmsNorm>(&norm);
  const AnyNorm any = rms_norm ? AnyNorm(*rms_norm) : AnyNorm(std::get<LayerNorm>(norm));
  if (any.residual) refuse("norm.residual is set, but a layer never writes its input. Add it in the layer before.");
  detail::check_norm(arguments, kNormNames, any, x);
}

/// Adds steps to a chain, under the options that all of a layer's steps share.
class Builder {
 public:
  template <class Layer>
  Builder(Chain& chain, const Layer& layer, bool constant_weights, bool chained = false)
      : chain_(chain),
        scaling_(layer.input_scaling),
        constant_weights_(constant_weights),
        chained_(chained),
        batch_invariant_(layer.batch_invariant),
        max_sms_(layer.max_sms),
        clamp_(layer.clamp) {
    if (scaling_ > InputScaling::block) refuse("input_scaling holds a value that its enum does not name.");
  }

  /// Makes `input` what `projection` multiplies. That takes a step if it must be normed or quantised.
  void quantize(Input& input, const Projection& projection, const Norm& norm = {}) const {
    if (is_quantized(input.data.dtype)) return;
    if (!quantizes_input_of(projection)) {
      if (input.has_static_scale)
        refuse(input.scale_name, " is given, but nothing is quantised because ",
               scaling_ == InputScaling::none ? "input_scaling is None" : text(projection.name(), " is not 8-bit"),
               ". Leave it unset",
               is_four_bit(projection.weight().dtype) ? ", or use an input_scaling of 'tensor'." : ".");
      if (input.data.dtype == DType::fp32 && is_four_bit(projection.weight().dtype))
        refuse(input.name, " has dtype fp32, but ", projection.name(), " is ", projection.weight().dtype,
               ". Cast x to bf16 or fp16, or use an input_scaling of 'row'.");
      if (is_set(norm))
        add_cast(Normalize{{.x = input.data, .out = chain_.operand(input.data.dtype, input.data.shape)}}, norm, input);
      return;
    }
    const DType dtype = projection.weight().dtype == DType::int8 ? DType::int8 : DType::e4m3;
    Quantize quantization{
        .x = input.data, .out = chain_.operand(dtype, input.data.shape), .scaling = scaling_for(projection)};
    if (input.has_static_scale) {
      quantization.static_scale = input.scale;
    } else {
      if (batch_invariant_ && (scaling_ == InputScaling::tensor || scaling_ == InputScaling::block))
        refuse("batch_invariant is on, but this input_scaling computes one scale for several tokens of ", input.name,
               ". Use 'row' or 'group', or give a static ", input.scale_name, ".");
      quantization.scale = chain_.scales(input.data.shape, quantization.scaling);
      input.scale = *quantization.scale;
    }
    add_cast(quantization, norm, input);
  }

  void multiply(Matmul& product, const Input& input, const Projection& projection) const {
    product.constant_b = constant_weights_;
    product.batch_invariant = batch_invariant_;
    product.max_sms = max_sms_;
    product.clamp = clamp_;
    product.chained = chained_;
    chain_.add(product, input.name, projection.name());
  }

  /// The steps from the quantised input to the hidden layer as `down` takes it. After a sort, they are grouped.
  template <class Layer>
  Input hidden_layer(const Layer& layer, const Input& input, const Projection& up, const Projection& down,
                     const SortByExpert* sort = nullptr) const {
    Input hidden{
        "the hidden layer", "hidden_scale", {}, layer.hidden_scale.value_or(Scale()), layer.hidden_scale.has_value()};
    if (const auto& grid = hidden.scale.grid; grid && element_count(grid->shape) != 1)
      refuse("hidden_scale has shape ", grid->shape, ". Use one element, or a number.");

    Matmul product = up.times(input);
    if (sort) product.offsets = sort->offsets, product.rows = sort->tokens;
    const Dims shape =
        sort ? Dims{element_count(sort->slots.shape), up.width()} : with_last_size(input.data.shape, up.width());
    const DType down_type = down.weight().dtype;
    // A tile knows a static or a group scale, but not a row's, and a product cannot write int8. Those take a pass.
    if (quantizes_input_of(down) && down_type != DType::int8 &&
        (hidden.has_static_scale || scaling_for(down) == Scaling::group)) {
      product.out = chain_.operand(DType::e4m3, shape);
      if (hidden.has_static_scale) {
        product.out_scale = hidden.scale;
      } else {
        product.out_group_scales = chain_.scales(shape, Scaling::group);
        hidden.scale = *product.out_group_scales;
      }
    } else {
      product.out = chain_.operand(unquantized_hidden_type(layer.x.dtype, down_type), shape);
    }
    multiply(product, input, up);

    hidden.data = product.out;
    quantize(hidden, down);
    return hidden;
  }

  /// Orders the choices by expert, and leaves the tokens where they are for the up product to gather.
  SortByExpert rank(const View& expert_ids, std::int64_t experts) const {
    const SortByExpert sort{.expert_ids = expert_ids,
                            .offsets = chain_.indices({experts}),
                            .slots = chain_.indices(expert_ids.shape),
                            .tokens = chain_.indices({element_count(expert_ids.shape)})};
    chain_.add(sort);
    return sort;
  }

  /// Sorts `input` by expert, and leaves it naming the sorted rows.
  SortByExpert sort(Input& input, const View& expert_ids, std::int64_t experts) const {
    const Dims shape{element_count(expert_ids.shape), last_size(input.data)};
    SortByExpert sort{.x = input.data,
                      .expert_ids = expert_ids,
                      .sorted = chain_.operand(input.data.dtype, shape),
                      .offsets = chain_.indices({experts}),
                      .slots = chain_.indices(expert_ids.shape)};
    if (auto grid = input.scale.grid; grid && element_count(grid->shape) != 1) {
      if (grid->shape.size() == 1) grid->shape.push_back(1), grid->strides.push_back(1);
      if (grid->shape[0] == 1) grid->shape[0] = input.data.shape[0], grid->strides[0] = 0;
      sort.scale = grid;
      sort.sorted_scale = chain_.scales(shape, grid->shape[1] != 1 ? Scaling::group : Scaling::row);
      input.scale = *sort.sorted_scale;
    }
    chain_.add(sort);
    input.data = sort.sorted;
    return sort;
  }

  /// The product that writes a dense layer's result.
  template <class Layer>
  void finish(const Layer& layer, const Input& input, const Projection& projection, const Scale& out_scale = {}) const {
    check_residual(layer.residual, with_last_size(input.data.shape, projection.width()));
    Matmul product = projection.times(input);
    product.out = layer.out;
    product.addend = layer.residual;
    product.out_scale = out_scale;
    multiply(product, input, projection);
  }

 private:
  template <class Cast>
  void add_cast(Cast cast, const Norm& norm, Input& input) const {
    if (const auto* rms_norm = std::get_if<RmsNorm>(&norm))
      cast.norm.emplace(*rms_norm).batch_invariant = batch_invariant_;
    if (const auto* layer_norm = std::get_if<LayerNorm>(&norm))
      cast.layer_norm.emplace(*layer_norm).batch_invariant = batch_invariant_;
    chain_.add(cast);
    input.data = cast.out;
  }

  bool quantizes_input_of(const Projection& projection) const {
    const DType weight = projection.weight().dtype;
    if (!is_four_bit(weight)) return is_quantized(weight) && scaling_ != InputScaling::none;
    if (scaling_ == InputScaling::group || scaling_ == InputScaling::block)
      refuse("input_scaling has groups or blocks, but ", projection.name(), " is ", weight,
             ". Use 'row' or 'tensor' for FP8 inputs, or 'auto' to leave them in 16 bits.");
    return scaling_ == InputScaling::row || scaling_ == InputScaling::tensor;
  }

  Scaling scaling_for(const Projection& projection) const {
    switch (scaling_) {
      case InputScaling::tensor:
        return Scaling::tensor;
      case InputScaling::row:
        return Scaling::row;
      case InputScaling::group:
        return Scaling::group;
      case InputScaling::block:
        return Scaling::block;
      default:
        return projection.has_scales_along_k() ? Scaling::group : Scaling::row;
    }
  }

  Chain& chain_;
  InputScaling scaling_;
  bool constant_weights_, chained_, batch_invariant_;
  int max_sms_;
  GateClamp clamp_;
};

/// The input and the two projections of an `Mlp` or a `Moe`, checked against each other.
struct Perceptron {
  template <class Layer>
  Perceptron(const Layer& layer, int weight_rank)
      : arguments("x", layer.x, {}),
        input(input_of(arguments, layer.x, layer.input_scale)),
        up(arguments, kUpNames, weight_rank, layer.up, pointer_to(layer.second_up), layer.activation),
        down(arguments, kDownNames, weight_rank, layer.down, nullptr, Activation::none) {
    up.check_takes(layer.x);
    down.check_follows(up);
    up.check_biases(arguments);
    down.check_biases(arguments);
  }

  Arguments arguments;
  Input input;
  Projection up, down;
};

}  // namespace

Chain chain_of(const Linear& layer, void* workspace) {
  const Arguments arguments("x", layer.x, {});
  Input input = input_of(arguments, layer.x, layer.input_scale);
  const Projection projection(arguments, kWeightNames, 2, layer.weight, pointer_to(layer.second_weight),
                              layer.activation);
  projection.check_takes(layer.x);
  projection.check_biases(arguments);
  check_norm(arguments, layer.norm, layer.x);

  Chain chain(layer.x.device, workspace, 2);
  // Without a norm it has the bits of a cast and a product, and so must get that product's plan.
  const Builder steps(chain, layer, layer.constant_weight, is_set(layer.norm));
  steps.quantize(input, projection, layer.norm);
  steps.finish(layer, input, projection, layer.out_scale);
  return chain;
}

Chain chain_of(const Mlp& layer, void* workspace) {
  auto [arguments, input, up, down] = Perceptron(layer, 2);
  check_norm(arguments, layer.norm, layer.x);

  Chain chain(layer.x.device, workspace, 4);
  const Builder steps(chain, layer, layer.constant_weights, is_set(layer.norm) || layer.residual);
  steps.quantize(input, up, layer.norm);
  steps.finish(layer, steps.hidden_layer(layer, input, up, down), down);
  return chain;
}

Chain chain_of(const Moe& layer, void* workspace) {
  auto [arguments, input, up, down] = Perceptron(layer, 3);
  const Dims &tokens = layer.x.shape, &choices = layer.expert_ids.shape;
  if (tokens.size() != 2 || choices.size() != 2 || choices[0] != tokens[0])
    refuse("x has shape ", tokens, ", but expert_ids has shape ", choices, ". Give it a row for each token.");
  if (layer.input_scaling == InputScaling::block)
    refuse("input_scaling is 'block', but tokens are moved one by one. Use 'tensor', 'row' or 'group'.");
  arguments.check("expert_ids", layer.expert_ids, kIndexTypes);
  arguments.check("out", layer.out, kUnquantizedTypes);
  check_residual(layer.residual, with_last_size(tokens, down.width()));

  Chain chain(layer.x.device, workspace, 6);
  const Builder steps(chain, layer, false);
  if (const auto& grid = input.scale.grid;
      grid && element_count(grid->shape) != 1 && grid->shape[0] != 1 && grid->shape[0] != tokens[0])
    refuse("the scale of x has shape ", grid->shape, ", but x is ", tokens,
           ". Tokens go to different experts, so use a scale for the tensor, for each row or for each group.");
  steps.quantize(input, up);
  // Each column of tiles gathers its rows anew, without TMA. That is free while the weights' bytes bound the product,
  // but with many rows for each expert and many columns, one sorted copy costs less.
  constexpr std::int64_t kManyRows = 192, kManyColumns = 512;
  const std::int64_t experts = up.weight().shape[0];
  const bool copies = element_count(choices) / kManyRows > experts && down.weight().shape[2] >= kManyColumns;
  const SortByExpert sort =
      copies ? steps.sort(input, layer.expert_ids, experts) : steps.rank(layer.expert_ids, experts);
  const Input hidden = steps.hidden_layer(layer, input, up, down, &sort);
  Matmul product = down.times(hidden);
  product.offsets = sort.offsets;
  product.out = chain.operand(layer.out.dtype, with_last_size(hidden.data.shape, down.width()));
  steps.multiply(product, hidden, down);
  chain.add(SumExperts{.sorted = product.out,
                       .slots = sort.slots,
                       .expert_weights = layer.expert_weights,
                       .out = layer.out,
                       .addend = layer.residual});
  return chain;
}

}  // namespace gemm8::detail::layers

// linear, mlp and moe, which are chains of quantisations and products.
#include <algorithm>

#include "functions.h"
#include "projection.h"

namespace gemm8::python {
namespace {

using nb::handle;

bool has_one_element(const View& view) {
  return std::ranges::all_of(view.shape, [](std::int64_t size) { return size == 1; });
}

bool quantizes_input(const Projection& projection, InputScaling scaling) {
  return is_8bit(projection.weight().data.dtype) && scaling != InputScaling::none;
}

void refuse_idle_scale(const char* name, handle scale, const Projection& projection, InputScaling scaling) {
  if (scale.is_none() || quantizes_input(projection, scaling)) return;
  const std::string cause =
      scaling == InputScaling::none ? "input_scaling is None" : projection.weight().name + " is not 8-bit";
  throw Error(std::string(name) + " is given, but nothing is quantised because " + cause + ". Leave it unset.");
}

Scaling resolve(InputScaling scaling, const Projection& projection) {
  switch (scaling) {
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

/// The input as the product takes it. Adds a step if it must be quantised: with its own scale, unless that is None.
Operand quantized(Call& call, Operand input, const char* scale_name, handle scale, const Projection& projection,
                  InputScaling scaling) {
  if (is_8bit(input.data.dtype)) return input;
  refuse_idle_scale(scale_name, scale, projection, scaling);
  if (!quantizes_input(projection, scaling)) return input;

  const DType dtype = is_fp8(projection.weight().data.dtype) ? DType::e4m3 : DType::int8;
  Quantize quantization{
      .x = input.data, .out = call.allocate_operand(dtype, input.data.shape), .scaling = resolve(scaling, projection)};
  if (scale.is_none()) {
    if (settings().batch_invariant && (scaling == InputScaling::tensor || scaling == InputScaling::block)) {
      throw Error("batch_invariant is on, but this input_scaling computes one scale for several tokens of " +
                  input.name + ". Use 'row' or 'group', or give a static " + scale_name + ".");
    }
    quantization.scale = call.allocate_scale(input.data.shape, quantization.scaling).view;
    input.scale = *quantization.scale;
  } else {
    quantization.static_scale = input.scale;
  }
  call.add(quantization);
  input.data = quantization.out;
  return input;
}

std::optional<View> read_residual(Call& call, handle tensor, const Dims& shape) {
  const auto residual = call.optional_input("residual", tensor);
  if (!residual) return {};
  const int missing = shape.size() - residual->shape.size();
  bool broadcasts = missing >= 0;
  for (int axis = 0; broadcasts && axis < residual->shape.size(); ++axis) {
    broadcasts = residual->shape[axis] == 1 || residual->shape[axis] == shape[axis + missing];
  }
  if (broadcasts) return residual;
  throw Error("residual has shape " + text(residual->shape) + ", but the result has shape " + text(shape) +
              ". Use that shape, or one that broadcasts to it.");
}

void add_product(Call& call, Matmul product, const Operand& input, const Projection& projection, bool constant) {
  product.constant_b = constant && !call.copied_an_input();
  apply_settings(product);
  call.add(product, "Here a is " + input.name + " and b is " + projection.weight().name + ".mT.");
}

/// Adds the chain's last product and runs the chain.
nb::object finish(Call& call, const Operand& input, const Projection& projection, handle residual, handle out_dtype,
                  handle out_scale, bool constant) {
  Matmul product = projection.times(input);
  const Dims shape = output_shape(product);
  product.addend = read_residual(call, residual, shape);
  product.out_scale = call.scale("out_scale", out_scale);
  const Output out = call.allocate(parse_dtype("out_dtype", out_dtype), shape);
  product.out = out.view;
  add_product(call, product, input, projection, constant);
  call.run();
  return out.tensor;
}

nb::object linear(Call& call, handle x, handle input_scale, handle weight, handle weight_scale, handle second,
                  handle second_scale, handle bias, handle second_bias, handle input_scaling, handle activation,
                  handle residual, handle out_dtype, handle out_scale, handle constant_weight) {
  Operand input = read_input(call, x, input_scale);
  const Projection projection(call, "weight", "bias", {weight, weight_scale, second, second_scale, bias, second_bias},
                              parse_activation(activation));
  projection.check_takes(input);
  input = quantized(call, input, "input_scale", input_scale, projection, parse_input_scaling(input_scaling));
  return finish(call, input, projection, residual, out_dtype, out_scale,
                parse_flag("constant_weight", constant_weight));
}

/// The type of a hidden layer that the up product does not quantise.
DType wide_hidden_type(DType x, DType down) {
  if (!is_8bit(down)) return down;
  return is_8bit(x) ? DType::bf16 : x;
}

/// The two projections of an MLP, and how the layer between them is scaled.
struct Perceptron {
  /// Adds the steps from the quantised input to the hidden layer as `down` takes it. With offsets, they are grouped.
  Operand hidden_layer(Call& call, const Operand& input, DType given_type,
                       const std::optional<View>& offsets = {}) const {
    Operand hidden{"the hidden layer", {}, call.scale("hidden_scale", hidden_scale)};
    if (const auto& grid = hidden.scale.grid; grid && !has_one_element(*grid)) {
      throw Error("hidden_scale has shape " + text(grid->shape) + ". Use one element, or a number.");
    }

    Matmul product = up.times(input);
    product.offsets = offsets;
    const Dims shape = output_shape(product);
    const DType down_type = down.weight().data.dtype;
    // A tile knows a static or a group scale, but not a row's, and a product cannot write int8. Those take a pass.
    if (quantizes_input(down, scaling) && is_fp8(down_type) &&
        (!hidden_scale.is_none() || resolve(scaling, down) == Scaling::group)) {
      product.out = call.allocate_operand(DType::e4m3, shape);
      if (hidden_scale.is_none()) {
        product.out_group_scales = call.allocate_scale(shape, Scaling::group).view;
        hidden.scale = *product.out_group_scales;
      } else {
        product.out_scale = hidden.scale;
      }
    } else {
      product.out = call.allocate_operand(wide_hidden_type(given_type, down_type), shape);
    }
    add_product(call, product, input, up, constant);

    hidden.data = product.out;
    return quantized(call, hidden, "hidden_scale", hidden_scale, down, scaling);
  }

  Projection up, down;
  InputScaling scaling;
  handle hidden_scale;
  bool constant = false;
};

nb::object mlp(Call& call, handle x, handle input_scale, handle up_data, handle up_scale, handle second,
               handle second_scale, handle up_bias, handle second_bias, handle down_data, handle down_scale,
               handle down_bias, handle input_scaling, handle activation, handle hidden_scale, handle residual,
               handle out_dtype, handle constant_weights) {
  const handle none = Py_None;
  const Operand given = read_input(call, x, input_scale);
  const Perceptron layer{
      {call,
       "up",
       "up_bias",
       {up_data, up_scale, second, second_scale, up_bias, second_bias},
       parse_activation(activation)},
      {call, "down", "down_bias", {down_data, down_scale, none, none, down_bias, none}, Activation::none},
      parse_input_scaling(input_scaling),
      hidden_scale,
      parse_flag("constant_weights", constant_weights)};
  layer.up.check_takes(given);
  layer.down.check_follows(layer.up);
  const Operand input = quantized(call, given, "input_scale", input_scale, layer.up, layer.scaling);
  return finish(call, layer.hidden_layer(call, input, given.data.dtype), layer.down, residual, out_dtype, none,
                layer.constant);
}

/// A step that sorts `input`, which is left naming the sorted rows.
SortByExpert sorting_of(Call& call, Operand& input, const View& expert_ids, std::int64_t experts) {
  const std::int64_t rows = expert_ids.shape[0] * expert_ids.shape[1];
  SortByExpert sort{.x = input.data,
                    .expert_ids = expert_ids,
                    .sorted = call.allocate_operand(input.data.dtype, {rows, input.depth()}),
                    .offsets = call.allocate(DType::int32, {experts}).view,
                    .slots = call.allocate(DType::int32, expert_ids.shape).view};
  if (auto grid = input.scale.grid; grid && !has_one_element(*grid)) {
    if (grid->shape.size() == 1) grid->shape.push_back(1), grid->strides.push_back(1);
    const std::int64_t groups = grid->shape[1];
    if (grid->shape[0] == 1) grid->shape[0] = input.data.shape[0], grid->strides[0] = 0;
    sort.scale = grid;
    sort.sorted_scale = call.allocate_scale({rows, input.depth()}, groups != 1 ? Scaling::group : Scaling::row).view;
    input.scale = *sort.sorted_scale;
  }
  input.data = sort.sorted;
  return sort;
}

nb::object moe(Call& call, handle x, handle input_scale, handle up_data, handle up_scale, handle second,
               handle second_scale, handle down_data, handle down_scale, handle expert_ids, handle expert_weights,
               handle input_scaling, handle activation, handle hidden_scale, handle residual, handle out_dtype) {
  const handle none = Py_None;
  const Operand given = read_input(call, x, input_scale);
  const Perceptron layer{
      {call,
       "up",
       "up_bias",
       {up_data, up_scale, second, second_scale, none, none, true},
       parse_activation(activation)},
      {call, "down", "down_bias", {down_data, down_scale, none, none, none, none, true}, Activation::none},
      parse_input_scaling(input_scaling),
      hidden_scale};
  layer.up.check_takes(given);
  layer.down.check_follows(layer.up);
  const View ids = call.indices("expert_ids", expert_ids);
  if (given.data.shape.size() != 2 || ids.shape.size() != 2 || ids.shape[0] != given.data.shape[0]) {
    throw Error(given.shape_text() + ", but expert_ids has shape " + text(ids.shape) +
                ". Give it a row for each token.");
  }
  if (layer.scaling == InputScaling::block) {
    throw Error("input_scaling is 'block', but tokens are moved one by one. Use 'tensor', 'row' or 'group'.");
  }

  Operand input = quantized(call, given, "input_scale", input_scale, layer.up, layer.scaling);
  const SortByExpert sort = sorting_of(call, input, ids, layer.up.weight().data.shape[0]);
  call.add(sort);
  const Operand hidden = layer.hidden_layer(call, input, given.data.dtype, sort.offsets);
  const DType dtype = parse_dtype("out_dtype", out_dtype);
  if (is_8bit(dtype)) throw Error("out_dtype is " + text(out_dtype) + ". Use torch.float32, bfloat16 or float16.");
  Matmul product = layer.down.times(hidden);
  product.offsets = sort.offsets;
  product.out = call.allocate_operand(dtype, output_shape(product));
  add_product(call, product, hidden, layer.down, false);

  const Dims shape{ids.shape[0], layer.down.width()};
  const Output out = call.allocate(dtype, shape);
  call.add(SumExperts{.sorted = product.out,
                      .slots = sort.slots,
                      .expert_weights = call.input("expert_weights", expert_weights),
                      .out = out.view,
                      .addend = read_residual(call, residual, shape)});
  call.run();
  return out.tensor;
}

}  // namespace

void define_layers(nb::module_& module) {
  define(module, "linear", linear);
  define(module, "mlp", mlp);
  define(module, "moe", moe);
}

}  // namespace gemm8::python

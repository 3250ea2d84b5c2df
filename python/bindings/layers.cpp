// linear and mlp, which are chains of quantisations and products.
#include <algorithm>

#include "arguments.h"
#include "functions.h"
#include "plan/inspect.h"

namespace gemm8::python {
namespace {

using nb::handle;

bool is_fp8(DType dtype) { return dtype == DType::e4m3 || dtype == DType::e5m2; }
bool is_8bit(DType dtype) { return is_fp8(dtype) || dtype == DType::int8; }
bool is_gated(Activation activation) { return activation == Activation::swiglu || activation == Activation::geglu; }

/// An input or a weight as the caller has it, with K as the last axis.
struct Operand {
  std::string name;
  View data;
  Scale scale;

  std::string shape_text() const { return name + " has shape " + text(data.shape); }
  std::int64_t depth() const { return data.shape[data.shape.size() - 1]; }
  bool has_scales_along_k() const { return scale.grid && scale.grid->shape.size() == 2 && scale.grid->shape[1] > 1; }
};

// The product would catch a wrong scale too, but would show a weight's shapes transposed.
void check_scale(const std::string& name, const Operand& operand) {
  if (!operand.scale.grid) return;
  const View& data = operand.data;
  try {
    detail::validate(Dequantize{.data = {nullptr, DType::e4m3, data.device, data.shape},
                                .scale = operand.scale,
                                .out = {nullptr, DType::fp32, data.device, data.shape}});
  } catch (const Error& error) {
    throw Error(name + " does not fit " + operand.name + ": " + error.reason());
  }
}

Operand read_input(Call& call, handle x, handle input_scale) {
  Operand input{"x", call.input("x", x), call.scale("input_scale", input_scale)};
  if (input.data.shape.size() == 0) throw Error("x has shape []. Use [..., K].");
  check_scale("input_scale", input);
  return input;
}

Operand read_weight(Call& call, const std::string& name, handle data, handle scale) {
  Operand weight{name, call.input(name, data), call.scale(name + ".scale", scale)};
  if (weight.data.shape.size() != 2) throw Error(weight.shape_text() + ". Use a matrix [N, K].");
  check_scale(name + ".scale", weight);
  return weight;
}

Scale transposed(const Scale& scale) {
  return scale.grid && scale.grid->shape.size() >= 2 ? Scale(scale.grid->transposed()) : scale;
}

View half_of(const View& bias, int half) {
  const std::int64_t size = bias.shape[0] / 2;
  const std::int64_t element_bytes = is_8bit(bias.dtype) ? 1 : bias.dtype == DType::fp32 ? 4 : 2;
  const std::int64_t offset = bias.data == nullptr ? 0 : half * size * bias.strides[0] * element_bytes;
  return {static_cast<const std::byte*>(bias.data) + offset, bias.dtype, bias.device, {size}, bias.strides};
}

/// One weight or a gated pair, with its bias and activation.
class Projection {
 public:
  /// The `second_` tensors are the up projection's, where the caller passed a pair.
  struct Arguments {
    handle data, scale, second_data, second_scale, bias, second_bias;
  };

  Projection(Call& call, const std::string& name, const std::string& bias_name, const Arguments& arguments,
             Activation activation)
      : weight_(
            read_weight(call, arguments.second_data.is_none() ? name : name + "[0]", arguments.data, arguments.scale)),
        activation_(activation) {
    if (!arguments.second_data.is_none()) {
      second_ = read_weight(call, name + "[1]", arguments.second_data, arguments.second_scale);
    }
    check_gating(name);
    read_bias(call, bias_name, arguments);
  }

  const Operand& weight() const { return weight_; }
  bool has_scales_along_k() const { return weight_.has_scales_along_k() || (second_ && second_->has_scales_along_k()); }
  std::int64_t width() const { return weight_.data.shape[0] / (is_gated(activation_) && !second_ ? 2 : 1); }

  /// The product with `input`, but for its output.
  Matmul times(const Operand& input) const {
    Matmul product{.a = input.data,
                   .b = weight_.data.transposed(),
                   .scale_a = input.scale,
                   .scale_b = transposed(weight_.scale),
                   .bias = bias_,
                   .activation = activation_};
    if (second_) product.up = {second_->data.transposed(), transposed(second_->scale), second_bias_};
    return product;
  }

 private:
  void check_gating(const std::string& name) const {
    if (!second_) {
      if (!is_gated(activation_) || weight_.data.shape[0] % 2 == 0) return;
      throw Error(weight_.shape_text() + ", but a gated activation needs an even number of rows. Use [2H, K] with " +
                  "the gate first, or a pair (gate, up).");
    }
    if (!is_gated(activation_)) {
      throw Error(name + " is a pair, but the activation is not gated. Use 'swiglu' or 'geglu', or one weight.");
    }
    if (second_->data.shape != weight_.data.shape) {
      throw Error(weight_.shape_text() + ", but " + second_->shape_text() + ". Use a gate and an up of one shape.");
    }
  }

  void read_bias(Call& call, const std::string& name, const Arguments& arguments) {
    bias_ = call.optional_input(name, arguments.bias);
    second_bias_ = call.optional_input(name + "[1]", arguments.second_bias);
    if (second_bias_ && !second_) {
      throw Error(name + " is a pair, but " + weight_.name + " is one tensor. Use one bias, with the gate's first.");
    }
    const bool spans_pair = second_ && !second_bias_;
    const Dims expected{weight_.data.shape[0] * (spans_pair ? 2 : 1)};
    for (const auto& bias : {bias_, second_bias_}) {
      if (!bias || bias->shape == expected) continue;
      throw Error(name + " has shape " + text(bias->shape) + ", but " + weight_.shape_text() + ". Use " +
                  text(expected) + (spans_pair ? ", or a pair." : "."));
    }
    if (spans_pair && bias_) {
      second_bias_ = half_of(*bias_, 1);
      bias_ = half_of(*bias_, 0);
    }
  }

  Operand weight_;
  std::optional<Operand> second_;
  std::optional<View> bias_, second_bias_;
  Activation activation_;
};

void check_depth(const Operand& input, const Operand& weight) {
  if (input.depth() == weight.depth()) return;
  throw Error(input.shape_text() + ", but " + weight.shape_text() +
              ". Their last axes must match: a weight is [N, K].");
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
  check_depth(input, projection.weight());
  input = quantized(call, input, "input_scale", input_scale, projection, parse_input_scaling(input_scaling));
  return finish(call, input, projection, residual, out_dtype, out_scale,
                parse_flag("constant_weight", constant_weight));
}

/// The type of a hidden layer that the up product does not quantise.
DType wide_hidden_type(DType x, DType down) {
  if (!is_8bit(down)) return down;
  return is_8bit(x) ? DType::bf16 : x;
}

nb::object mlp(Call& call, handle x, handle input_scale, handle up_data, handle up_scale, handle second,
               handle second_scale, handle up_bias, handle second_bias, handle down_data, handle down_scale,
               handle down_bias, handle input_scaling, handle activation, handle hidden_scale, handle residual,
               handle out_dtype, handle constant_weights) {
  const handle none = Py_None;
  const Operand given = read_input(call, x, input_scale);
  const Projection up(call, "up", "up_bias", {up_data, up_scale, second, second_scale, up_bias, second_bias},
                      parse_activation(activation));
  const Projection down(call, "down", "down_bias", {down_data, down_scale, none, none, down_bias, none},
                        Activation::none);
  check_depth(given, up.weight());
  if (up.width() != down.weight().depth()) {
    throw Error(up.weight().shape_text() + ", which makes a hidden layer " + std::to_string(up.width()) +
                " wide, but " + down.weight().shape_text() + ". Use a down of " +
                text({down.weight().data.shape[0], up.width()}) + ".");
  }
  const InputScaling scaling = parse_input_scaling(input_scaling);
  const bool constant = parse_flag("constant_weights", constant_weights);

  Operand hidden{"the hidden layer", {}, call.scale("hidden_scale", hidden_scale)};
  if (const auto& grid = hidden.scale.grid;
      grid && !std::all_of(grid->shape.begin(), grid->shape.end(), [](std::int64_t size) { return size == 1; })) {
    throw Error("hidden_scale has shape " + text(grid->shape) + ". Use one element, or a number.");
  }

  const Operand input = quantized(call, given, "input_scale", input_scale, up, scaling);
  Matmul product = up.times(input);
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
    product.out = call.allocate_operand(wide_hidden_type(given.data.dtype, down_type), shape);
  }
  add_product(call, product, input, up, constant);

  hidden.data = product.out;
  hidden = quantized(call, hidden, "hidden_scale", hidden_scale, down, scaling);
  return finish(call, hidden, down, residual, out_dtype, none, constant);
}

}  // namespace

void define_layers(nb::module_& module) {
  define(module, "linear", linear);
  define(module, "mlp", mlp);
}

}  // namespace gemm8::python

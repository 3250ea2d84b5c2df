#include "projection.h"

#include "core/formats.h"
#include "plan/inspect.h"

namespace gemm8::python {
namespace {

using nb::handle;

bool is_gated(Activation activation) { return activation == Activation::swiglu || activation == Activation::geglu; }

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

Operand read_weight(Call& call, const std::string& name, handle data, handle scale, bool for_each_expert) {
  Operand weight{name, call.input(name, data), call.scale(name + ".scale", scale)};
  if (weight.data.shape.size() != (for_each_expert ? 3 : 2)) {
    throw Error(weight.shape_text() +
                (for_each_expert ? ". Use [E, N, K]: a matrix for each expert." : ". Use a matrix [N, K]."));
  }
  check_scale(name + ".scale", weight);
  return weight;
}

Scale transposed(const Scale& scale) {
  return scale.grid && scale.grid->shape.size() >= 2 ? Scale(scale.grid->transposed()) : scale;
}

View half_of(const View& bias, int half) {
  const std::int64_t size = bias.shape[0] / 2;
  const std::int64_t offset = bias.data == nullptr ? 0 : half * size * bias.strides[0] * detail::size_of(bias.dtype);
  return {static_cast<const std::byte*>(bias.data) + offset, bias.dtype, bias.device, {size}, bias.strides};
}

}  // namespace

bool Operand::has_scales_along_k() const {
  const int rank = data.shape.size();
  return scale.grid && scale.grid->shape.size() == rank && scale.grid->shape[rank - 1] > 1;
}

Operand read_input(Call& call, handle x, handle input_scale) {
  Operand input{"x", call.input("x", x), call.scale("input_scale", input_scale)};
  if (input.data.shape.size() == 0) throw Error("x has shape []. Use [..., K].");
  check_scale("input_scale", input);
  return input;
}

Projection::Projection(Call& call, const std::string& name, const std::string& bias_name, const Arguments& arguments,
                       Activation activation)
    : weight_(read_weight(call, arguments.second_data.is_none() ? name : name + "[0]", arguments.data, arguments.scale,
                          arguments.for_each_expert)),
      activation_(activation) {
  if (!arguments.second_data.is_none()) {
    second_ = read_weight(call, name + "[1]", arguments.second_data, arguments.second_scale, arguments.for_each_expert);
  }
  check_gating(name);
  read_bias(call, bias_name, arguments);
}

std::int64_t Projection::width() const { return weight_.rows() / (is_gated(activation_) && !second_ ? 2 : 1); }

void Projection::check_takes(const Operand& input) const {
  if (input.depth() == weight_.depth()) return;
  throw Error(input.shape_text() + ", but " + weight_.shape_text() +
              ". Their last axes must match: a weight is [N, K].");
}

void Projection::check_follows(const Projection& up) const {
  Dims fitting = up.weight_.data.shape;
  fitting[fitting.size() - 2] = weight_.rows();
  fitting[fitting.size() - 1] = up.width();
  if (weight_.data.shape == fitting) return;
  throw Error(up.weight_.shape_text() + ", which makes a hidden layer " + std::to_string(up.width()) + " wide, but " +
              weight_.shape_text() + ". Use a down of " + text(fitting) + ".");
}

Matmul Projection::times(const Operand& input) const {
  Matmul product{.a = input.data,
                 .b = weight_.data.transposed(),
                 .scale_a = input.scale,
                 .scale_b = transposed(weight_.scale),
                 .bias = bias_,
                 .activation = activation_};
  if (second_) product.up = {second_->data.transposed(), transposed(second_->scale), second_bias_};
  return product;
}

void Projection::check_gating(const std::string& name) const {
  if (!second_) {
    if (!is_gated(activation_) || weight_.rows() % 2 == 0) return;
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

void Projection::read_bias(Call& call, const std::string& name, const Arguments& arguments) {
  bias_ = call.optional_input(name, arguments.bias);
  second_bias_ = call.optional_input(name + "[1]", arguments.second_bias);
  if (second_bias_ && !second_) {
    throw Error(name + " is a pair, but " + weight_.name + " is one tensor. Use one bias, with the gate's first.");
  }
  const bool spans_pair = second_ && !second_bias_;
  const Dims expected{weight_.rows() * (spans_pair ? 2 : 1)};
  for (const auto& bias : {bias_, second_bias_}) {
    if (!bias || bias->shape == expected) continue;
    throw Error(name + " has shape " + text(bias->shape) + ", but " + weight_.shape_text() + ". Use " + text(expected) +
                (spans_pair ? ", or a pair." : "."));
  }
  if (spans_pair && bias_) {
    second_bias_ = half_of(*bias_, 1);
    bias_ = half_of(*bias_, 0);
  }
}

}  // namespace gemm8::python

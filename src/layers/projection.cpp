#include "layers/projection.h"

#include "core/activation.h"
#include "core/text.h"

namespace gemm8::detail::layers {
namespace {

// The product would catch a wrong scale too, but would show a weight's shapes transposed.
void check_scale(const Arguments& arguments, const char* name, const Scale& scale, const char* owner,
                 const View& data) {
  if (!scale.grid) return;
  try {
    arguments.scale("scale", scale, "data", data);
  } catch (const Error& error) {
    refuse(name, " does not fit ", owner, ": ", error.reason());
  }
}

void check_has_axes(const Dims& x) {
  if (x.size() == 0) refuse("x has shape []. Use [..., K].");
}

/// Returns its rows.
std::int64_t check_weight(const Arguments& arguments, const WeightNames& names, const Weight& weight, int rank) {
  const std::int64_t rows = rows_of(names.data, weight.data, rank);
  arguments.check(names.data, weight.data, kWeightTypes);
  check_scale(arguments, names.scale, weight.scale, names.data, weight.data);
  arguments.groups(names.data, weight.data, weight.groups, {});
  return rows;
}

bool varies_along_k(const Weight& weight) {
  const std::optional<View>& grid = weight.scale.grid;
  return grid && grid->shape.size() == weight.data.shape.size() && last_size(*grid) > 1;
}

Scale transposed(const Scale& scale) {
  return scale.grid && scale.grid->shape.size() >= 2 ? Scale(scale.grid->transposed()) : scale;
}

std::optional<Groups> transposed(std::optional<Groups> groups) {
  if (groups) groups->scales = groups->scales.transposed();
  if (groups && groups->zeros) groups->zeros = groups->zeros->transposed();
  return groups;
}

View half_of(View bias, int half) {
  const int last = bias.shape.size() - 1;
  bias.shape[last] /= 2;
  const std::int64_t offset = half * bias.shape[last] * bias.strides[last] * size_of(bias.dtype);
  if (bias.data) bias.data = static_cast<const std::byte*>(bias.data) + offset;
  return bias;
}

}  // namespace

Input input_of(const Arguments& arguments, const View& x, const std::optional<Scale>& input_scale) {
  check_has_axes(x.shape);
  if (input_scale) check_scale(arguments, "input_scale", *input_scale, "x", x);
  return {"x", "input_scale", x, input_scale.value_or(Scale()), input_scale.has_value()};
}

Dims with_last_size(Dims shape, std::int64_t width) {
  check_has_axes(shape);
  shape[shape.size() - 1] = width;
  return shape;
}

std::int64_t rows_of(const char* name, const View& weight, int rank) {
  if (weight.shape.size() != rank)
    refuse(name, " has shape ", weight.shape,
           rank == 3 ? ". Use [E, N, K]: a matrix for each expert." : ". Use a matrix [N, K].");
  return weight.shape[rank - 2];
}

std::int64_t width_of(std::int64_t rows, Activation activation, bool is_pair) {
  return is_gated(activation) && !is_pair ? rows / 2 : rows;
}

Projection::Projection(const Arguments& arguments, const ProjectionNames& names, int rank, const Weight& first,
                       const Weight* second, Activation activation)
    : names_(names),
      first_(first),
      second_(second),
      activation_(activation),
      rows_(check_weight(arguments, names.first(second != nullptr), first, rank)) {
  if (!is_named(activation)) refuse("activation holds a value that its enum does not name.");
  if (second) check_weight(arguments, names.second, *second, rank);
  check_gating();
}

void Projection::check_biases(const Arguments& arguments) const {
  check_bias(first_.bias);
  if (second_) check_bias(second_->bias);
  if (first_.bias && bias_spans_pair())
    arguments.check(names_.gate.bias, *first_.bias, kUnquantizedTypes);  // before its cut
}

bool Projection::has_scales_along_k() const { return varies_along_k(first_) || (second_ && varies_along_k(*second_)); }

void Projection::check_takes(const View& x) const {
  if (last_size(x) != last_size(weight()))
    refuse("x has shape ", x.shape, ", but ", name(), " has shape ", weight().shape,
           ". Their last axes must match: a weight is [N, K].");
}

void Projection::check_follows(const Projection& up) const {
  Dims fitting = up.weight().shape;
  fitting[fitting.size() - 2] = rows_;
  fitting[fitting.size() - 1] = up.width();
  if (weight().shape != fitting)
    refuse(up.name(), " has shape ", up.weight().shape, ", which makes a hidden layer ", up.width(), " wide, but ",
           name(), " has shape ", weight().shape, ". Use a down of ", fitting, ".");
}

Matmul Projection::times(const Input& input) const {
  Matmul product{.a = input.data,
                 .b = weight().transposed(),
                 .scale_a = input.scale,
                 .scale_b = transposed(first_.scale),
                 .bias = first_.bias,
                 .activation = activation_,
                 .groups_b = transposed(first_.groups)};
  if (second_)
    product.up = {second_->data.transposed(), transposed(second_->scale), second_->bias, transposed(second_->groups)};
  if (first_.bias && bias_spans_pair()) {
    product.bias = half_of(*first_.bias, 0);
    product.up->bias = half_of(*first_.bias, 1);
  }
  return product;
}

void Projection::check_gating() const {
  if (!second_) {
    if (is_gated(activation_) && rows_ % 2 != 0)
      refuse(name(), " has shape ", weight().shape, ", but a gated activation needs an even number of rows. ",
             "Use [2H, K] with the gate first, or a pair (gate, up).");
    return;
  }
  if (!is_gated(activation_))
    refuse(names_.single.data, " is a pair, but the activation is not gated. Use 'swiglu' or 'geglu', or one weight.");
  if (second_->data.shape != weight().shape)
    refuse(name(), " has shape ", weight().shape, ", but ", names_.second.data, " has shape ", second_->data.shape,
           ". Use a gate and an up of one shape.");
}

void Projection::check_bias(const std::optional<View>& bias) const {
  if (!bias) return;
  Dims expected = batch_axes(weight().shape);
  expected.push_back(rows_ * (bias_spans_pair() ? 2 : 1));
  if (bias->shape != expected)
    refuse(names_.single.bias, " has shape ", bias->shape, ", but ", name(), " has shape ", weight().shape, ". Use ",
           expected, bias_spans_pair() ? ", or a pair." : ".");
}

}  // namespace gemm8::detail::layers

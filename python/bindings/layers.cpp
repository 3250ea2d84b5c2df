// linear, mlp and moe.
#include "arguments.h"
#include "functions.h"
#include "layers/layout.h"
#include "layers/names.h"
#include "promise.h"

namespace gemm8::python {
namespace {

using namespace detail::layers;

struct WeightArguments {
  Argument data, scale, bias;
};

Weight read_weight(Call& call, const WeightNames& names, const WeightArguments& weight) {
  Weight read = call.weight(weight.data.called(names.data), weight.scale.called(names.scale));
  read.bias = call.optional_input(weight.bias.called(names.bias));
  return read;
}

std::optional<Weight> read_second(Call& call, const ProjectionNames& names, const WeightArguments& weight) {
  if (!weight.data.is_none()) return read_weight(call, names.second, weight);
  if (weight.bias.is_none()) return {};
  throw Error(std::string(names.single.bias) + " is a pair, but " + names.single.data +
              " is one tensor. Use one bias, with the gate's first.");
}

template <const char* kParameters>
void read_norm(Call& call, Arguments<kParameters> in, Norm& norm) {
  if (in["norm"].is_none()) return;
  const auto read = [&](auto& own) {
    own.eps = parse_number(in["norm_eps"].called(kNormNames.eps));
    if (in["norm_weight"].is_none()) return;
    own.weight = call.input(in["norm_weight"].called(kNormNames.weight));
    // The library would take a traced tensor of no axes, which has no data either, for a norm without a weight.
    if (own.weight.shape.size() == 0) throw Error("norm.weight has shape []. Use [K], or None.");
  };
  if (parse_norm(in["norm"]) == detail::NormKind::rms) return read(norm.emplace<RmsNorm>());
  LayerNorm& layer_norm = norm.emplace<LayerNorm>();
  read(layer_norm);
  layer_norm.bias = call.optional_input(in["norm_bias"].called(kNormNames.bias));
}

/// Who vouches for the weights: the caller, by an argument, or a module, for which they are settled here.
enum class Promise : std::uint8_t { argument, module };

template <Promise kPromise>
bool is_constant(const Call& call, Argument flag, std::initializer_list<nb::handle> weights) {
  bool constant = kPromise == Promise::module || parse_flag(flag);
  if (kPromise == Promise::module)
    for (const nb::handle weight : weights) constant &= settle(weight);
  return constant && !call.copied_an_input();
}

template <Layer Operation>
nb::object run_layer(Call& call, Operation& layer, DType out_dtype) {
  apply_settings(layer);
  call.add_result(layer.out, dense_layout(out_dtype, call.device(), output_shape(layer)));
  return call.run(layer);
}

constexpr char kLinear[] =
    "Tensor x, Scale input_scale, Tensor weight, Tensor?+ weight_scale, Tensor? second_weight, Tensor?+ second_scale, "
    "Tensor? bias, Tensor? second_bias, str? input_scaling, str? activation, Tensor? residual, ScalarType out_dtype, "
    "Scale out_scale, bool constant_weight, str norm, Tensor? norm_weight, Tensor? norm_bias, float norm_eps";

template <Promise kPromise>
nb::object linear(Call& call, Arguments<kLinear> in) {
  Linear layer{
      .x = call.input(in["x"]),
      .weight = read_weight(call, kWeightNames.first(!in["second_weight"].is_none()),
                            {in["weight"], in["weight_scale"], in["bias"]}),
      .second_weight = read_second(call, kWeightNames, {in["second_weight"], in["second_scale"], in["second_bias"]}),
      .input_scaling = parse_input_scaling(in["input_scaling"]),
      .input_scale = call.optional_scale(in["input_scale"]),
      .residual = call.optional_input(in["residual"]),
      .out_scale = call.scale(in["out_scale"])};
  read_norm(call, in, layer.norm);
  layer.constant_weight = is_constant<kPromise>(
      call, in["constant_weight"], {in["weight"], in["weight_scale"], in["second_weight"], in["second_scale"]});
  layer.activation = parse_activation(in["activation"], layer.clamp);
  return run_layer(call, layer, parse_dtype(in["out_dtype"]));
}

/// What an `Mlp` and a `Moe` have in common.
template <Layer Perceptron, const char* kParameters>
Perceptron read_perceptron(Call& call, Arguments<kParameters> in) {
  Perceptron layer{
      .x = call.input(in["x"]),
      .up = read_weight(call, kUpNames.first(!in["second_up"].is_none()), {in["up"], in["up_scale"], in["up_bias"]}),
      .second_up = read_second(call, kUpNames, {in["second_up"], in["second_scale"], in["second_bias"]}),
      .down = read_weight(call, kDownNames.single, {in["down"], in["down_scale"], in["down_bias"]}),
      .input_scaling = parse_input_scaling(in["input_scaling"]),
      .input_scale = call.optional_scale(in["input_scale"]),
      .hidden_scale = call.optional_scale(in["hidden_scale"]),
      .residual = call.optional_input(in["residual"])};
  layer.activation = parse_activation(in["activation"], layer.clamp);
  return layer;
}

constexpr char kMlp[] =
    "Tensor x, Scale input_scale, Tensor up, Tensor?+ up_scale, Tensor? second_up, Tensor?+ second_scale, "
    "Tensor? up_bias, Tensor? second_bias, Tensor down, Tensor?+ down_scale, Tensor? down_bias, str? input_scaling, "
    "str? activation, Scale hidden_scale, Tensor? residual, ScalarType out_dtype, bool constant_weights, "
    "str norm, Tensor? norm_weight, Tensor? norm_bias, float norm_eps";

template <Promise kPromise>
nb::object mlp(Call& call, Arguments<kMlp> in) {
  auto layer = read_perceptron<Mlp>(call, in);
  read_norm(call, in, layer.norm);
  layer.constant_weights = is_constant<kPromise>(
      call, in["constant_weights"],
      {in["up"], in["up_scale"], in["second_up"], in["second_scale"], in["down"], in["down_scale"]});
  return run_layer(call, layer, parse_dtype(in["out_dtype"]));
}

constexpr char kMoe[] =
    "Tensor x, Scale input_scale, Tensor up, Tensor?+ up_scale, Tensor? second_up, Tensor?+ second_scale, Tensor down, "
    "Tensor?+ down_scale, Tensor expert_ids, Tensor expert_weights, str? input_scaling, str? activation, "
    "Scale hidden_scale, Tensor? residual, ScalarType out_dtype, Tensor? up_bias, Tensor? second_bias, "
    "Tensor? down_bias";

nb::object moe(Call& call, Arguments<kMoe> in) {
  auto layer = read_perceptron<Moe>(call, in);
  layer.expert_ids = call.indices(in["expert_ids"]);
  layer.expert_weights = call.input(in["expert_weights"]);
  const DType dtype = parse_dtype(in["out_dtype"]);
  if (detail::format_of(dtype).quantized())
    throw Error("out_dtype is " + text(in["out_dtype"]) + ". Use torch.float32, bfloat16 or float16.");
  return run_layer(call, layer, dtype);
}

}  // namespace

void define_layers(nb::module_& module) {
  define(module, "linear", linear<Promise::argument>);
  define(module, "mlp", mlp<Promise::argument>);
  define(module, "module_linear", linear<Promise::module>, "linear");
  define(module, "module_mlp", mlp<Promise::module>, "mlp");
  module.def("settle", settle, nb::arg("tensor").none());
  module.def("set_synchronizer", set_synchronizer);
  define(module, "moe", moe);
}

}  // namespace gemm8::python

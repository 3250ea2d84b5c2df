#include "core/arguments.h"
#include "core/describe.h"
#include "core/text.h"

namespace gemm8::detail {
namespace {

/// Starts an operation on a tensor whose last axis is K.
template <class Operation>
Operation over(const char* name, const View& view, const Arguments& arguments) {
  const int rank = view.shape.size();
  if (rank == 0) refuse(name, " has no axes. Give it at least one, which is K.");
  Operation operation;
  operation.device = view.device;
  operation.m = rank > 1 ? static_cast<int>(view.shape[rank - 2]) : 1;
  operation.k = static_cast<int>(view.shape[rank - 1]);
  operation.batch = arguments.batch();
  return operation;
}

void describe_scale(const Arguments& arguments, const Quantize& quantization, Cast& cast) {
  if (quantization.scale.has_value() == quantization.static_scale.has_value())
    refuse("set either scale, to receive computed scales, or static_scale.");
  if (quantization.scaling > Scaling::block) refuse("scaling holds a value that its enum does not name.");
  if (!(quantization.amax_limit > 0)) refuse("amax_limit is ", quantization.amax_limit, ", but must be above 0.");
  cast.computes_scale = quantization.scale.has_value();
  if (cast.computes_scale) {
    arguments.check_output("scale", *quantization.scale, scale_shape(quantization.x.shape, quantization.scaling),
                           {DType::fp32});
    static_cast<Matrix&>(cast.scale) = arguments.matrix(*quantization.scale);
    cast.scale.row_shift = quantization.scaling == Scaling::block ? kGroupShift : 0;
    cast.scaling = quantization.scaling;
    cast.power_of_two = quantization.power_of_two;
    cast.amax_limit = quantization.amax_limit;
  } else {
    if (quantization.power_of_two || quantization.amax_limit != INFINITY)
      refuse("power_of_two and amax_limit shape a computed scale, but a static scale is given. Leave them out.");
    cast.scale = arguments.scale("scale", *quantization.static_scale, "x", quantization.x);
  }
}

void describe_norm(const Arguments& arguments, const AnyNorm& norm, const View& x, Cast& cast) {
  check_norm(arguments, {"weight", "bias", "eps"}, norm, x);
  cast.norm = norm.kind;
  if (is_given(norm.weight)) cast.norm_weight = arguments.matrix(norm.weight);
  if (norm.bias) cast.norm_bias = arguments.matrix(*norm.bias);
  cast.eps = norm.eps;
  cast.batch_invariant = norm.batch_invariant;
  if (norm.residual) {
    arguments.check_output("residual", *norm.residual, x.shape, kUnquantizedTypes);
    cast.residual = arguments.matrix(*norm.residual);
  }
}

Cast describe_cast(const Quantize& quantization, bool quantizes) {
  const View& x = quantization.x;
  const Arguments arguments("x", x, batch_axes(x.shape));
  arguments.check("x", x, kUnquantizedTypes);
  Cast cast = over<Cast>("x", x, arguments);
  arguments.check_output("out", quantization.out, x.shape, quantizes ? k8BitTypes : kUnquantizedTypes);
  cast.x = arguments.matrix(x);
  cast.out = arguments.matrix(quantization.out);
  cast.computes_scale = false;
  if (quantizes) describe_scale(arguments, quantization, cast);
  if (quantization.norm && quantization.layer_norm) refuse("norm and layer_norm are both set. Set one of them.");
  if (quantization.norm) describe_norm(arguments, AnyNorm(*quantization.norm), x, cast);
  if (quantization.layer_norm) describe_norm(arguments, AnyNorm(*quantization.layer_norm), x, cast);
  return cast;
}

/// True for the `b` of a product that has 4 bits, or whose scales vary by column: its K is the second last axis.
bool is_transposed(const Dequantize& dequantization) {
  const Dims& shape = dequantization.data.shape;
  const std::optional<View>& grid = dequantization.scale.grid;
  const int last = shape.size() - 1;
  if (const auto& groups = dequantization.groups) {
    const auto is_full = [&](const Dims& dims) { return dims.size() == shape.size(); };
    const Dims& strides = dequantization.data.strides;
    return last > 0 && is_full(strides) && strides[last] != 1 && strides[last - 1] == 1 &&
           is_full(groups->scales.shape) && dequantization.out.shape == shape;
  }
  return last > 0 && grid && grid->shape.size() == shape.size() && dequantization.out.shape == shape &&
         shape[last] > 1 && grid->shape[last] == shape[last] &&
         (grid->shape[last - 1] == 1 || grid->shape[last - 1] == ceil_div(shape[last - 1], kGroup));
}

Copy describe_upright(const Dequantize& dequantization) {
  const View& data = dequantization.data;
  const Arguments arguments("data", data, batch_axes(data.shape),
                            dequantization.groups || is_four_bit(data.dtype) ? k4BitTypes : k8BitTypes);
  Copy copy = over<Copy>("data", data, arguments);
  arguments.check_output("out", dequantization.out, data.shape, kUnquantizedTypes);
  copy.from = arguments.matrix(data);
  copy.to = arguments.matrix(dequantization.out);
  copy.scale = arguments.scale("scale", dequantization.scale, "data", data);
  copy.groups = arguments.groups("data", data, dequantization.groups, copy.scale);
  return copy;
}

}  // namespace

void check_norm(const Arguments& arguments, const NormNames& names, const AnyNorm& norm, const View& x) {
  const Dims row{x.shape[x.shape.size() - 1]};
  const auto check_vector = [&](const char* name, const View& vector) {
    arguments.check(name, vector, kUnquantizedTypes);
    if (vector.shape != row) refuse(name, " has shape ", vector.shape, ", but x is ", x.shape, ". Use ", row, ".");
  };
  if (is_given(norm.weight)) check_vector(names.weight, norm.weight);
  if (norm.bias) check_vector(names.bias, *norm.bias);
  if (!(norm.eps >= 0)) refuse(names.eps, " is ", norm.eps, ", but must be 0 or more.");
}

Cast describe(const Quantize& quantization) { return describe_cast(quantization, true); }
Cast describe(const Normalize& normalization) { return describe_cast(normalization, false); }

Packing describe(const QuantizeWeight& quantization) {
  const auto& [x, out, scales, group_size, zeros, scale, search_clipping] = quantization;
  const Arguments arguments("x", x, batch_axes(x.shape), kUnquantizedTypes);
  if (x.shape.size() < 2) refuse("x has shape ", x.shape, ", but only a weight can have 4 bits. Use [..., N, K].");
  auto packing = over<Packing>("x", x, arguments);
  arguments.check_output("out", out, x.shape, k4BitTypes);
  packing.groups = arguments.groups("out", out, Groups{scales, group_size, zeros}, {});
  arguments.check_output("scales", scales, scales.shape, {scales.dtype});
  if (zeros) arguments.check_output("zeros", *zeros, scales.shape, {DType::uint8});
  if (scale.has_value() != (scales.dtype == DType::e4m3))
    refuse("scale is ", scale ? "" : "not ", "set, but scales has dtype ", scales.dtype, ". Set it for NVFP4 alone.");
  if (scale) {
    Dims shape = batch_axes(x.shape);
    shape.push_back(1), shape.push_back(1);
    arguments.check_output("scale", *scale, shape, {DType::fp32});
    packing.scale = arguments.matrix(*scale);
  }
  packing.x = arguments.matrix(x);
  packing.out = arguments.matrix(out);
  packing.searches = search_clipping;
  return packing;
}

Copy describe(const Dequantize& dequantization) {
  if (is_transposed(dequantization)) {
    Dequantize upright = dequantization;
    upright.data = upright.data.transposed();
    if (auto& grid = upright.scale.grid; grid && grid->shape.size() > 1) grid = grid->transposed();
    if (auto& groups = upright.groups) {
      groups->scales = groups->scales.transposed();
      if (groups->zeros) groups->zeros = groups->zeros->transposed();
    }
    static_cast<View&>(upright.out) = upright.out.transposed();
    return describe_upright(upright);
  }
  return describe_upright(dequantization);
}

}  // namespace gemm8::detail

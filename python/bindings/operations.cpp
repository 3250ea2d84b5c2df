// The functions that are one operation of the library.
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "arguments.h"
#include "functions.h"
#include "plan/inspect.h"

namespace gemm8::python {
namespace {

using nb::handle;

nb::object run_product(Call& call, const Matmul& product, const nb::object& out) {
  call.add(product);
  call.run();
  return out;
}

nb::object explain_product(Call& /*call*/, const Matmul& product, const nb::object& /*out*/) {
  const Plan plan = plan_product(product);
  return nb::make_tuple(plan.explain(), plan.workspace_bytes());
}

nb::object list_candidates(Call& /*call*/, const Matmul& product, const nb::object& /*out*/) {
  return nb::cast(detail::candidates(product));
}

/// Gives the product the caller's `out` and returns None, or gives it a new tensor and returns that.
nb::object attach_output(Call& call, Matmul& product, handle out_dtype, handle out) {
  if (const auto given = call.optional_output("out", out)) {
    if (!out_dtype.is_none() && parse_dtype("out_dtype", out_dtype) != given->dtype) {
      throw Error("out_dtype is " + text(out_dtype) + ", but out is " + text(out.attr("dtype")) +
                  ". Leave out_dtype unset.");
    }
    product.out = *given;
    return nb::none();
  }
  const Output result = call.allocate(parse_dtype("out_dtype", out_dtype), output_shape(product));
  product.out = result.view;
  return result.tensor;
}

template <auto use>
nb::object with_product(Call& call, handle a, handle b, handle scale_a, handle scale_b, handle bias, handle out_dtype,
                        handle activation, handle addend, handle out_scale, handle accumulate, handle constant_b,
                        handle backend, handle amax, handle out, handle out_before_bias, handle round_before_bias,
                        handle overlap, handle prefetch) {
  Matmul product{.a = call.input("a", a),
                 .b = call.input("b", b),
                 .scale_a = call.scale("scale_a", scale_a),
                 .scale_b = call.scale("scale_b", scale_b),
                 .bias = call.optional_input("bias", bias),
                 .activation = parse_activation(activation),
                 .addend = call.optional_input("addend", addend),
                 .out_scale = call.scale("out_scale", out_scale),
                 .amax = call.optional_output("amax", amax),
                 .accumulate = parse_accumulate(accumulate),
                 .constant_b = parse_flag("constant_b", constant_b) && !call.copied_an_input(),
                 .backend = parse_backend(backend)};
  if (!out_before_bias.is_none()) product.out_before_bias = call.optional_output("out_before_bias", out_before_bias);
  if (!round_before_bias.is_none()) product.round_before_bias = parse_flag("round_before_bias", round_before_bias);
  if (!overlap.is_none()) product.overlap = parse_number("overlap", overlap);
  if (!prefetch.is_none()) product.prefetch = parse_number("prefetch", prefetch);
  apply_settings(product);
  return use(call, product, attach_output(call, product, out_dtype, out));
}

template <auto use>
nb::object with_grouped_product(Call& call, handle a, handle b, handle scale_a, handle scale_b, handle offsets,
                                handle bias, handle out_dtype, handle activation, handle accumulate, handle out) {
  Matmul product{.a = call.input("a", a),
                 .b = call.input("b", b),
                 .scale_a = call.scale("scale_a", scale_a),
                 .scale_b = call.scale("scale_b", scale_b),
                 .bias = call.optional_input("bias", bias),
                 .activation = parse_activation(activation),
                 .accumulate = parse_accumulate(accumulate),
                 .offsets = call.indices("offsets", offsets)};
  apply_settings(product);
  return use(call, product, attach_output(call, product, out_dtype, out));
}

// Completes a quantisation whose scales are computed, runs it, and returns (data, scale).
nb::object run_dynamic(Call& call, Quantize quantization, DType dtype) {
  const Output data = call.allocate(dtype, quantization.x.shape);
  const Output scale = call.allocate_scale(quantization.x.shape, quantization.scaling);
  quantization.out = data.view;
  quantization.scale = scale.view;
  call.add(quantization);
  call.run();
  return nb::make_tuple(data.tensor, scale.tensor);
}

nb::object quantize(Call& call, handle x, handle scaling, handle dtype, handle power_of_two, handle amax_limit,
                    handle scale, handle out) {
  Quantize quantization{.x = call.input("x", x),
                        .scaling = parse_scaling(scaling),
                        .power_of_two = parse_flag("power_of_two", power_of_two)};
  if (!amax_limit.is_none()) quantization.amax_limit = parse_number("amax_limit", amax_limit);
  if (scale.is_none()) {
    if (!out.is_none()) throw Error("out is given, but there is no static scale. Pass scale, or leave out unset.");
    return run_dynamic(call, quantization, parse_dtype("dtype", dtype));
  }
  quantization.static_scale = call.scale("scale", scale);
  const auto given = call.optional_output("out", out);
  if (given && given->dtype != parse_dtype("dtype", dtype)) {
    throw Error("dtype is " + text(dtype) + ", but out is " + text(out.attr("dtype")) + ". Pass the dtype of out.");
  }
  const Output data =
      given ? Output{nb::none(), *given} : call.allocate(parse_dtype("dtype", dtype), quantization.x.shape);
  quantization.out = data.view;
  call.add(quantization);
  call.run();
  return data.tensor;
}

nb::object quantize_both_ways(Call& call, handle x, handle scaling, handle dtype, handle power_of_two, handle by_rows,
                              handle by_columns, handle column_sums, handle scale, handle amax) {
  constexpr std::int64_t kLine = 128;  // a rule for the pitch that a traced size can follow without a guard
  QuantizeBothWays both{.x = call.input("x", x),
                        .scaling = parse_scaling(scaling),
                        .power_of_two = parse_flag("power_of_two", power_of_two),
                        .amax = call.optional_output("amax", amax)};
  const Dims& shape = both.x.shape;
  if (shape.size() != 2) throw Error("x has shape " + text(shape) + ". Use a matrix [M, K].");
  if (!scale.is_none()) both.static_scale = call.scale("scale", scale);
  const DType format = parse_dtype("dtype", dtype);

  nb::list results;
  const auto allocate_way = [&](bool wanted, const Dims& size) -> std::optional<QuantizedOutput> {
    const bool has_scale = wanted && !both.static_scale;
    const std::int64_t pitch = std::max<std::int64_t>((size[1] + kLine - 1) / kLine, 1) * kLine;
    const Output data = wanted ? call.allocate_padded(format, size, pitch) : call.allocate(format, {0});
    const Output scales = has_scale ? call.allocate_scale(size, both.scaling) : call.allocate(DType::fp32, {0});
    results.append(data.tensor);
    results.append(scales.tensor);
    if (!wanted) return {};
    return QuantizedOutput{data.view, has_scale ? std::optional(scales.view) : std::nullopt};
  };
  both.by_rows = allocate_way(parse_flag("by_rows", by_rows), shape);
  both.by_columns = allocate_way(parse_flag("by_columns", by_columns), {shape[1], shape[0]});
  const bool sums_columns = parse_flag("column_sums", column_sums);
  const Output sums = call.allocate(DType::fp32, {sums_columns ? shape[1] : 0});
  if (sums_columns) both.column_sums = sums.view;
  results.append(sums.tensor);
  call.add(both);
  call.run();
  return nb::tuple(results);
}

nb::object rms_norm_quantize(Call& call, handle x, handle weight, handle eps, handle scaling, handle residual) {
  const Quantize quantization{.x = call.input("x", x),
                              .scaling = parse_scaling(scaling),
                              .norm = RmsNorm{.weight = call.input("weight", weight),
                                              .eps = parse_number("eps", eps),
                                              .residual = call.optional_output("residual", residual),
                                              .batch_invariant = settings().batch_invariant}};
  return run_dynamic(call, quantization, DType::e4m3);
}

nb::object dequantize(Call& call, handle data, handle scale, handle dtype) {
  Dequantize dequantization{.data = call.input("q.data", data), .scale = call.scale("q.scale", scale)};
  const Output out = call.allocate(parse_dtype("dtype", dtype), dequantization.data.shape);
  dequantization.out = out.view;
  call.add(dequantization);
  call.run();
  return out.tensor;
}

}  // namespace

void define_operations(nb::module_& module) {
  define(module, "scaled_mm", with_product<run_product>);
  define(module, "explain", with_product<explain_product>);
  define(module, "candidates", with_product<list_candidates>);
  define(module, "tuning_case", with_product<tuning_case>);
  define(module, "grouped_mm", with_grouped_product<run_product>);
  define(module, "explain_grouped", with_grouped_product<explain_product>, "explain");
  define(module, "grouped_candidates", with_grouped_product<list_candidates>);
  define(module, "quantize", quantize);
  define(module, "quantize_both_ways", quantize_both_ways);
  define(module, "rms_norm_quantize", rms_norm_quantize);
  define(module, "dequantize", dequantize);
}

}  // namespace gemm8::python

// The functions that are one operation of the library.
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "arguments.h"
#include "functions.h"
#include "layers/layout.h"

namespace gemm8::python {
namespace {

using detail::layers::dense_layout, detail::layers::group_layout, detail::layers::scale_layout;

nb::object run_product(Call& call, Matmul& product) { return call.run(product); }

/// Asks the planner about a product, and runs nothing.
template <nb::object (*question)(const Matmul&)>
nb::object ask(Call& call, Matmul& product) {
  return call.proceeds(product) ? question(product) : nb::none();
}

nb::object explanation(const Matmul& product) {
  const Plan plan = plan_product(product);
  return nb::make_tuple(plan.explain(), plan.workspace_bytes());
}

nb::object candidates(const Matmul& product) { return nb::cast(detail::candidates(product)); }

/// Gives the product the caller's `out`, or else a result.
void attach_output(Call& call, Matmul& product, Argument out_dtype, Argument out) {
  const auto given = call.optional_output(out);
  if (!given) {
    call.add_result(product.out, dense_layout(parse_dtype(out_dtype), call.device(), output_shape(product)));
    return;
  }
  if (!out_dtype.is_none() && parse_dtype(out_dtype) != given->dtype) {
    throw Error("out_dtype is " + text(out_dtype) + ", but out is " + text(out.attr("dtype")) +
                ". Leave out_dtype unset.");
  }
  product.out = *given;
}

/// What a dense and a grouped product have in common, but for the output.
template <const char* kParameters>
Matmul read_product(Call& call, Arguments<kParameters> in) {
  const View a = call.input(in["a"]);
  const Weight b = call.weight(in["b"], in["scale_b"]);
  Matmul product{.a = a,
                 .b = b.data,
                 .scale_a = call.scale(in["scale_a"]),
                 .scale_b = b.scale,
                 .bias = call.optional_input(in["bias"]),
                 .accumulate = parse_accumulate(in["accumulate"]),
                 .groups_b = b.groups};
  product.activation = parse_activation(in["activation"], product.clamp);
  apply_settings(product);
  return product;
}

constexpr char kScaledMm[] =
    "Tensor a, Tensor b, Scale scale_a, Scale+ scale_b, Tensor? bias, ScalarType? out_dtype, str? activation, "
    "Tensor? addend, Scale out_scale, str accumulate, bool constant_b, str backend, Tensor!? amax, Tensor! out, "
    "Tensor!? out_before_bias, bool round_before_bias, float? overlap, float? prefetch, Tensor? counts, "
    "int? expected_count, Tensor? k_offsets";

template <auto use>
nb::object with_product(Call& call, Arguments<kScaledMm> in) {
  Matmul product = read_product(call, in);
  product.addend = call.optional_input(in["addend"]);
  product.out_scale = call.scale(in["out_scale"]);
  product.amax = call.optional_output(in["amax"]);
  product.constant_b = parse_flag(in["constant_b"]) && !call.copied_an_input();
  product.backend = parse_backend(in["backend"]);
  product.out_before_bias = call.optional_output(in["out_before_bias"]);
  if (const Argument flag = in["round_before_bias"]; !flag.is_none()) product.round_before_bias = parse_flag(flag);
  if (const Argument share = in["overlap"]; !share.is_none()) product.overlap = parse_number(share);
  if (const Argument share = in["prefetch"]; !share.is_none()) product.prefetch = parse_number(share);
  if (const Argument counts = in["counts"]; !counts.is_none()) product.counts = call.indices(counts);
  if (const Argument count = in["expected_count"]; !count.is_none()) product.expected_count = parse_count(count);
  if (const Argument ends = in["k_offsets"]; !ends.is_none()) product.k_offsets = call.indices(ends);
  attach_output(call, product, in["out_dtype"], in["out"]);
  return use(call, product);
}

constexpr char kGroupedMm[] =
    "Tensor a, Tensor b, Scale scale_a, Scale+ scale_b, Tensor offsets, Tensor? bias, ScalarType? out_dtype, "
    "str? activation, str accumulate, Tensor! out, Tensor? experts";

template <auto use>
nb::object with_grouped_product(Call& call, Arguments<kGroupedMm> in) {
  Matmul product = read_product(call, in);
  product.offsets = call.indices(in["offsets"]);
  if (const Argument experts = in["experts"]; !experts.is_none()) product.experts = call.indices(experts);
  attach_output(call, product, in["out_dtype"], in["out"]);
  return use(call, product);
}

/// Completes a quantisation whose scales are computed, runs it, and returns (data, scale).
nb::object run_dynamic(Call& call, Quantize& quantization, DType dtype) {
  const Dims& shape = quantization.x.shape;
  call.add_result(quantization.out, dense_layout(dtype, call.device(), shape));
  quantization.scale = MutableView();
  call.add_result(*quantization.scale, scale_layout(call.device(), shape, quantization.scaling));
  return call.run(quantization);
}

constexpr char kQuantize[] =
    "Tensor x, str scaling, ScalarType dtype, bool power_of_two, float? amax_limit, Scale scale, Tensor! out";

nb::object quantize(Call& call, Arguments<kQuantize> in) {
  Quantize quantization{.x = call.input(in["x"]),
                        .scaling = parse_scaling(in["scaling"]),
                        .static_scale = call.optional_scale(in["scale"]),
                        .power_of_two = parse_flag(in["power_of_two"])};
  if (const Argument limit = in["amax_limit"]; !limit.is_none()) quantization.amax_limit = parse_number(limit);
  const DType dtype = parse_dtype(in["dtype"]);
  const Argument out = in["out"];
  if (!quantization.static_scale) {
    if (!out.is_none()) throw Error("out is given, but there is no static scale. Pass scale, or leave out unset.");
    return run_dynamic(call, quantization, dtype);
  }
  if (const auto given = call.optional_output(out)) {
    if (given->dtype != dtype) {
      throw Error("dtype is " + text(in["dtype"]) + ", but out is " + text(out.attr("dtype")) +
                  ". Pass the dtype of out.");
    }
    quantization.out = *given;
  } else {
    call.add_result(quantization.out, dense_layout(dtype, call.device(), quantization.x.shape));
  }
  return call.run(quantization);
}

constexpr char kRmsNormQuantize[] = "Tensor x, Tensor weight, float eps, str scaling, Tensor! residual";

nb::object rms_norm_quantize(Call& call, Arguments<kRmsNormQuantize> in) {
  Quantize quantization{.x = call.input(in["x"]),
                        .scaling = parse_scaling(in["scaling"]),
                        .norm = RmsNorm{.weight = call.input(in["weight"]),
                                        .eps = parse_number(in["eps"]),
                                        .residual = call.optional_output(in["residual"]),
                                        .batch_invariant = settings().batch_invariant}};
  return run_dynamic(call, quantization, DType::e4m3);
}

constexpr char kQuantize4Bit[] = "Tensor x, str format, int group_size, bool search_clipping";

/// Returns the codes and their scales, and then uint4's zero points or NVFP4's factor.
nb::object quantize_4bit(Call& call, Arguments<kQuantize4Bit> in) {
  QuantizeWeight quantization{.x = call.input(in["x"]),
                              .group_size = parse_count(in["group_size"]),
                              .search_clipping = parse_flag(in["search_clipping"])};
  const View& x = quantization.x;
  const DType format = parse_four_bit_format(in["format"]);
  const bool is_nvfp4 = format == DType::e2m1 && quantization.group_size == 16;
  const DType scale_type = is_nvfp4                 ? DType::e4m3
                           : format == DType::e2m1  ? DType::e8m0
                           : x.dtype == DType::fp16 ? DType::fp16
                                                    : DType::bf16;
  const auto grid = [&](DType dtype) { return group_layout(dtype, call.device(), x.shape, quantization.group_size); };
  call.add_result(quantization.out, {nullptr, format, call.device(), x.shape});
  call.add_result(quantization.scales, grid(scale_type));
  if (format == DType::uint4) call.add_result(quantization.zeros.emplace(), grid(DType::uint8));
  if (is_nvfp4 && x.shape.size() >= 2) {
    Dims shape = x.shape;
    shape[shape.size() - 1] = shape[shape.size() - 2] = 1;
    call.add_result(quantization.scale.emplace(), dense_layout(DType::fp32, call.device(), shape));
  }
  return call.run(quantization);
}

constexpr char kDequantize[] = "Tensor data, Tensor+ scale, ScalarType dtype";

nb::object dequantize(Call& call, Arguments<kDequantize> in) {
  const Weight q = call.weight(in["data"].called("q.data"), in["scale"].called("q.scale"));
  Dequantize dequantization{.data = q.data, .scale = q.scale, .groups = q.groups};
  call.add_result(dequantization.out, dense_layout(parse_dtype(in["dtype"]), call.device(), dequantization.data.shape));
  return call.run(dequantization);
}

}  // namespace

void define_operations(nb::module_& module) {
  define(module, "scaled_mm", with_product<run_product>);
  define(module, "explain", with_product<ask<explanation>>);
  define(module, "candidates", with_product<ask<candidates>>);
  define(module, "tuning_case", with_product<ask<tuning_case>>);
  define(module, "planned_product", with_product<ask<planned_product>>);
  define(module, "grouped_mm", with_grouped_product<run_product>);
  define(module, "explain_grouped", with_grouped_product<ask<explanation>>, "explain");
  define(module, "grouped_candidates", with_grouped_product<ask<candidates>>);
  define(module, "quantize", quantize);
  define(module, "rms_norm_quantize", rms_norm_quantize);
  define(module, "quantize_4bit", quantize_4bit, "quantize");
  define(module, "dequantize", dequantize);
}

}  // namespace gemm8::python

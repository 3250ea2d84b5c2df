#include <algorithm>

#include "core/arguments.h"
#include "core/describe.h"
#include "core/text.h"

namespace gemm8::detail {
namespace {

constexpr int kInt8KLimit = 1 << 17;  // 128 * 128 * K must fit an int32

struct Sizes {
  Dims batch;
  std::int64_t m, n, k;  // n counts the output's columns
  bool segmented;
};

Sizes sizes_of(const Matmul& product) {
  const Dims &a = product.a.shape, &b = product.b.shape;
  if (a.size() == 0 || b.size() == 0) refuse("a is ", a, " and b is ", b, ", but each needs at least one axis.");
  if (product.offsets && (a.size() != 2 || b.size() != 3 || b[0] < 1))
    refuse("a is ", a, " and b is ", b, ", but a grouped product takes [M, K] and [E, K, N], with E at least 1.");
  if (product.rows && (!product.offsets || product.rows->shape.size() != 1))
    refuse("rows has shape ", product.rows->shape, ". Use [M], and only in a product with offsets.");
  Sizes sizes{.batch = batch_axes(a.size() > b.size() ? a : b),
              .m = product.rows   ? product.rows->shape[0]
                   : a.size() > 1 ? a[a.size() - 2]
                                  : 1,
              .n = b.size() > 1 ? b[b.size() - 1] : 1,
              .k = a[a.size() - 1],
              .segmented = product.offsets.has_value()};
  if (const std::int64_t b_k = b[std::max(b.size() - 2, 0)]; b_k != sizes.k)
    refuse("a is ", a, " and b is ", b, ", so K is both ", sizes.k, " and ", b_k,
           ". b must be [K, N]: transpose a weight that is stored as [N, K].");
  for (int place = 3; place <= std::min(a.size(), b.size()); ++place) {
    const std::int64_t of_a = a[a.size() - place], of_b = b[b.size() - place];
    if (of_a != of_b && of_a != 1 && of_b != 1)
      refuse("a is ", a, " and b is ", b, ", whose batch axes do not broadcast. Each pair must be equal, or one be 1.");
    sizes.batch[sizes.batch.size() + 2 - place] = of_a == 1 ? of_b : of_a;
  }
  if (is_gated(product.activation) && !product.up) {
    if (sizes.n % 2 != 0)
      refuse("b is ", b, ", but a gated activation needs an even width: the gate's columns, then the up projection's.");
    sizes.n /= 2;
  }
  return sizes;
}

Dims output_shape(const Matmul& product, const Sizes& sizes) {
  Dims shape = product.offsets ? Dims{} : sizes.batch;
  if (product.a.shape.size() > 1) shape.push_back(sizes.m);
  if (product.b.shape.size() > 1) shape.push_back(sizes.n);
  return shape;
}

/// A matrix for a view that broadcasts to the output, which lacks an axis for each operand that is a vector.
Matrix output_matrix(const Arguments& arguments, const Matmul& product, const View& view) {
  const bool has_rows = product.a.shape.size() > 1, has_cols = product.b.shape.size() > 1;
  if (has_rows && has_cols) return arguments.matrix(view);
  View full = view;
  full.shape.push_back(1);
  full.strides.push_back(0);
  return arguments.matrix(has_cols && view.shape.size() > 0 ? full.transposed() : full);
}

void check_operand_types(DType a, DType b, std::int64_t k) {
  if (is_four_bit(b)) {
    if (format_of(a).bits != 16 && a != DType::e4m3)
      refuse("a has dtype ", a, " and b has dtype ", b, ". Use a bf16, fp16 or e4m3 a with a 4-bit b.");
    return;
  }
  const bool weight_only = format_of(a).bits == 16 && format_of(b).quantized();
  if (a != b && !(is_fp8(a) && is_fp8(b)) && !weight_only)
    refuse("a has dtype ", a, " and b has dtype ", b,
           ". Use two FP8 types, the same type twice, or a bf16 or fp16 a with an 8-bit b.");
  if (a == DType::int8 && k >= kInt8KLimit)
    refuse("K is ", k, ", but int8 x int8 is summed in int32, so K must be below 131072 (2^17). Split the call.");
}

struct ProjectionNames {
  const char *b, *scale, *bias;
};

Projection describe_projection(const Arguments& arguments, const Sizes& sizes, ProjectionNames names, const View& b,
                               const Scale& scale, const std::optional<View>& bias) {
  Projection projection{.b = arguments.matrix(b, KAxis::second_last),
                        .scale = arguments.scale(names.scale, scale, names.b, b, KAxis::second_last),
                        .bias = {}};
  if (sizes.k <= 1) projection.b.col_stride = 1;
  if (bias) {
    arguments.check(names.bias, *bias, kUnquantizedTypes);
    const std::int64_t width = b.shape.size() > 1 ? b.shape[b.shape.size() - 1] : 1;
    Dims widest = sizes.batch;
    widest.push_back(1);
    widest.push_back(width);
    const bool row_for_each_segment = sizes.segmented && bias->shape == Dims{sizes.batch[0], width};
    if (!row_for_each_segment && !broadcasts_to(bias->shape, widest))
      refuse(names.bias, " has shape ", bias->shape, ", but ", names.b, " is ", b.shape, ". Use [", width, "]",
             sizes.batch.size() ? text(" or ", widest) : "", ", or pass a whole matrix as the addend.");
    projection.bias = arguments.matrix(*bias);
    if (row_for_each_segment) std::swap(projection.bias.row_stride, projection.bias.batch_strides[0]);
  }
  return projection;
}

/// Makes the second weight the rows of the first from n on.
void split_gate_and_up(Problem& problem) {
  const int first = problem.n;
  Projection& up = problem.weights[1] = problem.weights[0];
  GroupScales& groups = problem.groups[1] = problem.groups[0];
  const auto advance = [&](Matrix& matrix, std::int64_t stride) {
    if (!matrix.present) return;  // integers, since a plan may be made before the pointers exist
    matrix.data = reinterpret_cast<char*>(reinterpret_cast<std::intptr_t>(matrix.data) +  // NOLINT(*-no-int-to-ptr)
                                          first * stride * size_of(matrix.dtype));
  };
  for (Matrix* matrix : {&up.b, &groups.scales, &groups.zeros}) advance(*matrix, matrix->row_stride);
  advance(up.bias, up.bias.col_stride);
  up.scale.first_row = first;
}

void describe_weights(const Arguments& arguments, const Matmul& product, const Sizes& sizes, Problem& problem) {
  problem.weights[0] =
      describe_projection(arguments, sizes, {"b", "scale_b", "bias"}, product.b, product.scale_b, product.bias);
  problem.groups[0] = arguments.groups("b", product.b, product.groups_b, problem.weights[0].scale, KAxis::second_last);
  if (product.up) {
    const UpProjection& up = *product.up;
    if (!problem.gated()) refuse("a pair of weights needs a gated activation. Use swiglu or geglu, or one weight.");
    arguments.check("up.b", up.b, {product.b.dtype});
    if (up.b.shape != product.b.shape)
      refuse("the gate is ", product.b.shape, " and the up projection is ", up.b.shape, ". Give both one shape.");
    problem.weights[1] =
        describe_projection(arguments, sizes, {"up.b", "up.scale_b", "up.bias"}, up.b, up.scale_b, up.bias);
    problem.groups[1] = arguments.groups("up.b", up.b, up.groups_b, problem.weights[1].scale, KAxis::second_last);
    const auto& [of_gate, of_up] = problem.groups;
    if (of_gate.shift != of_up.shift || of_gate.scales.dtype != of_up.scales.dtype)
      refuse(
          "the gate and the up projection differ in their group size or the type of their scales. Quantise both "
          "alike.");
  } else if (problem.gated()) {
    split_gate_and_up(problem);
  }
  if (!problem.has_four_bits()) return;
  if (problem.scale_a.varies_along_k())
    refuse("scale_a varies along K, but b is ", product.b.dtype, ". Use a scale for each row of a, or one for all.");
  if (problem.cuts_k()) refuse("k_offsets is given, but b is ", product.b.dtype, ". Use 8 bits or more.");
}

void describe_bounds(const Arguments& arguments, const Matmul& product, const Sizes& sizes, Problem& problem) {
  const auto take = [&](Bounds kind, const char* name, const View& bounds, const char* meaning) {
    if (problem.bounded()) refuse("offsets, counts and k_offsets exclude each other. Set only one.");
    if (kind != Bounds::row_ends &&
        (product.a.shape.size() != 3 || sizes.batch.size() != 1 || product.b.shape.size() < 2))
      refuse(name, " is given, but a is ", product.a.shape, " and b is ", product.b.shape,
             ". Use [E, M, K] and [E, K, N].");
    arguments.check(name, bounds, kIndexTypes);
    const Dims shape = product.experts ? Dims{element_count(product.experts->shape)} : sizes.batch;
    if (bounds.shape != shape)
      refuse(name, " has shape ", bounds.shape, ", but b is ", product.b.shape, ". Use ", shape, ": ", meaning, ".");
    problem.bounded_by = kind;
    problem.bounds = arguments.matrix(bounds);
    problem.bound_count = static_cast<int>(bounds.shape[0]);
  };
  if (product.experts) {
    arguments.check("experts", *product.experts, kIndexTypes);
    if (!product.offsets || product.experts->shape.size() != 1 || product.out_group_scales)
      refuse("experts has shape ", product.experts->shape, ". Use a vector, with offsets and no out_group_scales.");
    problem.entries = arguments.matrix(*product.experts);
  }
  if (product.expected_count < 0 || (product.expected_count > 0 && !product.counts))
    refuse("expected_count is ", product.expected_count, ". Use a number of rows, and only with counts.");
  if (product.offsets) {
    take(Bounds::row_ends, "offsets", *product.offsets, "the row where each group ends");
    if (product.out_before_bias) refuse("a grouped product has no out_before_bias. Leave it out.");
  }
  if (product.counts) {
    take(Bounds::row_counts, "counts", *product.counts, "the live rows of each entry");
    if (product.out_group_scales) refuse("a product with counts has no out_group_scales. Leave them out.");
    if (sizes.batch[0] * sizes.m >= kSizeLimit)
      refuse("a is ", product.a.shape, ", but a product with counts has fewer than 2^31 rows in all. Split the call.");
    problem.usual_count =
        product.expected_count > 0 ? std::min(product.expected_count, problem.m) : ceil_div(problem.m, 2);
  }
  if (product.k_offsets) {
    take(Bounds::k_ends, "k_offsets", *product.k_offsets, "where each entry's part of K ends");
    if (product.bias || product.activation != Activation::none || product.addend || product.out_group_scales ||
        product.out_before_bias)
      refuse("a product with k_offsets has no bias, activation, addend or second output. Leave them out.");
  }
}

void describe_gathering(const Arguments& arguments, const Matmul& product, Problem& problem) {
  const View& rows = *product.rows;  // NOLINT(*-unchecked-optional-access)
  arguments.check("rows", rows, {DType::int32});
  if (problem.m > 1 && rows.strides[0] != 1) refuse("rows has a stride of ", rows.strides[0], ". Make it contiguous.");
  if (problem.m > 0 && product.a.shape[0] == 0) refuse("rows names ", problem.m, " rows, but a has none.");
  problem.gathered = arguments.matrix(rows);
  problem.a_rows = static_cast<int>(product.a.shape[0]);
}

/// An empty sum is zero whatever its scales hold, but a kernel would multiply it by them, and 0 * infinity is NaN.
void drop_scales_of_empty_sum(Problem& problem) {
  if (problem.k == 0) problem.scale_a = problem.weights[0].scale = problem.weights[1].scale = ScaleGrid{};
}

void describe_outputs(const Arguments& arguments, const Matmul& product, const Dims& shape, Problem& problem) {
  arguments.check_output("out", product.out, shape, {DType::fp32, DType::bf16, DType::fp16, DType::e4m3, DType::e5m2});
  problem.out = output_matrix(arguments, product, product.out);
  if (product.addend) {
    arguments.check_addend(*product.addend, shape);
    problem.addend = output_matrix(arguments, product, *product.addend);
  }
  if (product.out_scale.grid) arguments.check_one_element("out_scale", *product.out_scale.grid, kUnquantizedTypes);
  problem.out_scale = arguments.scale("out_scale", product.out_scale, "out", product.out);
  if (product.amax) {
    arguments.check_one_element("amax", *product.amax, {DType::fp32});
    problem.amax = arguments.matrix(*product.amax);
  }
  if (product.out_before_bias) {
    arguments.check_output("out_before_bias", *product.out_before_bias, shape, {DType::bf16});
    problem.out_before_bias = output_matrix(arguments, product, *product.out_before_bias);
  }
  if (problem.gated() && problem.stops_before_bias())
    refuse(
        "round_before_bias and out_before_bias are for one product, but a gated activation has two. Leave them out.");
  if (product.out_group_scales) {
    if (!is_fp8(product.out.dtype) || product.b.shape.size() < 2)
      refuse("out_group_scales needs an e4m3 or e5m2 out with an N axis, but out is ", product.out.dtype, " ", shape,
             ".");
    if (product.out_scale.grid || product.out_scale.value != 1)
      refuse("out_scale and out_group_scales are both set. Use one of them.");
    arguments.check_output("out_group_scales", *product.out_group_scales, scale_shape(shape, Scaling::group),
                           {DType::fp32});
    static_cast<Matrix&>(problem.out_group_scales) = output_matrix(arguments, product, *product.out_group_scales);
  }
}

}  // namespace

Nonlinearity nonlinearity_of(Activation activation, const GateClamp& clamp) {
  if (!is_named(activation)) refuse("activation holds a value that its enum does not name.");
  Nonlinearity computes = kActivations[static_cast<int>(activation)].computes;
  if (!computes.clamped) return computes;
  const auto [limit, alpha, up_offset] = clamp;
  if (!(limit > 0) || !(alpha > 0) || !std::isfinite(alpha) || !std::isfinite(up_offset))
    refuse("the clamped SwiGLU has limit ", limit, ", alpha ", alpha, " and up_offset ", up_offset,
           ". Use a limit above 0, a finite alpha above 0, and a finite up_offset.");
  computes.limit = limit, computes.slope = alpha, computes.up_offset = up_offset;
  return computes;
}

Problem describe(const Matmul& product) {
  if (!is_named(product.activation) || product.accumulate > Accumulate::fast || product.backend > Backend::cublaslt)
    refuse("activation, accumulate or backend holds a value that its enum does not name.");
  if (!(product.overlap <= 1)) refuse("overlap is ", product.overlap, ". Use a share up to 1, or a negative number.");
  if (!(product.prefetch <= 1))
    refuse("prefetch is ", product.prefetch, ". Use a share up to 1, or a negative number.");
  if (product.max_sms < 0) refuse("max_sms is ", product.max_sms, ". Use a number of SMs, or 0 for no limit.");
  if (product.backend == Backend::cublaslt && (product.batch_invariant || product.max_sms > 0))
    refuse("backend \"cublaslt\" cannot honour batch_invariant or max_sms. Use the default backend, or unset them.");
  const Sizes sizes = sizes_of(product);
  const Arguments arguments("a", product.a, sizes.batch);
  arguments.check("b", product.b, kWeightTypes);
  check_operand_types(product.a.dtype, product.b.dtype, sizes.k);

  Problem problem;
  problem.device = product.a.device;
  problem.m = static_cast<int>(sizes.m);
  problem.n = static_cast<int>(sizes.n);
  problem.k = static_cast<int>(sizes.k);
  problem.activation = nonlinearity_of(product.activation, product.clamp);
  problem.accumulate = product.accumulate;
  problem.backend = product.backend;
  problem.constant_b = product.constant_b;
  problem.round_before_bias = product.round_before_bias;
  problem.overlap = product.overlap;
  problem.prefetch = product.prefetch;
  problem.batch_invariant = product.batch_invariant;
  problem.chained = (product.chained || product.addend) && !product.offsets && !product.counts;
  if (product.max_sms > 0 && problem.device.is_cuda()) problem.max_blocks = product.max_sms;
  problem.batch = arguments.batch();
  problem.a = arguments.matrix(product.a);
  if (sizes.k <= 1) problem.a.col_stride = 1;
  problem.scale_a = arguments.scale("scale_a", product.scale_a, "a", product.a);
  describe_bounds(arguments, product, sizes, problem);
  if (product.rows) describe_gathering(arguments, product, problem);
  describe_weights(arguments, product, sizes, problem);
  drop_scales_of_empty_sum(problem);
  describe_outputs(arguments, product, output_shape(product, sizes), problem);
  return problem;
}

}  // namespace gemm8::detail

gemm8::Dims gemm8::output_shape(const Matmul& product) {
  return detail::output_shape(product, detail::sizes_of(product));
}

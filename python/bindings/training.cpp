// The casts and the passes between the products of training. What a call did not ask for comes back with the shape [0].
#include "arguments.h"
#include "functions.h"
#include "layers/layout.h"

namespace gemm8::python {
namespace {

using detail::layers::dense_layout, detail::layers::padded_layout, detail::layers::scale_layout;

/// Adds a call's results in order, whether they are wanted or not.
class Results {
 public:
  explicit Results(Call& call) : call_(call) {}

  void add_floats(std::optional<MutableView>& view, bool wanted, const MutableView& layout) {
    if (wanted) view = layout;
    call_.add_result(wanted ? *view : no_floats_, wanted ? layout : floats({0}));
  }

  /// The data, and then its scales, if it has a layout for them.
  void add_way(std::optional<QuantizedOutput>& way, bool wanted, DType format, const Dims& shape,
               const std::optional<MutableView>& scales) {
    constexpr std::int64_t kLine = 128;  // a rule for the pitch that a traced size can follow without a guard
    if (!wanted) {
      call_.add_result(no_data_, dense_layout(format, call_.device(), {0}));
      call_.add_result(no_floats_, floats({0}));
      return;
    }
    way = QuantizedOutput{};
    const std::int64_t pitch = detail::round_up(std::max<std::int64_t>(shape[shape.size() - 1], 1), kLine);
    call_.add_result(way->data, padded_layout(format, call_.device(), shape, pitch));
    add_floats(way->scale, scales.has_value(), scales.value_or(MutableView()));
  }

  MutableView floats(const Dims& shape) const { return dense_layout(DType::fp32, call_.device(), shape); }

 private:
  Call& call_;
  MutableView no_data_, no_floats_;
};

std::optional<MutableView> scales_of(const QuantizeBothWays& both, const Dims& shape) {
  if (both.static_scale && !both.history) return {};
  return scale_layout(both.x.device, shape, both.scaling);
}

void check_matrix(const char* name, const View& view) {
  if (view.shape.size() != 2) throw Error(name + (" has shape " + text(view.shape)) + ". Use a matrix [M, K].");
}

std::int64_t length_of(const char* name, const View& vector) {
  if (vector.shape.size() != 1) throw Error(name + (" has shape " + text(vector.shape)) + ". Use one axis.");
  return vector.shape[0];
}

constexpr char kQuantizeBothWays[] =
    "Tensor x, str scaling, ScalarType dtype, bool power_of_two, bool by_rows, bool by_columns, bool column_sums, "
    "Tensor? scale, Tensor! amax, Tensor history";

/// Returns the data and the scales of each way, and the sums.
nb::object quantize_both_ways(Call& call, Arguments<kQuantizeBothWays> in) {
  QuantizeBothWays both{.x = call.input(in["x"]),
                        .scaling = parse_scaling(in["scaling"]),
                        .static_scale = call.optional_scale(in["scale"]),
                        .power_of_two = parse_flag(in["power_of_two"]),
                        .amax = call.optional_output(in["amax"]),
                        .history = call.optional_input(in["history"])};
  check_matrix("x", both.x);
  const Dims shape = both.x.shape, turned{shape[1], shape[0]};
  const DType format = parse_dtype(in["dtype"]);
  Results results(call);
  results.add_way(both.by_rows, parse_flag(in["by_rows"]), format, shape, scales_of(both, shape));
  results.add_way(both.by_columns, parse_flag(in["by_columns"]), format, turned, scales_of(both, turned));
  results.add_floats(both.column_sums, parse_flag(in["column_sums"]), results.floats({shape[1]}));
  return call.run(both);
}

constexpr char kQuantizeSegments[] =
    "Tensor x, str scaling, ScalarType dtype, bool by_rows, bool by_columns, bool column_sums, Tensor offsets, "
    "Tensor? source_rows";

/// Returns what `quantize_both_ways` does, and the column offsets.
nb::object quantize_segments(Call& call, Arguments<kQuantizeSegments> in) {
  QuantizeBothWays both{.x = call.input(in["x"]), .scaling = parse_scaling(in["scaling"])};
  Segments& segments = both.segments.emplace(Segments{.offsets = call.indices(in["offsets"])});
  if (const Argument rows = in["source_rows"]; !rows.is_none()) segments.source_rows = call.indices(rows);
  check_matrix("x", both.x);
  const std::int64_t entries = length_of("offsets", segments.offsets), k = both.x.shape[1],
                     m = segments.source_rows ? length_of("source_rows", *segments.source_rows) : both.x.shape[0];
  const Dims shape{m, k}, turned{k, padded_rows(m, entries)};
  const DType format = parse_dtype(in["dtype"]);
  Results results(call);
  results.add_way(both.by_rows, parse_flag(in["by_rows"]), format, shape, scales_of(both, shape));
  results.add_way(both.by_columns, parse_flag(in["by_columns"]), format, turned,
                  both.scaling == Scaling::row ? results.floats({entries, k, 1}) : scales_of(both, turned));
  results.add_floats(both.column_sums, parse_flag(in["column_sums"]), results.floats({entries, k}));
  call.add_result(segments.column_offsets, dense_layout(DType::int32, call.device(), {entries}));
  return call.run(both);
}

constexpr char kQuantizeWeight[] = "Tensor x, str scaling, bool by_columns, bool column_scales, Tensor? scale";

/// One way of a matrix or a stack, in e4m3. Returns the data, its scales, and the scales of the columns.
nb::object quantize_weight(Call& call, Arguments<kQuantizeWeight> in) {
  QuantizeBothWays both{.x = call.input(in["x"]),
                        .scaling = parse_scaling(in["scaling"]),
                        .static_scale = call.optional_scale(in["scale"])};
  if (both.x.shape.size() != 3) check_matrix("x", both.x);
  const bool by_columns = parse_flag(in["by_columns"]);
  const Dims turned = both.x.transposed().shape, shape = by_columns ? turned : both.x.shape;
  Results results(call);
  results.add_way(by_columns ? both.by_columns : both.by_rows, true, DType::e4m3, shape, scales_of(both, shape));
  results.add_floats(both.column_scales, parse_flag(in["column_scales"]),
                     scale_layout(call.device(), turned, Scaling::row));
  return call.run(both);
}

constexpr char kActivate[] =
    "Tensor x, Tensor? up, str? activation, bool interleaved, Tensor? row_factors, Tensor? gradient";

/// Returns the result or the gradient, and the factors' gradients.
nb::object activate(Call& call, Arguments<kActivate> in) {
  Activate pass{.x = call.input(in["x"]),
                .up = call.optional_input(in["up"]),
                .interleaved = parse_flag(in["interleaved"]),
                .row_factors = call.optional_input(in["row_factors"]),
                .gradient = call.optional_input(in["gradient"])};
  pass.activation = parse_activation(in["activation"], pass.clamp);
  check_matrix("x", pass.x);
  Dims shape = pass.x.shape;
  if (pass.gradient && pass.up) shape[1] *= 2;
  if (!pass.gradient && !pass.up && detail::is_gated(pass.activation)) shape[1] /= 2;
  call.add_result(pass.out, dense_layout(pass.x.dtype, call.device(), shape));
  Results results(call);
  results.add_floats(pass.factor_gradients, pass.gradient && pass.row_factors, results.floats({shape[0]}));
  return call.run(pass);
}

constexpr char kSortByExpert[] = "Tensor expert_ids, int experts";

/// Returns the offsets, each row's token and each choice's row.
nb::object sort_by_expert(Call& call, Arguments<kSortByExpert> in) {
  SortByExpert sort{.expert_ids = call.indices(in["expert_ids"])};
  check_matrix("expert_ids", sort.expert_ids);
  std::int64_t experts = 0;
  if (!nb::try_cast(nb::handle(in["experts"]), experts)) throw type_error(in["experts"], "an integer");
  const Dims& shape = sort.expert_ids.shape;
  call.add_result(sort.offsets, dense_layout(DType::int32, call.device(), {experts}));
  call.add_result(sort.tokens.emplace(), dense_layout(DType::int32, call.device(), {shape[0] * shape[1]}));
  call.add_result(sort.slots, dense_layout(DType::int32, call.device(), shape));
  return call.run(sort);
}

constexpr char kSumExperts[] = "Tensor sorted, Tensor slots, Tensor expert_weights, ScalarType out_dtype";

nb::object sum_experts(Call& call, Arguments<kSumExperts> in) {
  SumExperts sum{.sorted = call.input(in["sorted"]),
                 .slots = call.indices(in["slots"]),
                 .expert_weights = call.input(in["expert_weights"])};
  check_matrix("sorted", sum.sorted), check_matrix("slots", sum.slots);
  const Dims shape{sum.slots.shape[0], sum.sorted.shape[1]};
  call.add_result(sum.out, dense_layout(parse_dtype(in["out_dtype"]), call.device(), shape));
  return call.run(sum);
}

}  // namespace

void define_training(nb::module_& module) {
  define(module, "quantize_both_ways", quantize_both_ways);
  define(module, "quantize_segments", quantize_segments, "training.grouped_mm");
  define(module, "quantize_weight", quantize_weight);
  define(module, "activate", activate);
  define(module, "sort_by_expert", sort_by_expert);
  define(module, "sum_experts", sum_experts);
}

}  // namespace gemm8::python

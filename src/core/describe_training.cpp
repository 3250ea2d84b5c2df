#include <tuple>

#include "core/arguments.h"
#include "core/describe.h"
#include "core/text.h"

namespace gemm8::detail {
namespace {

/// The cast of `x`, which is the call's matrix or its transpose. A way that is left out is described with outputs of
/// the right shape, which are then dropped.
Cast describe_way(const QuantizeBothWays& both, const View& x, const std::optional<QuantizedOutput>& way, DType format,
                  const std::optional<Scale>& static_scale) {
  QuantizedOutput stand_in{{nullptr, format, x.device, x.shape}};
  if (!static_scale) stand_in.scale = MutableView(nullptr, DType::fp32, x.device, scale_shape(x.shape, both.scaling));
  const QuantizedOutput& output = way ? *way : stand_in;
  Cast cast = describe(Quantize{.x = x,
                                .out = output.data,
                                .scale = output.scale,
                                .scaling = both.scaling,
                                .static_scale = static_scale,
                                .power_of_two = both.power_of_two});
  cast.out.present = way.has_value();
  if (!way && !static_scale) cast.scale.present = false;
  return cast;
}

/// Checks a scale for each column of each entry.
ScaleGrid column_scales(const char* name, const View& scales, const Dims& shape, const View& x) {
  const Arguments arguments("x", x, batch_axes(shape));
  arguments.check_output(name, scales, shape, {DType::fp32});
  ScaleGrid grid;
  static_cast<Matrix&>(grid) = arguments.matrix(scales);
  return grid;
}

void check_vector(const Arguments& arguments, const char* name, const View& view, std::initializer_list<DType> types) {
  arguments.check(name, view, types);
  if (view.shape.size() != 1) refuse(name, " has shape ", view.shape, ". Use one axis.");
}

void describe_segments(const Arguments& arguments, const QuantizeBothWays& both, const Segments& segments, DType format,
                       TwoWayCast& cast) {
  const View& x = both.x;
  if (x.shape.size() != 2) refuse("x has shape ", x.shape, ", but there are offsets. Use a matrix [M, K].");
  if (both.static_scale || both.column_scales || (both.scaling != Scaling::row && both.scaling != Scaling::group))
    refuse("segments share no scale. Use computed row or group scales, and leave column_scales out.");
  check_vector(arguments, "offsets", segments.offsets, kIndexTypes);
  const std::int64_t entries = segments.offsets.shape[0];
  if (entries == 0) refuse("offsets is empty. Give at least one.");
  arguments.check_output("column_offsets", segments.column_offsets, {entries}, {DType::int32});
  if (segments.source_rows) {
    check_vector(arguments, "source_rows", *segments.source_rows, kIndexTypes);
    cast.source_rows = arguments.matrix(*segments.source_rows);
  }
  cast.entries = static_cast<int>(entries);
  cast.source_count = static_cast<int>(x.shape[0]);
  cast.offsets = arguments.matrix(segments.offsets);
  cast.column_offsets = arguments.matrix(segments.column_offsets);

  // Each way is described as the cast of a matrix that has its output's shape.
  const std::int64_t m = segments.source_rows ? segments.source_rows->shape[0] : x.shape[0], k = x.shape[1];
  const auto shaped = [&](const Dims& shape) { return View(nullptr, x.dtype, x.device, shape); };
  cast.by_rows = describe_way(both, shaped({m, k}), both.by_rows, format, {});
  cast.by_rows.x = arguments.matrix(x);
  std::optional<QuantizedOutput> columns = both.by_columns;
  std::optional<ScaleGrid> scales;
  if (columns && columns->scale && both.scaling == Scaling::row) {
    scales = column_scales("by_columns.scale", *columns->scale, {entries, k, 1}, x);
    columns->scale = MutableView(nullptr, DType::fp32, x.device, {k, 1});
  }
  cast.by_columns = describe_way(both, shaped({k, padded_rows(m, entries)}), columns, format, {});
  if (scales) cast.by_columns.scale = *scales;
}

void describe_whole(const Arguments& arguments, const QuantizeBothWays& both, DType format, TwoWayCast& cast) {
  const View &x = both.x, turned = x.transposed();
  const Dims for_each_column = scale_shape(turned.shape, Scaling::row);
  std::optional<Scale> scale = both.static_scale;
  std::optional<ScaleGrid> of_columns;
  if (scale && scale->grid && !both.by_rows && !both.amax && !both.history && scale->grid->shape == for_each_column) {
    of_columns = column_scales("scale", *scale->grid, for_each_column, x);
    cast.given_column_scales = true;
    scale = Scale{};
  } else if (scale && scale->grid) {
    arguments.check_one_element("scale", *scale->grid, {DType::fp32});
  }
  if (both.history) {
    if (!scale || both.scaling != Scaling::tensor)
      refuse("history chooses between a static scale and a tensor scale. Set both, or leave history out.");
    check_vector(arguments, "history", *both.history, {DType::fp32});
    cast.history = arguments.matrix(*both.history);
    cast.history_length = static_cast<int>(both.history->shape[0]);
    cast.delayed_scale = arguments.scale("scale", *scale, "x", x);
    scale.reset();
  }
  if (both.column_scales) {
    if (scale || both.scaling != Scaling::row || both.by_columns)
      refuse("column_scales stands in for by_columns under computed row scales. Leave one of them out.");
    of_columns = column_scales("column_scales", *both.column_scales, for_each_column, x);
  }
  cast.entries = arguments.batch().count;
  cast.by_rows = describe_way(both, x, both.by_rows, format, scale);
  cast.by_columns = describe_way(both, turned, both.by_columns, format, scale);
  if (of_columns) cast.by_columns.scale = *of_columns;
}

/// The gate's half of a matrix that holds both, and the up projection's.
std::pair<Matrix, Matrix> halves(Matrix gate, int width, bool interleaved) {
  Matrix up = gate;
  if (gate.data) up.data = gate.address({}, 0, 0, interleaved ? 1 : width);
  if (interleaved) up.col_stride = gate.col_stride *= 2;
  return {gate, up};
}

}  // namespace

TwoWayCast describe(const QuantizeBothWays& quantization) {
  const View& x = quantization.x;
  if (x.shape.size() != 2 && x.shape.size() != 3)
    refuse("x has shape ", x.shape, ". Use a matrix [M, K], or a stack [E, M, K].");
  const Arguments arguments("x", x, batch_axes(x.shape));
  const auto& first = quantization.by_rows ? quantization.by_rows : quantization.by_columns;
  if (!first) refuse("neither by_rows nor by_columns is set. Ask for one of them, or both.");
  arguments.check("the quantised data", first->data, {DType::e4m3, DType::e5m2});
  const DType format = first->data.dtype;
  if (quantization.by_columns) arguments.check("by_columns.data", quantization.by_columns->data, {format});
  if (!quantization.static_scale && (quantization.amax || quantization.history))
    refuse("amax and history go with a static scale. Give one, or leave them out.");

  TwoWayCast cast;
  if (quantization.segments)
    describe_segments(arguments, quantization, *quantization.segments, format, cast);
  else
    describe_whole(arguments, quantization, format, cast);
  cast.device = x.device;
  cast.m = cast.by_rows.m;
  cast.k = cast.by_rows.k;
  if (quantization.amax) {
    arguments.check_one_element("amax", *quantization.amax, {DType::fp32});
    cast.amax = arguments.matrix(*quantization.amax);
  }
  if (quantization.column_sums) {
    const Dims shape = cast.segmented() || x.shape.size() == 3 ? Dims{cast.entries, cast.k} : Dims{cast.k};
    arguments.check_output("column_sums", *quantization.column_sums, shape, {DType::fp32});
    cast.column_sums = arguments.matrix(*quantization.column_sums);
  }
  return cast;
}

Activating describe(const Activate& pass) {
  const View& x = pass.x;
  const Arguments arguments("x", x, {});
  arguments.check("x", x, kUnquantizedTypes);
  if (x.shape.size() != 2) refuse("x has shape ", x.shape, ". Use a matrix.");
  Activating result;
  result.activation = nonlinearity_of(pass.activation, pass.clamp);
  const bool gated = result.activation.gated, joined = gated && !pass.up, backward = pass.gradient.has_value();
  if (pass.up && !gated) refuse("up is given, but the activation is not gated. Leave up out.");
  if (pass.interleaved && !joined) refuse("interleaved is set, but x does not hold a gate and its up projection.");
  if (joined && x.shape[1] % 2 != 0)
    refuse("x has shape ", x.shape, ", but holds a gate and its up projection. Use an even width.");
  const std::int64_t m = x.shape[0], k = joined ? x.shape[1] / 2 : x.shape[1];
  const auto input = [&](const char* name, const std::optional<View>& view, const Dims& shape, DType type) {
    if (!view) return Matrix{};
    arguments.check(name, *view, {type});
    if (view->shape != shape) refuse(name, " has shape ", view->shape, ", but x is ", x.shape, ". Use ", shape, ".");
    return arguments.matrix(*view);
  };
  arguments.check_output("out", pass.out, {m, backward && gated ? 2 * k : k}, {x.dtype});

  result.device = x.device;
  result.m = static_cast<int>(m);
  result.k = static_cast<int>(k);
  result.interleaved = pass.interleaved;
  result.x = arguments.matrix(x);
  result.out = arguments.matrix(pass.out);
  result.up = input("up", pass.up, {m, k}, x.dtype);
  result.gradient = input("gradient", pass.gradient, {m, k}, x.dtype);
  result.row_factors = input("row_factors", pass.row_factors, {m}, DType::fp32);
  if (joined) std::tie(result.x, result.up) = halves(result.x, result.k, pass.interleaved);
  if (gated && backward) std::tie(result.out, result.up_out) = halves(result.out, result.k, pass.interleaved);
  if (pass.factor_gradients) {
    if (!backward) refuse("factor_gradients is set, but gradient is not. Set both, or leave factor_gradients out.");
    arguments.check_output("factor_gradients", *pass.factor_gradients, {m}, {DType::fp32});
    result.factor_gradients = arguments.matrix(*pass.factor_gradients);
  }
  return result;
}

}  // namespace gemm8::detail

std::int64_t gemm8::padded_rows(std::int64_t rows, std::int64_t segments) {
  return detail::round_up(rows + (detail::kGroup - 1) * segments, detail::kGroup);
}

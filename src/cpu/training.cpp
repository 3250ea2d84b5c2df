// The two-way cast and the activation's passes, on the CPU.
#include <vector>

#include "cpu/experts.h"
#include "cpu/quantize.h"
#include "cpu/rows.h"
#include "cpu/threads.h"
#include "plan/backends.h"

namespace gemm8::detail::cpu {
namespace {

using Group = float[kGroup];

Matrix from(Matrix matrix, std::int64_t row, std::int64_t col) {
  matrix.data = matrix.address({}, 0, row, col);
  return matrix;
}

/// Adds up `count` rows of `x`, which is one matrix.
void write_column_sums(const TwoWayCast& cast, const Matrix& x, int count, int entry, const Context& context) {
  if (!cast.column_sums.present) return;
  const int threads = thread_count(context.stream, 1.0 * count * cast.k);
  for_each_task(ceil_div(cast.k, kGroup), threads, [&](std::int64_t task, int) {
    const auto group = static_cast<int>(task);
    double sums[kGroup]{};
    Group values;
    for (int row = 0; row < count; ++row) {
      Row(x, {}, 0, row, cast.k).read(group, values);
      for (int i = 0; i < kGroup; ++i) sums[i] += values[i];
    }
    for (int i = 0; i < kGroup; ++i) values[i] = static_cast<float>(sums[i]);
    Row(cast.column_sums, {}, 0, entry, cast.k).write(group, values);
  });
}

/// The first `count` rows that `source_rows` picks, in `memory`.
Matrix gathered(const TwoWayCast& cast, int count, std::vector<char>& memory) {
  const Matrix& x = cast.by_rows.x;
  memory.assign(std::size_t{1} * count * cast.k * size_of(x.dtype), 0);
  const Matrix rows{.data = memory.data(), .row_stride = cast.k, .col_stride = 1, .dtype = x.dtype, .present = true};
  for (int row = 0; row < count && cast.k > 0; ++row)
    if (const int source = cast.source_of(row); source >= 0)
      copy_elements(x.address({}, 0, source), x.col_stride, rows.address({}, 0, row), 1, cast.k, x.dtype);
  return rows;
}

void cast_segments(const TwoWayCast& cast, const Context& context) {
  const std::vector<int> ends = segment_ends(cast.offsets, cast.entries, cast.m);
  std::vector<char> memory;
  const Matrix x = cast.source_rows.present ? gathered(cast, ends.back(), memory) : cast.by_rows.x;
  if (Cast rows = cast.by_rows; rows.out.present) {
    rows.x = x, rows.m = ends.back();
    launch(rows, context);
  }
  for (int entry = 0, first = 0; entry < cast.entries; ++entry) {
    const int count = ends[entry + 1] - ends[entry], padded = round_up(count, kGroup);
    const Matrix segment = from(x, ends[entry], 0);
    write_column_sums(cast, segment, count, entry, context);
    if (Cast columns = cast.by_columns; columns.out.present) {
      columns.k = count;
      columns.x = segment;
      std::swap(columns.x.row_stride, columns.x.col_stride);
      columns.out = from(columns.out, 0, first);
      columns.scale.data = columns.scale.address({}, 0, 0, first / kGroup) +
                           entry * columns.scale.batch_strides[0] * size_of(DType::fp32);
      launch(columns, context);
      for (int row = 0; row < cast.k; ++row)
        for (int col = count; col < padded; ++col) *columns.out.address({}, 0, row, col) = 0;
    }
    cast.column_offset(entry) = first += padded;
  }
}

void write_column_scales(const Cast& columns, const Context& context) {
  const int threads = thread_count(context.stream, 1.0 * columns.batch.count * columns.m * columns.k);
  const int groups = ceil_div(columns.m, kGroup);
  Matrix x = columns.x;
  std::swap(x.row_stride, x.col_stride);
  for_each_task(std::int64_t{columns.batch.count} * groups, threads, [&](std::int64_t task, int) {
    const auto entry = static_cast<int>(task / groups), group = static_cast<int>(task % groups);
    Group tops{}, values;
    for (int row = 0; row < columns.k; ++row) {
      Row(x, columns.batch, entry, row, columns.m).read(group, values);
      for (int i = 0; i < kGroup; ++i) tops[i] = std::max(tops[i], finite_magnitude(values[i]));
    }
    for (int i = 0; i < std::min(kGroup, columns.m - group * kGroup); ++i)
      *columns.scale.row(columns.batch, entry, group * kGroup + i) = columns.scale_for(tops[i]);
  });
}

bool has_history(const TwoWayCast& cast) {
  for (int step = 0; step < cast.history_length; ++step)
    if (cast.history_at(step) > 0) return true;
  return false;
}

}  // namespace

void launch(const TwoWayCast& cast, const Context& context) {
  if (cast.segmented()) return cast_segments(cast, context);
  const float amax = cast.amax.present || cast.delayed() ? tensor_amax(cast.by_rows, context) : 0;
  for (Cast way : {cast.by_rows, cast.by_columns}) {
    if (!way.out.present) continue;
    if (cast.delayed()) {
      *way.scale.row({}, 0, 0) = cast.tensor_scale(has_history(cast) ? 0 : amax);
      way.computes_scale = false;
    }
    launch(way, context);
  }
  if (cast.computes(Scaling::row) && cast.by_columns.scale.present && !cast.by_columns.out.present)
    write_column_scales(cast.by_columns, context);
  if (cast.amax.present) {
    float& largest = *reinterpret_cast<float*>(cast.amax.data);
    largest = std::max(largest, amax);
  }
  for (int entry = 0; entry < cast.entries; ++entry) {
    Matrix x = cast.by_rows.x;
    x.data = x.address(cast.by_rows.batch, entry);
    write_column_sums(cast, x, cast.m, entry, context);
  }
}

void launch(const Activating& pass, const Context& context) {
  for_each_task(pass.m, thread_count(context.stream, 4.0 * pass.m * pass.k), [&](std::int64_t row, int) {
    const auto row_of = [&](const Matrix& matrix) { return Row(matrix, {}, 0, static_cast<int>(row), pass.k); };
    double total = 0;
    for (int group = 0; group < ceil_div(pass.k, kGroup); ++group) {
      Group values, ups{}, gradients;
      row_of(pass.x).read(group, values);
      if (pass.up.present) row_of(pass.up).read(group, ups);
      if (pass.gradient.present) {
        row_of(pass.gradient).read(group, gradients);
        total += pass.backward(values, ups, gradients, pass.factor_of(row));
      } else {
        pass.forward(values, ups, pass.factor_of(row));
      }
      row_of(pass.out).write(group, values);
      if (pass.up_out.present) row_of(pass.up_out).write(group, ups);
    }
    if (pass.factor_gradients.present) pass.factor_gradient(row) = static_cast<float>(total);
  });
}

}  // namespace gemm8::detail::cpu

// Quantisation, the norm before it, and copies, on the CPU.
#include "cpu/quantize.h"

#include <numeric>

#include "cpu/rows.h"
#include "cpu/threads.h"
#include "plan/backends.h"

namespace gemm8::detail::cpu {
namespace {

using Group = float[kGroup];

/// A row of the values to quantise: x, or its norm. Making one adds x to the residual, so make each only once.
class Source {
 public:
  Source(const Cast& cast, int batch_index, int row)
      : cast_(cast),
        values_(cast.residual.present ? cast.residual : cast.x, cast.batch, batch_index, row, cast.k),
        weight_(cast.norm_weight, cast.batch, 0, 0, cast.k),
        bias_(cast.norm_bias, cast.batch, 0, 0, cast.k) {
    if (cast.residual.present) add(Row(cast.x, cast.batch, batch_index, row, cast.k));
    if (cast.norm == NormKind::rms)
      inverse_deviation_ = inverse_root(mean_of([](float value) { return value * value; }));
    if (cast.norm == NormKind::layer) {
      mean_ = mean_of([](double value) { return value; });
      inverse_deviation_ = inverse_root(mean_of([&](double value) { return (value - mean_) * (value - mean_); }));
    }
  }

  void read(int group, Group& values) const {
    if (cast_.norm == NormKind::layer) {
      values_.read(group, values);
      for (int i = 0; i < values_.count(group); ++i)
        values[i] = static_cast<float>(values[i] - mean_) * inverse_deviation_;
    } else {
      values_.read(group, values, inverse_deviation_);
    }
    Group terms;
    if (cast_.norm_weight.present) {
      weight_.read(group, terms);
      for (int i = 0; i < kGroup; ++i) values[i] *= terms[i];
    }
    if (cast_.norm_bias.present) {
      bias_.read(group, terms);
      for (int i = 0; i < kGroup; ++i) values[i] += terms[i];
    }
  }

  float amax(int first_group, int end_group) const {
    float top = 0;
    for (int group = first_group; group < end_group; ++group) {
      Group values;
      read(group, values);
      top = std::max(top, usual_microkernel().amax(values));
    }
    return top;
  }

 private:
  int groups() const { return ceil_div(cast_.k, kGroup); }
  float inverse_root(double square) const { return static_cast<float>(1 / std::sqrt(square + cast_.eps)); }

  void add(const Row& x) const {
    for (int group = 0; group < groups(); ++group) {
      Group values, added;
      values_.read(group, values);
      x.read(group, added);
      for (int i = 0; i < kGroup; ++i) values[i] += added[i];
      values_.write(group, values);
    }
  }

  /// The mean of `term(value)` over the row, with a sum of the term's own type for each place in a group.
  template <class Term>
  double mean_of(Term term) const {
    decltype(term(0.F)) sums[kGroup]{};
    for (int group = 0; group < groups(); ++group) {
      Group values;
      values_.read(group, values);
      for (int i = 0, count = values_.count(group); i < count; ++i) sums[i] += term(values[i]);
    }
    return std::accumulate(sums, sums + kGroup, 0.0) / cast_.k;
  }

  const Cast& cast_;
  Row values_, weight_, bias_;
  double mean_ = 0;
  float inverse_deviation_ = 1;
};

/// Calls `body(batch index, row, thread)` for every `step`th row.
template <class Operation, class Body>
void for_each_row(const Operation& operation, int threads, int step, Body&& body) {
  const int rows = ceil_div(operation.m, step);
  for_each_task(std::int64_t{operation.batch.count} * rows, threads, [&](std::int64_t task, int thread) {
    body(static_cast<int>(task / rows), static_cast<int>(task % rows) * step, thread);
  });
}

template <class Operation>
int threads_for(const Operation& operation, const Context& context) {
  return thread_count(context.stream, 1.0 * operation.batch.count * operation.m * operation.k);
}

void write_block_scales(const Cast& cast, int threads) {
  for_each_row(cast, threads, kGroup, [&](int batch_index, int first_row, int) {
    for (int group = 0; group < ceil_div(cast.k, kGroup); ++group) {
      float top = 0;
      for (int row = 0; row < std::min(kGroup, cast.m - first_row); ++row)
        top = std::max(top, Source(cast, batch_index, first_row + row).amax(group, group + 1));
      cast.scale.row(cast.batch, batch_index, first_row)[group * cast.scale.col_stride] = cast.scale_for(top);
    }
  });
}

void copy_rows(const Copy& copy, const Context& context) {
  for_each_row(copy, threads_for(copy, context), 1, [&](int batch_index, int row, int) {
    if (copy.moves_bits())
      return copy_elements(copy.from.address(copy.batch, batch_index, row), copy.from.col_stride,
                           copy.to.address(copy.batch, batch_index, row), copy.to.col_stride, copy.k, copy.to.dtype);
    const Row from(copy.from, copy.batch, batch_index, row, copy.k), to(copy.to, copy.batch, batch_index, row, copy.k);
    for (int group = 0; group < ceil_div(copy.k, kGroup); ++group) {
      Group values;
      from.read(group, values, copy.scale.at(copy.batch, batch_index, row, group));
      to.write(group, values);
    }
  });
}

}  // namespace

float tensor_amax(const Cast& cast, const Context& context) {
  const int threads = threads_for(cast, context);
  std::vector<float> tops(threads);
  for_each_row(cast, threads, 1, [&](int batch_index, int row, int thread) {
    const float top = Source(cast, batch_index, row).amax(0, ceil_div(cast.k, kGroup));
    if (top > tops[thread]) tops[thread] = top;
  });
  return *std::ranges::max_element(tops);
}

void launch(const Cast& cast, const Context& context) {
  const int threads = threads_for(cast, context), groups = ceil_div(cast.k, kGroup);
  const auto computes = [&](Scaling scaling) { return cast.computes_scale && cast.scaling == scaling; };
  if (computes(Scaling::tensor)) *cast.scale.row(cast.batch, 0, 0) = cast.scale_for(tensor_amax(cast, context));
  if (computes(Scaling::block)) write_block_scales(cast, threads);
  for_each_row(cast, threads, 1, [&](int batch_index, int row, int) {
    const Source source(cast, batch_index, row);
    const Row out(cast.out, cast.batch, batch_index, row, cast.k);
    if (computes(Scaling::row)) *cast.scale.row(cast.batch, batch_index, row) = cast.scale_for(source.amax(0, groups));
    for (int group = 0; group < groups; ++group) {
      Group values;
      source.read(group, values);
      if (computes(Scaling::group))
        cast.scale.row(cast.batch, batch_index, row)[group * cast.scale.col_stride] =
            cast.scale_for(usual_microkernel().amax(values));
      out.write(group, values, cast.scale.at(cast.batch, batch_index, row, group));
    }
  });
}

void launch(std::span<const Copy> copies, const Context& context) {
  for (const Copy& copy : copies) copy_rows(copy, context);
}

}  // namespace gemm8::detail::cpu

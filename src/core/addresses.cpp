#include "core/addresses.h"

#include <algorithm>
#include <array>
#include <utility>

#include "core/four_bits.h"
#include "core/norm.h"
#include "core/text.h"

namespace gemm8::detail {
namespace {

std::int64_t address_of(const View& view) { return reinterpret_cast<std::intptr_t>(view.data); }

/// A 4-bit view with at least one element, as the bytes of its padded rows.
View bytes_of(View view) {
  view.dtype = DType::uint8;
  std::int64_t k = 1;
  for (int axis = 0; axis < view.shape.size(); ++axis) {
    if (view.strides[axis] == 1 && view.shape[axis] > 1) k = std::exchange(view.shape[axis], 1);
    view.strides[axis] /= 2;
  }
  // K joins the axis of one element that it has left, or that it was.
  const auto axis = static_cast<int>(std::ranges::find(view.shape, 1) - view.shape.begin());
  view.shape[axis] = ceil_div(k, kChunkCodes) * kChunkBytes, view.strides[axis] = 1;
  return view;
}

/// Bytes from the first element's start to the last one's end, leaving out axes that step by multiples of `period`.
std::int64_t extent(const View& view, std::int64_t period = 0) {
  if (is_four_bit(view.dtype)) return extent(bytes_of(view), period);
  std::int64_t bytes = size_of(view.dtype);
  for (int axis = 0; axis < view.shape.size(); ++axis) {
    const std::int64_t step = view.strides[axis] * size_of(view.dtype);
    if (period == 0 || step % period != 0) bytes += (view.shape[axis] - 1) * step;
  }
  return bytes;
}

/// Slices of one buffer, such as its left and right columns, interleave: modulo a stride they lie side by side.
bool interleaved(const View& first, const View& second) {
  return std::any_of(first.strides.begin(), first.strides.end(), [&](std::int64_t stride) {
    const std::int64_t period = format_of(first.dtype).bytes_of(stride);
    if (period <= 0) return false;
    const std::int64_t gap = ((address_of(second) - address_of(first)) % period + period) % period;
    return extent(first, period) <= gap && gap + extent(second, period) <= period;
  });
}

bool same_elements(const View& first, const View& second) {
  if (first.data != second.data || first.dtype != second.dtype || first.shape != second.shape) return false;
  for (int axis = 0; axis < first.shape.size(); ++axis)
    if (first.shape[axis] > 1 && first.strides[axis] != second.strides[axis]) return false;
  return true;
}

/// The memory that one call touches. Add what it writes first.
class Footprint {
 public:
  explicit Footprint(Workspace workspace)
      : workspace_(workspace.data, DType::int8, Device::cpu(), {static_cast<std::int64_t>(workspace.bytes)}, {1}) {
    writes("the workspace", workspace_);
  }

  void writes(const char* name, const View& view) {
    if (const Span span = checked(name, view); span.view) written_[count_++] = span;
  }
  void reads(const char* name, const View& view) const { checked(name, view); }
  void reads(const char* name, const Scale& scale) const { reads(name, scale.grid); }
  void writes(const char* name, const std::optional<MutableView>& view) {
    if (view) writes(name, *view);
  }
  void reads(const char* name, const std::optional<View>& view) const {
    if (view) reads(name, *view);
  }
  void reads(const char* name, const std::optional<Groups>& groups) const {
    if (groups) reads(name, groups->scales), reads(name, groups->zeros);
  }

 private:
  struct Span {
    const char* name;
    const View* view;
    std::int64_t begin, end;
  };

  Span checked(const char* name, const View& view) const {
    if (std::find(view.shape.begin(), view.shape.end(), 0) != view.shape.end()) return {};
    if (!view.data) refuse(name, " has a null data pointer.");
    if (address_of(view) % size_of(view.dtype) != 0)
      refuse(name, " is ", view.dtype, ", but its address is not a multiple of ", size_of(view.dtype),
             " bytes. Copy it first.");
    const Span span{name, &view, address_of(view), address_of(view) + extent(view)};
    for (int i = 0; i < count_; ++i) {
      const Span& other = written_[i];
      if (span.begin < other.end && other.begin < span.end && !interleaved(view, *other.view) &&
          !interleaved(*other.view, view))
        refuse(other.name, " overlaps ", name, " in memory. Give ", other.name, " memory of its own.");
    }
    return span;
  }

  View workspace_;
  std::array<Span, 7> written_{};
  int count_ = 0;
};

}  // namespace

void check_addresses(const Matmul& product, Workspace workspace) {
  Footprint call(workspace);
  call.writes("out", product.out);
  call.writes("amax", product.amax);
  call.writes("out_group_scales", product.out_group_scales);
  call.writes("out_before_bias", product.out_before_bias);
  call.reads("a", product.a);
  call.reads("b", product.b);
  call.reads("scale_a", product.scale_a);
  call.reads("scale_b", product.scale_b);
  call.reads("groups_b", product.groups_b);
  call.reads("bias", product.bias);
  call.reads("out_scale", product.out_scale);
  call.reads("offsets", product.offsets);
  call.reads("counts", product.counts);
  call.reads("k_offsets", product.k_offsets);
  call.reads("experts", product.experts);
  call.reads("rows", product.rows);
  if (product.addend && !same_elements(*product.addend, product.out)) call.reads("addend", *product.addend);
  if (product.up) {
    call.reads("up.b", product.up->b);
    call.reads("up.scale_b", product.up->scale_b);
    call.reads("up.groups_b", product.up->groups_b);
    call.reads("up.bias", product.up->bias);
  }
}

void check_addresses(const Quantize& quantization, Workspace workspace) {
  Footprint call(workspace);
  call.writes("out", quantization.out);
  call.writes("scale", quantization.scale);
  const auto add_norm = [&](const auto& norm) {
    if (!norm) return;
    call.writes("residual", norm->residual);
    if (is_given(norm->weight)) call.reads("weight", norm->weight);
  };
  add_norm(quantization.norm), add_norm(quantization.layer_norm);
  if (quantization.layer_norm) call.reads("bias", quantization.layer_norm->bias);
  call.reads("x", quantization.x);
  if (quantization.static_scale) call.reads("scale", *quantization.static_scale);
}

void check_addresses(const QuantizeBothWays& quantization, Workspace workspace) {
  Footprint call(workspace);
  if (const auto& way = quantization.by_rows)
    call.writes("by_rows.data", way->data), call.writes("by_rows.scale", way->scale);
  if (const auto& way = quantization.by_columns)
    call.writes("by_columns.data", way->data), call.writes("by_columns.scale", way->scale);
  call.writes("amax", quantization.amax);
  call.writes("column_sums", quantization.column_sums);
  call.writes("column_scales", quantization.column_scales);
  if (const auto& segments = quantization.segments) {
    call.writes("column_offsets", segments->column_offsets);
    call.reads("offsets", segments->offsets);
    call.reads("source_rows", segments->source_rows);
  }
  call.reads("history", quantization.history);
  call.reads("x", quantization.x);
  if (quantization.static_scale) call.reads("scale", *quantization.static_scale);
}

void check_addresses(const QuantizeWeight& quantization, Workspace workspace) {
  Footprint call(workspace);
  call.writes("out", quantization.out);
  call.writes("scales", quantization.scales);
  call.writes("zeros", quantization.zeros);
  call.writes("scale", quantization.scale);
  call.reads("x", quantization.x);
}

void check_addresses(const Dequantize& dequantization, Workspace workspace) {
  Footprint call(workspace);
  call.writes("out", dequantization.out);
  call.reads("data", dequantization.data);
  call.reads("scale", dequantization.scale);
  call.reads("groups", dequantization.groups);
}

void check_addresses(const SortByExpert& sort, Workspace workspace) {
  Footprint call(workspace);
  if (sort.tokens)
    call.writes("tokens", sort.tokens);
  else
    call.writes("sorted", sort.sorted);
  call.writes("sorted_scale", sort.sorted_scale);
  call.writes("offsets", sort.offsets);
  call.writes("slots", sort.slots);
  if (!sort.tokens) call.reads("x", sort.x);
  call.reads("scale", sort.scale);
  call.reads("expert_ids", sort.expert_ids);
}

void check_addresses(const SumExperts& sum, Workspace workspace) {
  Footprint call(workspace);
  call.writes("out", sum.out);
  call.reads("sorted", sum.sorted);
  call.reads("slots", sum.slots);
  call.reads("expert_weights", sum.expert_weights);
  if (sum.addend && !same_elements(*sum.addend, sum.out)) call.reads("addend", *sum.addend);
}

void check_addresses(const Activate& pass, Workspace workspace) {
  Footprint call(workspace);
  call.writes("out", pass.out);
  call.writes("factor_gradients", pass.factor_gradients);
  call.reads("x", pass.x);
  call.reads("up", pass.up);
  call.reads("row_factors", pass.row_factors);
  call.reads("gradient", pass.gradient);
}

void check_addresses(const View& out, std::span<const NamedView> inputs, const std::optional<View>& residual,
                     Workspace workspace) {
  Footprint call(workspace);
  call.writes("out", out);
  for (const auto& [name, view] : inputs) call.reads(name, *view);
  if (residual && !same_elements(*residual, out)) call.reads("residual", *residual);
}

}  // namespace gemm8::detail

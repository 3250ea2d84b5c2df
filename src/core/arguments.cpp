#include "core/arguments.h"

#include <algorithm>
#include <array>
#include <bit>
#include <vector>

#include "core/four_bits.h"
#include "core/text.h"

namespace gemm8::detail {
namespace {

constexpr std::int64_t kSpanLimit = std::int64_t{1} << 48;  // elements; more than any address space holds

template <class Range>
std::string alternatives(const Range& choices) {
  std::string list;
  std::size_t left = std::size(choices);
  for (const auto& choice : choices) list += text(choice, --left > 1 ? ", " : left == 1 ? " or " : "");
  return list;
}

/// True unless every axis steps past all that the smaller strides reach.
bool overlaps_itself(const View& view) {
  for (int axis = 0; axis < view.shape.size(); ++axis) {
    if (view.shape[axis] == 1) continue;
    std::int64_t reach = 0;
    for (int other = 0; other < view.shape.size(); ++other)
      if (other != axis && view.strides[other] <= view.strides[axis])
        reach += (view.shape[other] - 1) * view.strides[other];
    if (reach >= view.strides[axis]) return true;
  }
  return false;
}

[[noreturn]] void refuse_scale(const char* name, const View& grid, const char* operand_name, const Dims& operand,
                               int k_axis, int row_axis) {
  std::vector<Dims> shapes;
  for (const Scaling scaling : {Scaling::tensor, Scaling::row, Scaling::group, Scaling::block}) {
    Dims shape = operand;
    const bool swapped = row_axis > k_axis;
    if (swapped) std::swap(shape[row_axis], shape[k_axis]);
    shape = scale_shape(shape, scaling);
    if (swapped) std::swap(shape[row_axis], shape[k_axis]);
    if (std::find(shapes.begin(), shapes.end(), shape) == shapes.end()) shapes.push_back(shape);
  }
  refuse(name, " has shape ", grid.shape, ", but ", operand_name, " is ", operand, ". Use ", alternatives(shapes), ".");
}

void check_packed(const char* name, const View& weight, int k_axis, int row_axis) {
  if (element_count(weight.shape) == 0) return;
  const std::int64_t k = weight.shape[k_axis];
  bool fits = weight.shape[row_axis] == 1 || weight.strides[row_axis] >= k;
  for (int axis = 0; axis < weight.shape.size(); ++axis)
    fits &= weight.shape[axis] == 1 ||
            (axis == k_axis ? weight.strides[axis] == 1 : weight.strides[axis] % kChunkCodes == 0);
  if (!fits)
    refuse(name, " is ", weight.dtype, " ", weight.shape, " with strides ", weight.strides,
           ", but 4-bit codes are packed along K, in rows of whole 16 bytes. Quantise a weight of [N, K]",
           k_axis < row_axis ? ", and pass its transpose." : ".");
  if (weight.device.is_cuda() && reinterpret_cast<std::uintptr_t>(weight.data) % kChunkBytes != 0)
    refuse(name, " is ", weight.dtype, ", but does not start on a multiple of 16 bytes. Copy it first.");
}

void check_group_format(const char* name, DType codes, const Groups& groups) {
  const DType scales = groups.scales.dtype;
  const int size = groups.size;
  if (codes == DType::e2m1) {
    if (!(size == 32 && scales == DType::e8m0) && !(size == 16 && scales == DType::e4m3))
      refuse(name, " is e2m1, with a group size of ", size, " and ", scales,
             " scales. Use 32 and e8m0 (MXFP4), or 16 and e4m3 (NVFP4).");
  } else if ((size != 32 && size != 64 && size != 128 && size != Groups::kWholeRow) || format_of(scales).quantized()) {
    refuse(name, " is ", codes, ", with a group size of ", size, " and ", scales,
           " scales. Use 32, 64, 128 or a whole row, and fp32, bf16 or fp16.");
  }
  if (groups.zeros.has_value() != format_of(codes).zero_point)
    refuse(name, " is ", codes, ", but has ", groups.zeros ? "" : "no ",
           "zero points. Give them to uint4, and no other type.");
}

}  // namespace

bool broadcasts_to(const Dims& shape, const Dims& target) {
  const int missing = target.size() - shape.size();
  if (missing < 0) return false;
  for (int axis = 0; axis < shape.size(); ++axis)
    if (shape[axis] != 1 && shape[axis] != target[missing + axis]) return false;
  return true;
}

std::int64_t element_count(const Dims& shape) {
  std::int64_t count = 1;
  for (const std::int64_t size : shape)
    if (__builtin_mul_overflow(count, size, &count)) count = INT64_MAX;
  return count;
}

Dims batch_axes(const Dims& shape) { return {shape.begin(), static_cast<std::size_t>(std::max(shape.size() - 2, 0))}; }

Arguments::Arguments(const char* first_name, const View& first, const Dims& batch_shape,
                     std::initializer_list<DType> types)
    : first_name_(first_name), device_(first.device) {
  check(first_name, first, types);
  if (element_count(batch_shape) >= kSizeLimit)
    refuse("the batch axes ", batch_shape, " hold 2^31 matrices or more. Split the call.");
  batch_.rank = batch_shape.size();
  batch_.count = static_cast<int>(element_count(batch_shape));
  for (int axis = 0; axis < batch_.rank; ++axis)
    batch_.sizes[axis] = static_cast<int>(batch_shape[batch_.rank - 1 - axis]);
}

void Arguments::check(const char* name, const View& view, std::initializer_list<DType> types) const {
  if (!name_of(view.dtype)) refuse(name, " has a dtype that is not a gemm8::DType.");
  if (view.device != device_)
    refuse(name, " is on ", view.device, ", but ", first_name_, " is on ", device_, ". Put them on one device.");
  if (std::find(types.begin(), types.end(), view.dtype) == types.end())
    refuse(name, " has dtype ", view.dtype, ". Use ", alternatives(types), ".");
  if (view.strides.size() != view.shape.size())
    refuse(name, " has shape ", view.shape, ", but strides ", view.strides, ". Give one stride for each axis.");
  for (int axis = 0; axis < view.shape.size(); ++axis) {
    const std::int64_t size = view.shape[axis], stride = view.strides[axis];
    if (size < 0 || size >= kSizeLimit)
      refuse(name, " has shape ", view.shape, ", but each dimension must be from 0 to 2^31 - 1. Split the call.");
    std::int64_t span = 0;
    if (size > 1 && (stride < 0 || __builtin_mul_overflow(stride, size - 1, &span) || span >= kSpanLimit))
      refuse(name, " has strides ", view.strides, ", which are negative or pass any address. Copy it first.");
  }
}

void Arguments::check_output(const char* name, const View& view, const Dims& shape,
                             std::initializer_list<DType> types) const {
  check(name, view, types);
  if (view.shape != shape) refuse(name, " has shape ", view.shape, ", but must be ", shape, ".");
  if (element_count(shape) > 0 && overlaps_itself(view))
    refuse(name, " has shape ", shape, " and strides ", view.strides,
           ", so its elements may overlap one another. Use a tensor that is not expanded.");
}

void Arguments::check_one_element(const char* name, const View& view, std::initializer_list<DType> types) const {
  check(name, view, types);
  if (element_count(view.shape) != 1) refuse(name, " has shape ", view.shape, ", but must have one element.");
}

void Arguments::check_addend(const View& addend, const Dims& output_shape) const {
  check("addend", addend, kUnquantizedTypes);
  if (!broadcasts_to(addend.shape, output_shape))
    refuse("addend has shape ", addend.shape, ", which does not broadcast to the output's ", output_shape, ".");
}

Matrix Arguments::matrix(const View& view, KAxis k_axis) const {
  const auto stride_from_end = [&](int place) {
    const int axis = view.shape.size() - 1 - place;
    return axis >= 0 && view.shape[axis] > 1 ? view.strides[axis] / (is_four_bit(view.dtype) ? 2 : 1) : 0;
  };
  Matrix matrix{.data = static_cast<char*>(const_cast<void*>(view.data)),
                .row_stride = stride_from_end(1),
                .col_stride = stride_from_end(0),
                .dtype = view.dtype,
                .present = true};
  if (k_axis == KAxis::second_last && view.shape.size() > 1) std::swap(matrix.row_stride, matrix.col_stride);
  for (int axis = 0; axis < batch_.rank; ++axis) matrix.batch_strides[axis] = stride_from_end(axis + 2);
  if (is_four_bit(view.dtype)) matrix.col_stride = 1;
  return matrix;
}

ScaleGrid Arguments::scale(const char* name, const Scale& scale, const char* operand_name, const View& operand,
                           KAxis k_axis) const {
  ScaleGrid result;
  if (!scale.grid) {
    result.value = scale.value;
    return result;
  }
  const View& grid = *scale.grid;
  check(name, grid, kUnquantizedTypes);
  const Dims& shape = operand.shape;
  const int rank = shape.size();
  const int along_k = rank > 1 && k_axis == KAxis::second_last ? rank - 2 : rank - 1;
  const int along_rows = rank > 1 ? 2 * rank - 3 - along_k : -1;
  Matrix& layout = result;
  layout = matrix(grid, k_axis);

  if (element_count(grid.shape) == 1) return result;
  if (rank == 2 && grid.shape.size() == 1 && grid.shape[0] == shape[along_rows]) {
    std::swap(layout.row_stride, layout.col_stride);
  } else {
    bool fits = grid.shape.size() == rank;
    for (int axis = 0; fits && axis < rank; ++axis) {
      const std::int64_t size = grid.shape[axis];
      const bool by_element = axis != along_k && size == shape[axis];
      const bool by_group =
          axis >= rank - 2 && size == ceil_div(shape[axis], axis == along_k ? format_of(operand.dtype).group : kGroup);
      fits = size == 1 || by_element || by_group;
      if (axis == along_rows && size > 1 && !by_element) result.row_shift = kGroupShift;
    }
    if (!fits) refuse_scale(name, grid, operand_name, shape, along_k, along_rows);
  }
  return element_count(grid.shape) == 0 ? ScaleGrid{} : result;
}

GroupScales Arguments::groups(const char* name, const View& weight, const std::optional<Groups>& groups,
                              const ScaleGrid& scale, KAxis k_axis) const {
  if (groups.has_value() != is_four_bit(weight.dtype))
    refuse(name, " has dtype ", weight.dtype, ", but ", groups ? "has" : "no",
           " groups. Give them to a 4-bit weight, and to no other.");
  if (!groups) return {};
  const int rank = weight.shape.size();
  if (rank < 2) refuse(name, " is ", weight.dtype, " ", weight.shape, ", but a 4-bit weight needs two axes. Add one.");
  const int along_k = k_axis == KAxis::last ? rank - 1 : rank - 2;
  check_packed(name, weight, along_k, 2 * rank - 3 - along_k);
  if (scale.varies_along_k() || scale.row_shift != 0)
    refuse(name, " is ", weight.dtype,
           ", but its outer scale has groups or blocks. Use one for all, or one for each row.");
  const std::string scales_name = std::string(name) + ".scales";
  check(scales_name.c_str(), groups->scales, {DType::fp32, DType::bf16, DType::fp16, DType::e8m0, DType::e4m3});
  check_group_format(name, weight.dtype, *groups);

  const bool whole_row = groups->size == Groups::kWholeRow;
  GroupScales result{
      .scales = matrix(groups->scales, k_axis),
      .zeros = {},
      .shift = whole_row ? GroupScales::kWholeRow : std::countr_zero(static_cast<unsigned>(groups->size))};
  Dims grid = weight.shape;
  grid[along_k] = result.count(static_cast<int>(weight.shape[along_k]));
  const auto check_shape = [&](const std::string& part, const View& view) {
    if (view.shape != grid)
      refuse(part, " has shape ", view.shape, ", but ", name, " is ", weight.shape, " in ",
             whole_row ? "whole rows" : text("groups of ", groups->size), ". Use ", grid, ".");
  };
  check_shape(scales_name, groups->scales);
  if (groups->zeros) {
    const std::string zeros_name = std::string(name) + ".zeros";
    check(zeros_name.c_str(), *groups->zeros, {DType::uint8});
    check_shape(zeros_name, *groups->zeros);
    result.zeros = matrix(*groups->zeros, k_axis);
  }
  return result;
}

}  // namespace gemm8::detail

gemm8::Dims gemm8::scale_shape(const Dims& shape, Scaling scaling) {
  using detail::ceil_div, detail::kGroup;
  const int last = shape.size() - 1;
  if (last < 0) detail::refuse("x has no axes. Give it at least one, which is K.");
  Dims result = shape;
  result[last] = scaling == Scaling::group || scaling == Scaling::block ? ceil_div(shape[last], kGroup) : 1;
  if (scaling == Scaling::block && last > 0) result[last - 1] = ceil_div(shape[last - 1], kGroup);
  if (scaling == Scaling::tensor)
    for (int axis = 0; axis < last; ++axis) result[axis] = 1;
  return result;
}

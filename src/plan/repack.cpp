#include "plan/repack.h"

#include <algorithm>

#include "core/fold.h"
#include "core/text.h"
#include "plan/choose.h"

namespace gemm8::detail {
namespace {

constexpr int kVectorBytes = 16, kLineBytes = 128;
constexpr std::size_t kWorkspaceLimit = std::size_t{1} << 48;

std::size_t checked_size(std::size_t count, std::size_t each) {
  if (each != 0 && count > kWorkspaceLimit / each) refuse("the workspace would pass 2^48 bytes. Split the call.");
  return count * each;
}

/// Null if kernels that read aligned pieces along K can read the operand.
const char* why_unreadable(const Matrix& operand, int rows, int k, const Layouts& read) {
  if (read.row_alignment == 0 || is_four_bit(operand.dtype)) return nullptr;  // 4 bits have only one layout
  const auto misaligned = [&](std::int64_t stride) {
    return stride % operand.format().elements_in(read.row_alignment);
  };
  if (operand.col_stride != 1) return "K is not its contiguous axis";
  if (reinterpret_cast<std::uintptr_t>(operand.data) % read.row_alignment != 0) return "it does not start on 16 bytes";
  if (misaligned(operand.row_stride) || std::ranges::any_of(operand.batch_strides, misaligned))
    return "its rows are not aligned to 16 bytes";
  if (rows > 1 && operand.row_stride < k) return "its rows overlap";
  return nullptr;
}

bool reads_row_major(const Problem& problem, const Layouts& read) {
  const Matrix by_columns = transposed(problem.weights[0].b);
  return read.row_major_strip > 0 && problem.n % read.row_major_strip == 0 && problem.k > 1 &&
         std::ranges::count(by_columns.batch_strides, 0) == kMaxBatchRank &&
         !why_unreadable(by_columns, problem.k, problem.n, read);
}

const char* why_repack_a(const Problem& problem, const Layouts& read) {
  Problem as_given = problem, packed = problem;
  WorkspaceLayout unused;
  packed.a =
      Temporary::packed(problem.a, problem.a.dtype, problem.batch, problem.rows_of_a(), problem.k, unused).layout;
  fold(as_given);
  fold(packed);
  if (const char* reason = why_unreadable(as_given.a, as_given.rows_of_a(), problem.k, read)) return reason;
  // Otherwise each batch entry would read all the weights again, and might get other bits than the contiguous tensor.
  return packed.m > as_given.m ? "its batch axes do not continue its rows" : nullptr;
}

bool has_aligned_runs(const Matrix& grid, int rows, int groups, const Layouts& read) {
  Matrix runs = transposed(grid);
  if (rows == 1) runs.col_stride = 1;
  return !grid.present || !read.aligned_groups || !why_unreadable(runs, groups, rows, read);
}

bool widens_a(Problem problem, const DeviceInfo& device, bool copied_anyway) {
  if (problem.accumulate != Accumulate::exact || !is_fp8(problem.a.dtype)) return false;
  fold(problem);
  const Layouts read = layouts_read(problem, device);
  return read.needs_widened_tokens && (copied_anyway || !read.beats_widening);
}

/// Gives the scales of a [rows, k] operand in this format the type that kernels read.
template <class Operation>
void widen(Operation& operation, ScaleGrid& scale, const char* name, const Format& format, int rows, int k,
           WorkspaceLayout& workspace, std::vector<Repack>& repacks) {
  if (!scale.present || scale.dtype == format.scale_type) return;
  const bool by_row = scale.row_stride != 0, by_group = scale.varies_along_k();
  repacks.emplace_back(operation, scale, format.scale_type,
                       by_row ? ceil_div(scale.first_row + rows, 1 << scale.row_shift) : 1,
                       by_group ? ceil_div(k, format.group) : 1, workspace,
                       text("widen ", name, " from ", scale.dtype, " to ", format.scale_type));
  if (!by_group) scale.col_stride = 0;
}

template <class Operation>
std::vector<Repack> widen_only_scale(Operation& operation, const Matrix& stored, WorkspaceLayout& workspace) {
  std::vector<Repack> repacks;
  widen(operation, operation.scale, "scale", stored.format(), operation.m, operation.k, workspace, repacks);
  return repacks;
}

}  // namespace

std::int64_t operand_pitch(std::int64_t k, DType dtype) {
  // A step of a row that straddles two cache lines costs TMA two requests. Short rows are not worth the padding.
  const int alignment = format_of(dtype).bytes_of(k) >= std::int64_t{8} * kLineBytes ? kLineBytes : kVectorBytes;
  return round_up(k, format_of(dtype).elements_in(alignment));
}

std::size_t WorkspaceLayout::reserve(std::size_t bytes) {
  const std::size_t offset = bytes_;
  bytes_ += round_up(bytes, kLineBytes);
  return offset;
}

Temporary Temporary::packed(const Matrix& like, DType dtype, const Batch& batch, int rows, int cols,
                            WorkspaceLayout& workspace) {
  const std::int64_t pitch = operand_pitch(cols, dtype);
  Matrix layout{.row_stride = rows > 1 ? pitch : 0, .col_stride = 1, .dtype = dtype, .present = true};
  std::size_t elements = checked_size(rows, pitch);
  for (int axis = 0; axis < batch.rank; ++axis) {
    if (like.batch_strides[axis] == 0) continue;
    layout.batch_strides[axis] = static_cast<std::int64_t>(elements);
    elements = checked_size(elements, batch.sizes[axis]);
  }
  return {layout, workspace.reserve(elements * size_of(dtype))};
}

Matrix Temporary::in(void* workspace) const {
  Matrix matrix = layout;
  matrix.data = static_cast<char*>(workspace) + offset;
  return matrix;
}

Copy Repack::apply(Matrix& member, Device device, const Batch& batch, void* workspace) const {
  Copy copy{.device = device,
            .m = rows_,
            .k = cols_,
            .batch = batch,
            .from = turned(member),
            .to = copy_.in(workspace),
            .scale = {},
            .repacks = true};
  for (int axis = 0; axis < batch.rank; ++axis) {
    if (member.batch_strides[axis] != 0) continue;
    copy.batch.count /= batch.sizes[axis];
    copy.batch.sizes[axis] = 1;
  }
  fold(copy);
  const bool constant_along_k = !by_columns_ && member.col_stride == 0 && cols_ == 1;
  member = turned(copy_.in(workspace));
  if (constant_along_k) member.col_stride = 0;
  return copy;
}

std::vector<Repack> plan_repacks(Problem& problem, const DeviceInfo& device, WorkspaceLayout& workspace) {
  std::vector<Repack> repacks;
  const int k = problem.k;
  const Layouts read = layouts_read(problem, device);
  const bool reads_operands = k > 0 && !read.as_given;

  for (int side = 0; side < problem.projections(); ++side) {
    Projection& weight = problem.weights[side];
    const char* part = !problem.gated() ? "" : side == 0 ? " (gate)" : " (up)";
    const char* reason = why_unreadable(weight.b, problem.n, k, read);
    if (reads_operands && reason && !reads_row_major(problem, read))
      repacks.emplace_back(problem, weight.b, weight.b.dtype, problem.n, k, workspace,
                           text("repack b", part, ": ", reason));
    GroupScales& groups = problem.groups[side];
    for (const auto& [grid, name] : {std::pair(&groups.scales, "scales"), std::pair(&groups.zeros, "zero points")})
      if (reads_operands && !has_aligned_runs(*grid, problem.n, groups.count(k), read))
        repacks.emplace_back(problem, *grid, grid->dtype, problem.n, groups.count(k), workspace,
                             text("repack b's ", name, part, ": they do not lie along N in runs aligned to 16 bytes"),
                             true);
    widen(problem, weight.scale, "scale_b", weight.b.format(), problem.n, k, workspace, repacks);
  }
  if (!repacks.empty()) problem.constant_b = false;  // the promise does not cover what this call writes

  widen(problem, problem.scale_a, "scale_a", problem.a.format(), problem.rows_of_a(), k, workspace, repacks);
  widen(problem, problem.out_scale, "out_scale", problem.out.format(), 1, 1, workspace, repacks);
  // Only some kernels take such an addend, and with one token it may turn into an ordinary one.
  if (!read.strided_addend && problem.batch_invariant && problem.addend.present && problem.addend.col_stride != 1 &&
      problem.n > 1)
    repacks.emplace_back(problem, problem.addend, problem.addend.dtype, problem.m, problem.n, workspace,
                         "repack addend: N is not its contiguous axis");
  if (!reads_operands) return repacks;
  const char* reason = why_repack_a(problem, read);
  if (is_fp8(problem.a.dtype) && read.lacks_fp8_product)
    repacks.emplace_back(problem, problem.a, DType::bf16, problem.rows_of_a(), k, workspace,
                         "widen a to bf16: these weights have no FP8 product on this GPU");
  else if (widens_a(problem, device, reason != nullptr))
    repacks.emplace_back(problem, problem.a, DType::fp16, problem.rows_of_a(), k, workspace,
                         "widen a to fp16: the FP8 tensor cores' sum is not exact");
  else if (reason)
    repacks.emplace_back(problem, problem.a, problem.a.dtype, problem.rows_of_a(), k, workspace,
                         text("repack a: ", reason));
  return repacks;
}

std::vector<Repack> plan_repacks(Cast& cast, WorkspaceLayout& workspace) {
  return widen_only_scale(cast, cast.out, workspace);
}
std::vector<Repack> plan_repacks(Copy& copy, WorkspaceLayout& workspace) {
  return widen_only_scale(copy, copy.from, workspace);
}

}  // namespace gemm8::detail

// Copies into the workspace that make an operation's inputs readable by its kernel.
#pragma once

#include <string>
#include <vector>

#include "plan/kernel.h"

namespace gemm8::detail {

/// Hands out parts of a workspace that does not exist yet.
class WorkspaceLayout {
 public:
  std::size_t reserve(std::size_t bytes);
  std::size_t bytes() const { return bytes_; }

 private:
  std::size_t bytes_ = 0;
};

/// A matrix in the workspace.
struct Temporary {
  Matrix layout;
  std::size_t offset = 0;

  /// K-contiguous with rows aligned to 16 bytes. It is broadcast along the same batch axes as `like`.
  static Temporary packed(const Matrix& like, DType dtype, const Batch& batch, int rows, int cols,
                          WorkspaceLayout& workspace);
  Matrix in(void* workspace) const;
};

inline Matrix transposed(Matrix matrix) {
  std::swap(matrix.row_stride, matrix.col_stride);
  return matrix;
}

/// Replaces one matrix of an operation with a packed copy.
class Repack {
 public:
  /// Also makes the replacement in `operation`, of which `member` is a part. A copy `by_columns` has those contiguous.
  template <class Operation>
  Repack(Operation& operation, Matrix& member, DType dtype, int rows, int cols, WorkspaceLayout& workspace,
         std::string explanation, bool by_columns = false)
      : member_offset_(reinterpret_cast<char*>(&member) - reinterpret_cast<char*>(&operation)),
        rows_(by_columns ? cols : rows),
        cols_(by_columns ? rows : cols),
        by_columns_(by_columns),
        copy_(Temporary::packed(member, dtype, operation.batch, rows_, cols_, workspace)),
        explanation_(std::move(explanation)) {
    member = turned(copy_.layout);
  }

  /// Points the operation at the copy, and returns the work that fills it.
  template <class Operation>
  Copy apply(Operation& operation, void* workspace) const {
    auto& member = *reinterpret_cast<Matrix*>(reinterpret_cast<char*>(&operation) + member_offset_);
    return apply(member, operation.device, operation.batch, workspace);
  }
  const std::string& explanation() const { return explanation_; }

 private:
  Copy apply(Matrix& member, Device device, const Batch& batch, void* workspace) const;
  Matrix turned(const Matrix& matrix) const { return by_columns_ ? transposed(matrix) : matrix; }

  std::ptrdiff_t member_offset_;
  int rows_, cols_;  // of the copy as it lies
  bool by_columns_;
  Temporary copy_;
  std::string explanation_;
};

/// The copies that a non-empty operation needs. The operation is left as its kernel will see it, but not folded.
std::vector<Repack> plan_repacks(Problem& problem, const DeviceInfo& device, WorkspaceLayout& workspace);
std::vector<Repack> plan_repacks(Cast& cast, WorkspaceLayout& workspace);
std::vector<Repack> plan_repacks(Copy& copy, WorkspaceLayout& workspace);

}  // namespace gemm8::detail

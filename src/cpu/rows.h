// Brings pieces of rows, whatever their stride and length, into the whole groups that microkernels take.
#pragma once

#include <algorithm>

#include "cpu/microkernel.h"

namespace gemm8::detail::cpu {

inline void copy_elements(const void* from, std::int64_t from_stride, void* to, std::int64_t to_stride, int count,
                          DType dtype) {
  if (from_stride == 1 && to_stride == 1) {
    memcpy(to, from, std::size_t{1} * count * size_of(dtype));
    return;
  }
  with_type(dtype, [&]<DType Type>(TypeTag<Type>) {
    for (int i = 0; i < count; ++i)
      static_cast<Bits<Type>*>(to)[i * to_stride] = static_cast<const Bits<Type>*>(from)[i * from_stride];
  });
}

/// `count` elements from `start` on as contiguous groups: in place if they are, else in `spare`, padded with zeros.
inline const void* as_groups(const Matrix& matrix, const char* start, int count, void* spare) {
  if (matrix.col_stride == 1 && count % kGroup == 0) return start;
  copy_elements(start, matrix.col_stride, spare, 1, count, matrix.dtype);
  const std::size_t size = size_of(matrix.dtype);
  memset(static_cast<char*>(spare) + count * size, 0, (round_up(count, kGroup) - count) * size);
  return spare;
}

/// One row of a matrix, a group at a time.
class Row {
 public:
  Row(const Matrix& matrix, const Batch& batch, int batch_index, int row, int length, int first_col = 0)
      : matrix_(matrix), start_(matrix.address(batch, batch_index, row, first_col)), length_(length) {}

  int count(int group) const { return std::min(kGroup, length_ - group * kGroup); }

  /// values = the group * scale, with zeros past the row's end.
  void read(int group, float (&values)[kGroup], float scale = 1) const {
    float spare[kGroup];
    kernel_.widen(as_groups(matrix_, at(group), count(group), spare), matrix_.dtype, 1, &scale, values);
  }
  /// The group = values / scale.
  void write(int group, const float (&values)[kGroup], float scale = 1) const {
    float narrowed[kGroup];
    kernel_.narrow(values, scale, matrix_.dtype, narrowed);
    copy_elements(narrowed, 1, at(group), matrix_.col_stride, count(group), matrix_.dtype);
  }

 private:
  char* at(int group) const { return start_ + matrix_.col_stride * group * kGroup * size_of(matrix_.dtype); }

  const Microkernel& kernel_ = usual_microkernel();
  const Matrix& matrix_;
  char* start_;
  int length_;
};

}  // namespace gemm8::detail::cpu

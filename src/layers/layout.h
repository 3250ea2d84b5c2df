// Layouts, still without memory, for the tensors that gemm8 makes: a chain's temporaries, and Python's results.
#pragma once

#include <algorithm>

#include "gemm8/quantize.h"

namespace gemm8::detail::layers {

/// Row-major over the first `rank` axes. An axis after them is the slowest.
inline Dims dense_strides(const Dims& shape, int rank) {
  Dims strides = shape;
  std::uint64_t stride = 1;  // may wrap for a shape that is then refused
  for (int axis = rank - 1; axis >= 0; --axis) {
    strides[axis] = static_cast<std::int64_t>(stride);
    stride *= std::max<std::int64_t>(shape[axis], 1);
  }
  if (rank < shape.size()) strides[rank] = static_cast<std::int64_t>(stride);
  return strides;
}

inline MutableView dense_layout(DType dtype, Device device, const Dims& shape) {
  return {nullptr, dtype, device, shape, dense_strides(shape, shape.size())};
}

/// With `pitch` elements from one row to the next.
inline MutableView padded_layout(DType dtype, Device device, const Dims& shape, std::int64_t pitch) {
  Dims padded = shape;
  padded[shape.size() - 1] = pitch;
  return {nullptr, dtype, device, shape, dense_strides(padded, shape.size())};
}

/// The scales of a tensor of this shape, as the kernels read them best.
inline MutableView scale_layout(Device device, const Dims& shape, Scaling scaling) {
  const Dims grid = scale_shape(shape, scaling);
  // A step of K reads one scale from each of a tile's rows. With K slowest of all, batch axes also fold into the rows.
  return {nullptr, DType::fp32, device, grid, dense_strides(grid, grid.size() - (scaling == Scaling::group ? 1 : 0))};
}

/// The scales or zero points of a 4-bit weight of this shape, as the kernels read them best: N is contiguous, and each
/// group's run starts on 16 bytes.
inline MutableView group_layout(DType dtype, Device device, Dims shape, int group_size) {
  const int last = shape.size() - 1;
  if (last < 1) return dense_layout(dtype, device, shape);  // which is then refused
  shape[last] = group_size > 0 ? (shape[last] + group_size - 1) / group_size : 1;
  Dims stored = shape;
  std::swap(stored[last], stored[last - 1]);
  MutableView layout = padded_layout(dtype, device, stored, (stored[last] + 15) / 16 * 16);
  static_cast<View&>(layout) = layout.transposed();
  return layout;
}

}  // namespace gemm8::detail::layers

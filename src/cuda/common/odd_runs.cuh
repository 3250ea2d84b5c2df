// Runs that are ragged, strided or misaligned, for kernels that stream memory. Their element-wise code stays out of
// line: unrolled at every load and store, it would be most of a kernel, and push the usual path out of the cache.
#pragma once

#include <algorithm>

#include "core/packet.h"
#include "core/problem.h"

namespace gemm8::detail::cuda {

/// Whether every whole run of `elements`, counted from a row's start, is one aligned piece of memory.
inline bool has_aligned_runs(const Matrix& matrix, int elements) {
  const int bytes = std::min(16, elements * size_of(matrix.dtype));
  const auto aligned = [&](std::int64_t stride) { return stride * size_of(matrix.dtype) % bytes == 0; };
  return matrix.col_stride == 1 && reinterpret_cast<std::uintptr_t>(matrix.data) % bytes == 0 &&
         aligned(matrix.row_stride) && std::all_of(matrix.batch_strides, matrix.batch_strides + kMaxBatchRank, aligned);
}

template <DType Type, int N>
__device__ __noinline__ Packet<Type, N> load_odd_run(const char* from, std::int64_t stride, int count) {
  return Packet<Type, N>::load(from, stride, count);
}

template <DType Type, int N>
__device__ __noinline__ void store_odd_run(Packet<Type, N> packet, char* to, std::int64_t stride, int count) {
  packet.store(to, stride, count);
}

/// These two take any run.
template <DType Type, int N>
__device__ __forceinline__ Packet<Type, N> load_run(const char* from, std::int64_t stride, int count) {
  if (Packet<Type, N>::is_vector(from, stride, count)) return *reinterpret_cast<const Packet<Type, N>*>(from);
  return load_odd_run<Type, N>(from, stride, count);
}

template <DType Type, int N>
__device__ __forceinline__ void store_run(const Packet<Type, N>& packet, char* to, std::int64_t stride, int count) {
  if (packet.is_vector(to, stride, count))
    *reinterpret_cast<Packet<Type, N>*>(to) = packet;
  else if (count > 0)
    store_odd_run(packet, to, stride, count);
}

}  // namespace gemm8::detail::cuda

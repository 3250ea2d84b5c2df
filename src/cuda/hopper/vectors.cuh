// The scales and biases in global memory, as the producers find them.
#pragma once

#include "cuda/hopper/pipeline.cuh"

namespace gemm8::detail::hopper {

/// Where one batch entry starts in each `Term`, in bytes. With several batch axes that takes divisions, so each lane
/// does it for one term, and the code is there only once.
class EntryOffsets {
 public:
  __device__ EntryOffsets(const Params& params, int entry) {
    if (entry == 0) return;
    const int place = params.terms.places[min(lane_index(), kTerms - 1)];
    const auto& matrix = *reinterpret_cast<const Matrix*>(reinterpret_cast<const char*>(&params.problem) + place);
    own_ = params.problem.batch.offset(entry, matrix.batch_strides) * size_of(matrix.dtype);
  }

  /// The whole warp calls this.
  __device__ std::int64_t operator[](int term) const { return __shfl_sync(~0U, own_, term); }

 private:
  std::int64_t own_ = 0;
};

/// `entry` comes from `EntryOffsets`.
__device__ __forceinline__ const char* address_in(const Vector& vector, std::int64_t entry, int row) {
  return vector.data + entry + static_cast<unsigned>((vector.first_row + row) >> vector.row_shift) * vector.row_pitch;
}

}  // namespace gemm8::detail::hopper

#include "cuda/common/tensor_map.h"

#include "core/text.h"
#include "cuda/common/runtime.h"

namespace gemm8::detail::cuda {

CUtensorMap tensor_map(void* data, int element_bytes, std::array<std::int64_t, 3> sizes,
                       std::array<std::int64_t, 2> pitches, std::array<int, 3> box, bool swizzled) {
  static const auto encode =
      reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(driver_function("cuTensorMapEncodeTiled"));
  const cuuint64_t whole[]{cuuint64_t(sizes[0]), cuuint64_t(sizes[1]), cuuint64_t(sizes[2])};
  const cuuint64_t strides[]{cuuint64_t(pitches[0]), cuuint64_t(pitches[1])};
  const cuuint32_t box_sizes[]{cuuint32_t(box[0]), cuuint32_t(box[1]), cuuint32_t(box[2])}, unit_steps[]{1, 1, 1};
  const CUtensorMapDataType type = element_bytes == 1   ? CU_TENSOR_MAP_DATA_TYPE_UINT8
                                   : element_bytes == 2 ? CU_TENSOR_MAP_DATA_TYPE_UINT16
                                                        : CU_TENSOR_MAP_DATA_TYPE_UINT32;
  const CUtensorMapSwizzle swizzle = !swizzled                      ? CU_TENSOR_MAP_SWIZZLE_NONE
                                     : box[0] * element_bytes == 64 ? CU_TENSOR_MAP_SWIZZLE_64B
                                                                    : CU_TENSOR_MAP_SWIZZLE_128B;
  CUtensorMap map;
  const CUresult status =
      encode(&map, type, 3, data, whole, strides, box_sizes, unit_steps, CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle,
             CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) refuse("the driver refused a tensor map with error ", int{status}, ".");
  return map;
}

}  // namespace gemm8::detail::cuda

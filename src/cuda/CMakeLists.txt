add_library(gemm8_portable_kernels OBJECT
  activate.cu
  experts/routing.cu
  experts/work_list.cu
  fence.cu
  portable/pipelined.cu
  portable/direct.cu
  portable/finish_pass.cu
  portable/product.cu
  quantize/both_ways.cu
  quantize/four_bits.cu
  quantize/groups.cu
  quantize/partials.cu
  quantize/rows.cu
  quantize/strips.cu
  quantize/tiles.cu
  repack/copy.cu
  repack/widen_codes.cu)

add_library(gemm8_hopper_kernels OBJECT
  hopper/menu/four_bits_bf16.cu
  hopper/menu/four_bits_fp16.cu
  hopper/menu/four_bits_e4m3.cu
  hopper/menu/turned_weight_only.cu
  hopper/menu/wide_e4m3.cu
  hopper/menu/wide_e4m3_scaled.cu
  hopper/menu/wide_chained.cu
  hopper/menu/skinny_e4m3.cu
  hopper/menu/skinny_other_types.cu
  hopper/menu/skinny_weight_only.cu
  hopper/menu/turned_128.cu
  hopper/menu/turned_64.cu
  hopper/menu/turned_256.cu
  hopper/menu/row_major.cu
  hopper/menu/wide_e5m2.cu
  stream/experts.cu
  stream/product.cu)
# With any other target, nvcc would put wgmma into portable PTX without a word.
set_target_properties(gemm8_hopper_kernels PROPERTIES CUDA_ARCHITECTURES 90a-real)
# A spill costs a kernel its speed and shows in no test.
target_compile_options(gemm8_hopper_kernels PRIVATE -Xptxas=--warn-on-spills,--warn-on-local-memory-usage)

foreach(kernels gemm8_portable_kernels gemm8_hopper_kernels)
  target_link_libraries(${kernels} PRIVATE gemm8_internal)
  target_compile_options(${kernels} PRIVATE -Xfatbin=-compress-all)
  target_link_libraries(gemm8 PRIVATE ${kernels})
endforeach()

target_sources(gemm8 PRIVATE
  common/runtime.cpp
  common/tensor_map.cpp
  cublaslt/call.cpp
  cublaslt/library.cpp
  cublaslt/peer.cpp
  cublaslt/routes.cpp
  device.cpp
  hopper/candidates.cpp
  hopper/cost.cpp
  hopper/geometry.cpp
  hopper/launch.cpp
  hopper/table.cpp
  portable/pipelined_launch.cpp
  quantize/launch.cpp
  stream/experts_launch.cpp
  stream/kernel.cpp)
target_link_libraries(gemm8 PRIVATE gemm8_cudart)

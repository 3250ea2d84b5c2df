# Part of gemm8's tests, and also a project of its own that uses the installed package.
cmake_minimum_required(VERSION 3.21)
project(gemm8_examples LANGUAGES CXX)

if(PROJECT_IS_TOP_LEVEL)
  find_package(gemm8 0.1 REQUIRED)
endif()

add_executable(quantize_and_multiply quantize_and_multiply.cpp)
target_link_libraries(quantize_and_multiply PRIVATE gemm8::gemm8)
add_test(NAME example COMMAND quantize_and_multiply)

# gemm8 needs no CUDA toolkit of its caller, but this example allocates device memory and captures a graph.
if(TARGET gemm8_cudart)
  set(cuda_runtime gemm8_cudart)
elseif(PROJECT_IS_TOP_LEVEL)
  find_package(CUDAToolkit 12 QUIET)
  if(TARGET CUDA::cudart_static)
    set(cuda_runtime CUDA::cudart_static)
  else()
    message(STATUS "mlp_in_a_graph is left out: no CUDA toolkit was found")
  endif()
endif()
if(cuda_runtime)
  add_executable(mlp_in_a_graph mlp_in_a_graph.cpp)
  target_link_libraries(mlp_in_a_graph PRIVATE gemm8::gemm8 ${cuda_runtime})
  add_test(NAME example_on_a_gpu COMMAND mlp_in_a_graph)
  set_tests_properties(example_on_a_gpu PROPERTIES SKIP_RETURN_CODE 77)
endif()

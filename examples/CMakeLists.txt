# Part of gemm8's tests, and also a project of its own that uses the installed package.
cmake_minimum_required(VERSION 3.21)
project(gemm8_examples LANGUAGES CXX)

if(PROJECT_IS_TOP_LEVEL)
  find_package(gemm8 0.1 REQUIRED)
endif()

add_executable(quantize_and_multiply quantize_and_multiply.cpp)
target_link_libraries(quantize_and_multiply PRIVATE gemm8::gemm8)
add_test(NAME example COMMAND quantize_and_multiply)

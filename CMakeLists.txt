cmake_minimum_required(VERSION 3.27)
project(gemm8 VERSION 0.1.0 LANGUAGES CXX)

option(GEMM8_CUDA "Build the GPU kernels" ON)
option(GEMM8_PYTHON "Build and install the Python module, in place of the C++ package" OFF)
option(GEMM8_TESTS "Build the C++ tests and the example" OFF)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

find_package(OpenMP REQUIRED COMPONENTS CXX)
include(cmake/json.cmake)

# The private headers, for the library's own parts, its tests and the Python module.
add_library(gemm8_internal INTERFACE)
target_include_directories(gemm8_internal INTERFACE include src)
target_compile_options(gemm8_internal INTERFACE "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra>")

add_library(gemm8 SHARED
  src/core/addresses.cpp
  src/core/arguments.cpp
  src/core/describe_matmul.cpp
  src/core/describe_quantize.cpp
  src/core/describe_routing.cpp
  src/core/describe_training.cpp
  src/core/view.cpp
  src/cpu/experts.cpp
  src/cpu/four_bits.cpp
  src/cpu/host.cpp
  src/cpu/matmul.cpp
  src/cpu/portable.cpp
  src/cpu/quantize.cpp
  src/cpu/training.cpp
  src/layers/chain.cpp
  src/layers/layers.cpp
  src/layers/prepared.cpp
  src/layers/projection.cpp
  src/layers/steps.cpp
  src/plan/choose.cpp
  src/plan/mixture.cpp
  src/plan/plan.cpp
  src/plan/repack.cpp
  src/plan/sequence.cpp
  src/plan/steps.cpp
  src/plan/tuning.cpp
  src/plan/tuning_file.cpp
  src/plan/widened_weights.cpp)
add_library(gemm8::gemm8 ALIAS gemm8)
target_compile_features(gemm8 PUBLIC cxx_std_20)
target_include_directories(gemm8 PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
target_link_libraries(gemm8 PRIVATE gemm8_internal OpenMP::OpenMP_CXX)
target_include_directories(gemm8 SYSTEM PRIVATE "${GEMM8_JSON_HEADERS}")
# Selects on floats vectorise only if they cannot trap. No result changes.
target_compile_options(gemm8 PRIVATE $<$<COMPILE_LANGUAGE:CXX>:-fno-trapping-math>)
target_link_options(gemm8 PRIVATE LINKER:--exclude-libs,ALL LINKER:--no-undefined)
set_source_files_properties(src/plan/plan.cpp PROPERTIES COMPILE_DEFINITIONS GEMM8_VERSION="${PROJECT_VERSION}")

if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  target_sources(gemm8 PRIVATE src/cpu/avx2.cpp src/cpu/avx512.cpp)
  set_source_files_properties(src/cpu/avx2.cpp PROPERTIES COMPILE_OPTIONS "-mavx2;-mfma;-mf16c;-ffp-contract=fast")
  set_source_files_properties(src/cpu/avx512.cpp PROPERTIES COMPILE_OPTIONS "-mavx512bw;-mavx512vl;-mfma;-ffp-contract=fast")
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  target_sources(gemm8 PRIVATE src/cpu/neon.cpp)
  set_source_files_properties(src/cpu/neon.cpp PROPERTIES COMPILE_OPTIONS "-ffp-contract=fast")
endif()

if(GEMM8_CUDA)
  include(cmake/cuda_toolkit.cmake)
  add_subdirectory(src/cuda)
else()
  target_sources(gemm8 PRIVATE src/cuda/absent.cpp)
endif()

if(GEMM8_PYTHON)
  add_subdirectory(python/bindings)
else()
  include(cmake/install.cmake)
endif()

if(GEMM8_TESTS)
  enable_testing()
  add_subdirectory(examples)
  add_subdirectory(tests/cpp)
  if(GEMM8_CUDA)
    add_subdirectory(tools)
  endif()
endif()

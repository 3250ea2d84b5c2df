# Enables CUDA with the first of: the compiler that the caller named, pip's nvcc in the Python that is building, the
# one on the PATH. Defines gemm8_cudart, the static runtime with its headers.
if(NOT CMAKE_CUDA_COMPILER AND NOT DEFINED ENV{CUDACXX})
  find_package(Python QUIET COMPONENTS Interpreter)
  if(Python_FOUND)
    execute_process(COMMAND "${Python_EXECUTABLE}" -c "import nvidia; print(*nvidia.__path__, sep=';', end='')"
                    OUTPUT_VARIABLE nvidia_packages ERROR_QUIET)
  endif()
  find_program(CMAKE_CUDA_COMPILER nvcc HINTS ${nvidia_packages} PATHS /usr/local/cuda PATH_SUFFIXES cu13/bin bin)
  if(NOT CMAKE_CUDA_COMPILER)
    message(FATAL_ERROR "No nvcc was found. Run scripts/setup, which installs one, or configure with -DGEMM8_CUDA=OFF.")
  endif()
elseif(NOT CMAKE_CUDA_COMPILER)
  set(CMAKE_CUDA_COMPILER "$ENV{CUDACXX}")
endif()

# pip's layout has lib/ where nvcc and FindCUDAToolkit expect lib64/.
file(REAL_PATH "${CMAKE_CUDA_COMPILER}" cuda_root)
cmake_path(GET cuda_root PARENT_PATH cuda_root)
cmake_path(GET cuda_root PARENT_PATH cuda_root)
set(CMAKE_CUDA_FLAGS_INIT "-L\"${cuda_root}/lib\"")
set(CMAKE_CUDA_ARCHITECTURES 80-real 89-real 90-real 80-virtual)
# gemm8 is older than that default, and CMake wants one for any target that links CUDA objects.
set_target_properties(gemm8 PROPERTIES CUDA_ARCHITECTURES "${CMAKE_CUDA_ARCHITECTURES}")
set(CMAKE_CUDA_STANDARD 20)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
enable_language(CUDA)
set(CMAKE_CUDA_RUNTIME_LIBRARY None)

find_package(Threads REQUIRED)
find_library(GEMM8_CUDART cudart_static HINTS "${cuda_root}" PATH_SUFFIXES lib lib64 REQUIRED)
add_library(gemm8_cudart INTERFACE)
target_include_directories(gemm8_cudart SYSTEM INTERFACE ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
target_link_libraries(gemm8_cudart INTERFACE "${GEMM8_CUDART}" Threads::Threads ${CMAKE_DL_LIBS} rt)

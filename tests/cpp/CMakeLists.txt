include(FetchContent)
FetchContent_Declare(GTest
  URL https://github.com/google/googletest/archive/refs/tags/v1.15.2.tar.gz
  EXCLUDE_FROM_ALL SYSTEM FIND_PACKAGE_ARGS)
FetchContent_MakeAvailable(GTest)

add_executable(gemm8_tests api_test.cpp cpu_test.cpp formats_test.cpp)
target_link_libraries(gemm8_tests PRIVATE gemm8::gemm8 gemm8_internal GTest::gtest_main GTest::gmock)
if(GEMM8_CUDA)
  target_sources(gemm8_tests PRIVATE gpu_test.cpp planner_test.cpp)
  target_link_libraries(gemm8_tests PRIVATE gemm8_cudart)
endif()

include(GoogleTest)
gtest_discover_tests(gemm8_tests DISCOVERY_MODE PRE_TEST)

include("${PROJECT_SOURCE_DIR}/cmake/googletest.cmake")
if(NOT TARGET GTest::gmock)
  message(WARNING "The C++ unit tests will be skipped: GoogleTest and GoogleMock are not installed, and could not be "
                  "downloaded. On Debian or Ubuntu, install libgmock-dev.")
  add_test(NAME unit_tests_need_googletest COMMAND false)
  set_tests_properties(unit_tests_need_googletest PROPERTIES SKIP_RETURN_CODE 1)
  return()
endif()

add_executable(gemm8_tests api_test.cpp cpu_test.cpp formats_test.cpp layers_test.cpp public_api_test.cpp
               workspace_bound_test.cpp)
target_link_libraries(gemm8_tests PRIVATE gemm8::gemm8 gemm8_internal GTest::gtest_main GTest::gmock)
if(GEMM8_CUDA)
  target_sources(gemm8_tests PRIVATE gpu_test.cpp planner_test.cpp)
  target_link_libraries(gemm8_tests PRIVATE gemm8_cudart)
  target_compile_definitions(gemm8_tests PRIVATE GEMM8_TESTS_HAVE_CUDA)
endif()

include(GoogleTest)
gtest_discover_tests(gemm8_tests DISCOVERY_MODE PRE_TEST)

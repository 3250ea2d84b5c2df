# Defines the GTest:: targets from the first of: the system's package, the sources in GEMM8_GTEST_SOURCE, a download.
# FetchContent would make a failed download fatal, and leave the tests that need no GoogleTest unbuilt.
find_package(GTest CONFIG QUIET)
if(GTest_FOUND)
  return()
endif()

set(GEMM8_GTEST_SOURCE "${PROJECT_BINARY_DIR}/googletest-1.15.2" CACHE PATH "GoogleTest's sources")
if(NOT EXISTS "${GEMM8_GTEST_SOURCE}")
  set(archive "${PROJECT_BINARY_DIR}/googletest.tar.gz")
  file(DOWNLOAD https://github.com/google/googletest/archive/refs/tags/v1.15.2.tar.gz "${archive}" TIMEOUT 30)
  file(SHA256 "${archive}" hash)
  if(NOT hash STREQUAL 7b42b4d6ed48810c5362c265a17faebe90dc2373c885e5216439d37927f02926)
    return()
  endif()
  file(ARCHIVE_EXTRACT INPUT "${archive}" DESTINATION "${PROJECT_BINARY_DIR}")
endif()
add_subdirectory("${GEMM8_GTEST_SOURCE}" googletest EXCLUDE_FROM_ALL SYSTEM)

# The C++ package: the library, its headers, and what find_package(gemm8) reads.
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

# Callers fill in the API's structs, and a minor release may add fields to them.
set_target_properties(gemm8 PROPERTIES
  VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR})
write_basic_package_version_file(gemm8ConfigVersion.cmake COMPATIBILITY SameMinorVersion)

set(package_folder "${CMAKE_INSTALL_LIBDIR}/cmake/gemm8")
install(TARGETS gemm8 EXPORT gemm8Config INCLUDES DESTINATION "${CMAKE_INSTALL_INCLUDEDIR}")
install(DIRECTORY include/gemm8 TYPE INCLUDE)
install(EXPORT gemm8Config NAMESPACE gemm8:: DESTINATION "${package_folder}")
install(FILES "${PROJECT_BINARY_DIR}/gemm8ConfigVersion.cmake" DESTINATION "${package_folder}")

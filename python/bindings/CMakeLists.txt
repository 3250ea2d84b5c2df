find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module Development.SABIModule)
execute_process(COMMAND "${Python_EXECUTABLE}" -m nanobind --cmake_dir
                OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
find_package(nanobind 3 CONFIG REQUIRED)

# In split mode the part of nanobind that depends on Python's version is a package of its own, so one build serves all.
nanobind_add_module(_core BACKEND_MODULE nanobind_backend NOMINSIZE NB_SUPPRESS_WARNINGS
                    arguments.cpp call.cpp inspect.cpp layers.cpp module.cpp operations.cpp promise.cpp
                    pytorch.cpp training.cpp tuning.cpp)
target_link_libraries(_core PRIVATE gemm8::gemm8 gemm8_internal)
set_target_properties(_core PROPERTIES INSTALL_RPATH "$ORIGIN")
# An RPATH, unlike a RUNPATH, comes before LD_LIBRARY_PATH, where another build of libgemm8 may be.
target_link_options(_core PRIVATE LINKER:--disable-new-dtags)

install(TARGETS _core gemm8 LIBRARY DESTINATION gemm8 COMPONENT python)

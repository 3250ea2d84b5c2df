# Sets GEMM8_JSON_HEADERS to nlohmann/json, which reads the tuning table: pip's in the Python that is building, or the
# system's.
find_package(Python QUIET COMPONENTS Interpreter)
if(Python_FOUND)
  execute_process(COMMAND "${Python_EXECUTABLE}" -c "import nlohmann_json; print(*nlohmann_json.__path__, end='')"
                  OUTPUT_VARIABLE json_package ERROR_QUIET)
endif()
find_path(GEMM8_JSON_HEADERS nlohmann/json.hpp HINTS "${json_package}/include")
if(NOT GEMM8_JSON_HEADERS)
  message(FATAL_ERROR "nlohmann/json.hpp was not found. Run scripts/setup, or install nlohmann-json3-dev.")
endif()

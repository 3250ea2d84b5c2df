# The library hides the cost model, so the tool compiles its own copy.
add_executable(fit_costs fit_costs.cpp trials.cpp ../src/cuda/hopper/cost.cpp ../src/cuda/hopper/geometry.cpp)
target_link_libraries(fit_costs PRIVATE gemm8_internal gemm8_cudart)

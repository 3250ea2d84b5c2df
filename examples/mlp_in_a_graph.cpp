// A SwiGLU MLP with FP8 weights on a GPU. It captures a CUDA graph for each of a few batch sizes, all on one workspace,
// and checks that replaying a graph gives the bits of a plain run. Without a GPU it exits with status 77.
#include <cuda_runtime_api.h>
#include <gemm8/gemm8.h>

#include <cmath>
#include <cstdio>
#include <memory>
#include <random>
#include <vector>

namespace {

using gemm8::DType;
constexpr gemm8::Device kGpu = gemm8::Device::cuda();
constexpr std::int64_t kMostTokens = 256, kWidth = 1024, kHidden = 2816;

void check(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
}

using DeviceMemory = std::shared_ptr<void>;

DeviceMemory allocate(std::size_t bytes) {
  void* data = nullptr;
  check(cudaMalloc(&data, bytes));
  return {data, cudaFree};
}

void fill_at_random(const DeviceMemory& floats, std::int64_t count, float deviation) {
  static std::mt19937 random(1);
  std::normal_distribution<float> normal(0, deviation);
  std::vector<float> values(count);
  for (float& value : values) value = normal(random);
  check(cudaMemcpy(floats.get(), values.data(), count * sizeof(float), cudaMemcpyHostToDevice));
}

std::vector<float> read(const DeviceMemory& floats, std::int64_t count) {
  std::vector<float> values(count);
  check(cudaMemcpy(values.data(), floats.get(), count * sizeof(float), cudaMemcpyDeviceToHost));
  return values;
}

/// A random [rows, k] weight, quantised with a scale for each row.
struct RandomWeight {
  RandomWeight(std::int64_t rows, std::int64_t k) : bytes(allocate(rows * k)), scales(allocate(rows * sizeof(float))) {
    const DeviceMemory floats = allocate(rows * k * sizeof(float));
    fill_at_random(floats, rows * k, 1 / std::sqrt(static_cast<float>(k)));
    const gemm8::MutableView data(bytes.get(), DType::e4m3, kGpu, {rows, k}),
        scale(scales.get(), DType::fp32, kGpu, {rows, 1});
    const gemm8::Quantize quantization{.x = {floats.get(), DType::fp32, kGpu, {rows, k}}, .out = data, .scale = scale};
    const gemm8::Plan plan = gemm8::plan(quantization);
    const DeviceMemory workspace = allocate(plan.workspace_bytes());
    plan.run(quantization, {workspace.get(), plan.workspace_bytes()});
    check(cudaDeviceSynchronize());  // which `constant_weights` asks for
    weight = {.data = data, .scale = scale};
  }

  DeviceMemory bytes, scales;
  gemm8::Weight weight;
};

}  // namespace

int main() try {
  if (int count = 0; cudaGetDeviceCount(&count) != cudaSuccess || count == 0) {
    std::puts("skipped: there is no GPU");
    return 77;
  }
  const RandomWeight gate_and_up(2 * kHidden, kWidth), down(kWidth, kHidden);
  constexpr std::size_t kBytes = kMostTokens * kWidth * sizeof(float);
  const DeviceMemory x = allocate(kBytes), y = allocate(kBytes);
  const auto mlp_for = [&](std::int64_t tokens) {
    return gemm8::Mlp{.x = {x.get(), DType::fp32, kGpu, {tokens, kWidth}},
                      .up = gate_and_up.weight,
                      .down = down.weight,
                      .out = {y.get(), DType::fp32, kGpu, {tokens, kWidth}},
                      .constant_weights = true};
  };
  const std::size_t workspace_bytes = gemm8::max_workspace_bytes(mlp_for(kMostTokens));
  const DeviceMemory memory = allocate(workspace_bytes);
  const gemm8::Workspace workspace{memory.get(), workspace_bytes};
  cudaStream_t stream = nullptr;
  check(cudaStreamCreate(&stream));  // This kind of stream keeps its order with the copies above.

  bool all_agree = true;
  for (const std::int64_t tokens : {std::int64_t{1}, std::int64_t{24}, kMostTokens}) {
    const gemm8::Mlp mlp = mlp_for(tokens);
    const gemm8::Plan plan = gemm8::plan(mlp);
    fill_at_random(x, tokens * kWidth, 1);
    plan.run(mlp, workspace, stream);
    const std::vector<float> plain = read(y, tokens * kWidth);

    cudaGraph_t graph = nullptr;
    cudaGraphExec_t replay = nullptr;
    check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeThreadLocal));
    plan.run(mlp, workspace, stream);
    check(cudaStreamEndCapture(stream, &graph));
    check(cudaGraphInstantiate(&replay, graph, 0));

    check(cudaMemsetAsync(y.get(), 0xFF, kBytes, stream));  // NaN
    check(cudaGraphLaunch(replay, stream));
    const bool agrees = read(y, tokens * kWidth) == plain;
    std::printf("%s\nthe graph %s a plain run\n\n", plan.explain().c_str(), agrees ? "agrees with" : "differs from");
    all_agree &= agrees;
    check(cudaGraphExecDestroy(replay));
    check(cudaGraphDestroy(graph));
  }
  check(cudaStreamDestroy(stream));
  return all_agree ? 0 : 1;
} catch (const std::runtime_error& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}

// The C++ API on a GPU, with no PyTorch to make a context or a stream.
#include <cuda_runtime_api.h>
#include <gmock/gmock.h>

#include <memory>
#include <thread>
#include <vector>

#include "gemm8/gemm8.h"

namespace gemm8 {
namespace {

std::shared_ptr<void> device_bytes(std::size_t count, int value) {
  void* data = nullptr;
  EXPECT_EQ(cudaMalloc(&data, count), cudaSuccess);
  EXPECT_EQ(cudaMemset(data, value, count), cudaSuccess);
  return {data, cudaFree};
}

TEST(Gpu, APlanRunsFromAThreadThatHasNoContext) {
  if (int count = 0; cudaGetDeviceCount(&count) != cudaSuccess || count == 0) GTEST_SKIP() << "no GPU";
  constexpr std::int64_t kM = 20, kN = 72, kK = 1000;  // rows of 1000 bytes need the workspace
  constexpr int kOne = 0x38, kPoison = 0xFF;
  const auto a = device_bytes(kM * kK, kOne), b = device_bytes(kN * kK, kOne), out = device_bytes(kM * kN * 4, kPoison);
  const Matmul product{.a = {a.get(), DType::e4m3, Device::cuda(), {kM, kK}},
                       .b = View(b.get(), DType::e4m3, Device::cuda(), {kN, kK}).transposed(),
                       .scale_a = 0.5F,
                       .out = {out.get(), DType::fp32, Device::cuda(), {kM, kN}}};
  const Plan planned = plan(product);
  const auto workspace = device_bytes(planned.workspace_bytes(), kPoison);
  std::thread([&] { planned.run(product, {workspace.get(), planned.workspace_bytes()}); }).join();

  std::vector<float> result(kM * kN);
  ASSERT_EQ(cudaMemcpy(result.data(), out.get(), kM * kN * 4, cudaMemcpyDeviceToHost), cudaSuccess);
  EXPECT_THAT(result, testing::Each(0.5F * kK));
}

}  // namespace
}  // namespace gemm8

// The C++ API on a GPU, with no PyTorch to make a context or a stream.
#include <cuda_runtime_api.h>
#include <gmock/gmock.h>

#include <memory>
#include <random>

#include <thread>
#include <vector>

#include "core/formats.h"
#include "plan/inspect.h"

namespace gemm8 {
namespace {

std::shared_ptr<void> device_bytes(std::size_t count, int value) {
  void* data = nullptr;
  EXPECT_EQ(cudaMalloc(&data, count), cudaSuccess);
  EXPECT_EQ(cudaMemset(data, value, count), cudaSuccess);
  return {data, cudaFree};
}

template <class T>
std::shared_ptr<void> to_device(const std::vector<T>& values) {
  auto memory = device_bytes(values.size() * sizeof(T), 0);
  EXPECT_EQ(cudaMemcpy(memory.get(), values.data(), values.size() * sizeof(T), cudaMemcpyHostToDevice), cudaSuccess);
  return memory;
}

template <class T>
std::vector<T> to_host(const std::shared_ptr<void>& memory, std::int64_t count) {
  std::vector<T> values(count);
  EXPECT_EQ(cudaMemcpy(values.data(), memory.get(), count * sizeof(T), cudaMemcpyDeviceToHost), cudaSuccess);
  return values;
}

constexpr int kPoison = 0xFF;

class Gpu : public testing::Test {
  void SetUp() override {
    if (int count = 0; cudaGetDeviceCount(&count) != cudaSuccess || count == 0) GTEST_SKIP() << "no GPU";
  }
};

TEST_F(Gpu, APlanRunsFromAThreadThatHasNoContext) {
  constexpr std::int64_t kM = 20, kN = 72, kK = 1000;  // rows of 1000 bytes need the workspace
  constexpr int kOne = 0x38;
  const auto a = device_bytes(kM * kK, kOne), b = device_bytes(kN * kK, kOne), out = device_bytes(kM * kN * 4, kPoison);
  const Matmul product{.a = {a.get(), DType::e4m3, Device::cuda(), {kM, kK}},
                       .b = View(b.get(), DType::e4m3, Device::cuda(), {kN, kK}).transposed(),
                       .scale_a = 0.5F,
                       .out = {out.get(), DType::fp32, Device::cuda(), {kM, kN}}};
  const Plan planned = plan(product);
  const auto workspace = device_bytes(planned.workspace_bytes(), kPoison);
  std::thread([&] { planned.run(product, {workspace.get(), planned.workspace_bytes()}); }).join();

  EXPECT_THAT(to_host<float>(out, kM * kN), testing::Each(0.5F * kK));
}

/// A product of small integers, whose sums are exact, with its result in float64.
struct IntegerProduct {
  static constexpr std::int64_t kK = 528, kN = 300;

  IntegerProduct(std::int64_t m, bool gated) : m(m), width(gated ? 2 * kN : kN), a(draw(m * kK)), b(draw(width * kK)) {
    const auto dot = [&](std::int64_t row, std::int64_t col) {
      double sum = 0;
      for (std::int64_t k = 0; k < kK; ++k) sum += value(a[row * kK + k]) * value(b[col * kK + k]);
      return sum;
    };
    for (std::int64_t row = 0; row < m; ++row)
      for (std::int64_t col = 0; col < kN; ++col) {
        const double gate = dot(row, col);
        expected.push_back(gated ? gate / (1 + std::exp(-gate)) * dot(row, kN + col) : gate);
      }
  }

  static double value(std::uint8_t bits) { return detail::decode<DType::e4m3>(bits); }
  static std::vector<std::uint8_t> draw(std::int64_t count) {
    std::minstd_rand random(count);
    std::vector<std::uint8_t> values(count);
    for (auto& bits : values) bits = detail::encode<DType::e4m3>(static_cast<float>(random() % 5) - 2);
    return values;
  }

  void expect_quantized(const std::vector<std::uint8_t>& data, const std::vector<float>& scales) const {
    for (std::int64_t row = 0, group = 0; row < m; ++row)
      for (std::int64_t first = row * kN; first < (row + 1) * kN; first += 128, ++group) {
        const std::int64_t end = std::min(first + 128, (row + 1) * kN);
        double amax = 0;
        for (std::int64_t i = first; i < end; ++i) amax = std::max(amax, std::abs(expected[i]));
        ASSERT_NEAR(scales[group] * 448, amax, 2e-3 * amax) << "row " << row;
        for (std::int64_t i = first; i < end; ++i)
          ASSERT_NEAR(value(data[i]) * scales[group], expected[i], std::abs(expected[i]) / 16 + 1e-3 * amax) << i;
      }
  }

  std::int64_t m, width;
  std::vector<std::uint8_t> a, b;
  std::vector<double> expected;
};

TEST_F(Gpu, EveryPlanQuantizesItsOutputByGroups) {
  constexpr std::int64_t kK = IntegerProduct::kK, kN = IntegerProduct::kN, kGroups = 3;
  const Device device = Device::cuda();
  for (const bool gated : {false, true})
    for (const std::int64_t m : {3, 29, 150}) {
      const IntegerProduct exact(m, gated);
      const auto a = to_device(exact.a), b = to_device(exact.b);
      const auto out = device_bytes(m * kN, kPoison), scales = device_bytes(m * kGroups * 4, kPoison);
      const Matmul product{.a = {a.get(), DType::e4m3, device, {m, kK}},
                           .b = View(b.get(), DType::e4m3, device, {exact.width, kK}).transposed(),
                           .out = {out.get(), DType::e4m3, device, {m, kN}},
                           .activation = gated ? Activation::swiglu : Activation::none,
                           .out_group_scales = MutableView(scales.get(), DType::fp32, device, {m, kGroups})};
      EXPECT_EQ(plan(product).workspace_bytes(), 0) << plan(product).explain();
      for (const detail::Candidate& candidate : detail::candidates(product)) {
        const Plan planned = detail::plan_with(product, candidate.config);
        SCOPED_TRACE(planned.explain());
        const auto workspace = device_bytes(planned.workspace_bytes() + 1, kPoison);
        cudaMemset(out.get(), kPoison, m * kN);
        cudaMemset(scales.get(), kPoison, m * kGroups * 4);
        planned.run(product, {workspace.get(), planned.workspace_bytes()});
        exact.expect_quantized(to_host<std::uint8_t>(out, m * kN), to_host<float>(scales, m * kGroups));
      }
    }
}

}  // namespace
}  // namespace gemm8

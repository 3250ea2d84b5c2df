// y = x @ w^T in FP8 with a scale for each row, on the CPU. For a GPU, make the views over device memory with
// gemm8::Device::cuda(), put the workspace there too, and pass a stream to `run`.
#include <gemm8/gemm8.h>

#include <cmath>
#include <cstdint>
#include <cstdio>
#include <random>
#include <vector>

namespace {

using gemm8::DType;
constexpr gemm8::Device kCpu = gemm8::Device::cpu();
constexpr std::int64_t kM = 16, kN = 256, kK = 512;

template <class Operation>
void run(const Operation& operation) {
  const gemm8::Plan plan = gemm8::plan(operation);  // keep it to run the same layout again
  std::vector<std::byte> workspace(plan.workspace_bytes());
  plan.run(operation, {workspace.data(), workspace.size()});
  std::printf("%s\n\n", plan.explain().c_str());
}

/// A random [rows, K] matrix and its FP8 form.
struct Operand {
  Operand(std::int64_t rows, std::mt19937& random)
      : values(rows * kK),
        bytes(rows * kK),
        scales(rows),
        data(bytes.data(), DType::e4m3, kCpu, {rows, kK}),
        scale(scales.data(), DType::fp32, kCpu, {rows, 1}) {
    std::normal_distribution<float> normal;
    for (float& value : values) value = normal(random);
    run(gemm8::Quantize{.x = {values.data(), DType::fp32, kCpu, {rows, kK}}, .out = data, .scale = scale});
  }

  std::vector<float> values;
  std::vector<std::uint8_t> bytes;
  std::vector<float> scales;
  gemm8::MutableView data, scale;
};

}  // namespace

int main() try {
  std::mt19937 random(1);
  const Operand x(kM, random), w(kN, random);
  std::vector<float> y(kM * kN);
  run(gemm8::Matmul{.a = x.data,
                    .b = w.data.transposed(),
                    .scale_a = x.scale,
                    .scale_b = w.scale.transposed(),
                    .out = {y.data(), DType::fp32, kCpu, {kM, kN}}});

  double error = 0, norm = 0;
  for (std::int64_t i = 0; i < kM * kN; ++i) {
    double exact = 0;
    for (std::int64_t k = 0; k < kK; ++k) exact += double{x.values[i / kN * kK + k]} * w.values[i % kN * kK + k];
    error += (y[i] - exact) * (y[i] - exact);
    norm += exact * exact;
  }
  const double relative_error = std::sqrt(error / norm);
  std::printf("error against the unquantised product: %.1f%%\n", 100 * relative_error);
  return relative_error < 0.05 ? 0 : 1;
} catch (const gemm8::Error& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}

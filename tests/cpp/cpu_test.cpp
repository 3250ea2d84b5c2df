// Every microkernel of this processor against float64. It needs no Python, so it also runs under an emulator.
#include <gmock/gmock.h>

#include <cmath>
#include <random>
#include <vector>

#include "core/formats.h"
#include "plan/inspect.h"

namespace gemm8::detail {
namespace {

using enum DType;
using testing::NanSensitiveDoubleEq;

constexpr Device kCpu = Device::cpu();

/// A stored value, from the format's definition.
double value_of(std::uint32_t bits, DType type) {
  if (type == int8) return static_cast<std::int8_t>(bits);
  const int exponent_bits = type == e4m3 ? 4 : type == e5m2 || type == fp16 ? 5 : 8;
  const int mantissa_bits = 8 * size_of(type) - 1 - exponent_bits, top = (1 << exponent_bits) - 1;
  const int exponent = static_cast<int>(bits >> mantissa_bits) & top;
  const std::uint32_t mantissa = bits & ((1U << mantissa_bits) - 1);
  const double sign = bits >> (8 * size_of(type) - 1) ? -1 : 1;
  if (exponent == top && (type != e4m3 || mantissa == 7)) return mantissa ? NAN : sign * INFINITY;
  return sign *
         std::ldexp(mantissa + (exponent ? 1U << mantissa_bits : 0), std::max(exponent, 1) - top / 2 - mantissa_bits);
}

struct Tensor {
  Tensor(DType type, std::int64_t rows, std::int64_t cols)
      : type(type), shape{rows, cols}, bytes(rows * cols * size_of(type), 0xFF) {}

  static Tensor normal(DType type, std::int64_t rows, std::int64_t cols) {
    Tensor tensor(type, rows, cols);
    std::mt19937 random(rows + cols);
    std::normal_distribution<float> draw(0, type == int8 ? 40 : 1);
    for (std::int64_t i = 0; i < rows * cols; ++i)
      with_type(type, [&]<DType Type>(TypeTag<Type>) { tensor.set(i, encode<Type>(draw(random))); });
    return tensor;
  }

  void set(std::int64_t index, std::uint32_t bits) { std::memcpy(&bytes[index * size_of(type)], &bits, size_of(type)); }
  double operator[](std::int64_t index) const {
    std::uint32_t bits = 0;
    std::memcpy(&bits, &bytes[index * size_of(type)], size_of(type));
    return value_of(bits, type);
  }
  MutableView view() { return {bytes.data(), type, kCpu, shape}; }

  DType type;
  Dims shape;
  std::vector<std::uint8_t> bytes;
};

Tensor every_code(DType type) {
  Tensor codes(type, 1, 1 << 8 * size_of(type));
  for (int bits = 0; bits < codes.shape[1]; ++bits) codes.set(bits, bits);
  return codes;
}

class Microkernels : public testing::TestWithParam<std::string_view> {
  void SetUp() override { restrict_kernels(std::string(GetParam())); }
  void TearDown() override { restrict_kernels(""); }
};

TEST_P(Microkernels, WidenEveryCodeExactly) {
  for (const DType type : {e4m3, e5m2, int8}) {
    Tensor codes = every_code(type), out(fp32, 1, 256);
    const Dequantize widen{.data = codes.view(), .out = out.view()};
    plan(widen).run(widen);
    for (int i = 0; i < 256; ++i) ASSERT_THAT(out[i], NanSensitiveDoubleEq(codes[i])) << name_of(type) << ' ' << i;
  }
}

TEST_P(Microkernels, QuantizeEvery16BitValueToTheNearest) {
  for (const DType wide : {bf16, fp16})
    for (const DType narrow : {e4m3, e5m2}) {
      Tensor x = every_code(wide), out(narrow, 1, x.shape[1]);
      const Quantize quantization{.x = x.view(), .out = out.view(), .static_scale = 1.F};
      plan(quantization).run(quantization);
      for (int i = 0; i < x.shape[1]; ++i) {
        ASSERT_EQ(std::isfinite(out[i]), std::isfinite(x[i])) << i;
        if (!std::isfinite(x[i])) continue;
        const double wanted = std::clamp<double>(x[i], -largest(narrow), largest(narrow));
        const std::uint8_t code = out.bytes[i];
        for (const int neighbour : {code - 1, code + 1})
          ASSERT_FALSE(std::abs(value_of(neighbour & 0xFF, narrow) - wanted) < std::abs(out[i] - wanted)) << i;
      }
    }
}

TEST_P(Microkernels, MultiplyEveryPairOfTypes) {
  constexpr std::int64_t kN = 21, kK = 600;
  for (const auto& [a_type, b_type] : {std::pair(e4m3, e4m3),
                                       {e5m2, e4m3},
                                       {e4m3, e5m2},
                                       {int8, int8},
                                       {bf16, int8},
                                       {fp16, e4m3},
                                       {bf16, bf16},
                                       {fp16, fp16},
                                       {fp32, fp32}})
    for (const std::int64_t m : {1, 7, 45}) {
      Tensor a = Tensor::normal(a_type, m, kK), b = Tensor::normal(b_type, kN, kK), out(fp32, m, kN);
      const Matmul product{.a = a.view(), .b = b.view().transposed(), .scale_b = 0.5F, .out = out.view()};
      const Plan planned = plan(product);
      ASSERT_THAT(planned.explain(), testing::StartsWith(std::string(GetParam())));
      planned.run(product);
      for (std::int64_t i = 0; i < m * kN; ++i) {
        double sum = 0, magnitudes = 0;
        for (std::int64_t k = 0; k < kK; ++k) {
          const double term = 0.5 * a[i / kN * kK + k] * b[i % kN * kK + k];
          sum += term, magnitudes += std::abs(term);
        }
        ASSERT_NEAR(out[i], sum, 2e-7 * magnitudes) << planned.explain();
      }
    }
}

TEST_P(Microkernels, ActivateAtFullPrecision) {
  Tensor bias = every_code(bf16), nothing(e4m3, 1, 0), weights(e4m3, 0, bias.shape[1]), out(fp32, 1, bias.shape[1]);
  for (const Activation activation : {Activation::gelu, Activation::gelu_tanh, Activation::silu}) {
    const Matmul product{
        .a = nothing.view(), .b = weights.view(), .bias = bias.view(), .out = out.view(), .activation = activation};
    plan(product).run(product);
    for (int i = 0; i < bias.shape[1]; ++i) {
      const double x = bias[i], inner = activation == Activation::silu ? x : 1.5957691216 * (x + 0.044715 * x * x * x);
      const double wanted =
          activation == Activation::gelu ? x / 2 * std::erfc(-x / std::sqrt(2)) : x / (1 + std::exp(-inner));
      if (std::isfinite(x))
        ASSERT_NEAR(out[i], wanted, 3e-7 * std::abs(x) + 1e-37) << x;
      else
        ASSERT_FALSE(std::isfinite(out[i])) << x;
    }
  }
}

INSTANTIATE_TEST_SUITE_P(Cpu, Microkernels, testing::ValuesIn(kernel_names(kCpu)),
                         [](const auto& info) { return std::string(info.param); });

}  // namespace
}  // namespace gemm8::detail

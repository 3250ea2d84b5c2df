// `Linear`, `Mlp`, `Moe` and their norms against float64, on the CPU and on a GPU.
#include "gemm8/layers.h"

#include <gmock/gmock.h>

#include <algorithm>
#include <cmath>
#include <numeric>
#include <random>

#include "core/formats.h"
#include "memory.h"
#include "plan/inspect.h"
#include "plan/state.h"

namespace gemm8::test {
namespace {

using detail::ceil_div, detail::decode, detail::encode;
using testing::Each, testing::HasSubstr, testing::IsNan, testing::ThrowsMessage;
using Values = std::vector<double>;

constexpr std::int64_t kK = 144, kHidden = 136, kN = 72, kExperts = 3, kChoices = 2;
constexpr float kInputScale = 1.F / 128, kEps = 0.25F;  // an eps that is large enough to show
// Of each row's norm. The input is exact in e4m3, so only the sums and the hidden layer's rounding add error.
constexpr double kSumError = 2e-3, kBf16Error = 5e-3, kE4m3Error = 6e-2;

/// A tensor on the device, and its real values.
template <class Tensor>
struct Drawn {
  Tensor tensor;
  Values values, bias{};
};

/// x @ w^T + bias for one token, with `count` rows of the weight from `first` on.
Values project(const double* x, const Drawn<Weight>& weight, std::int64_t first, std::int64_t count) {
  const std::int64_t k = weight.tensor.data.shape[weight.tensor.data.shape.size() - 1];
  Values out(weight.bias.begin() + first, weight.bias.begin() + first + count);
  for (std::int64_t row = 0; row < count; ++row)
    for (std::int64_t i = 0; i < k; ++i) out[row] += x[i] * weight.values[(first + row) * k + i];
  return out;
}

Values swiglu(Values gate, const Values& up) {
  for (std::size_t i = 0; i < gate.size(); ++i) gate[i] *= up[i] / (1 + std::exp(-gate[i]));
  return gate;
}

void add_to(Values& sums, std::int64_t token, const Values& row, double factor = 1) {
  for (std::size_t i = 0; i < row.size(); ++i) sums[token * row.size() + i] += factor * row[i];
}

/// A token's norm. An empty weight or bias stands for none.
Values normed(const double* x, bool centres, const Values& weight, const Values& bias, double eps) {
  const double mean = centres ? std::accumulate(x, x + kK, 0.0) / kK : 0;
  double squares = 0;
  for (std::int64_t i = 0; i < kK; ++i) squares += (x[i] - mean) * (x[i] - mean);
  Values out(kK);
  for (std::int64_t i = 0; i < kK; ++i)
    out[i] =
        (x[i] - mean) / std::sqrt(squares / kK + eps) * (weight.empty() ? 1 : weight[i]) + (bias.empty() ? 0 : bias[i]);
  return out;
}

struct DrawnNorm {
  Values operator()(const double* x) const {
    return normed(x, std::holds_alternative<LayerNorm>(norm), weight, bias, kEps);
  }

  Norm norm;
  Values weight{}, bias{};
};

class Layers : public testing::TestWithParam<bool> {
 protected:
  void SetUp() override {
    if (device.is_cuda() && !has_gpu()) GTEST_SKIP() << "no GPU";
  }

  float normal() { return std::normal_distribution<float>()(random); }

  /// bf16. Each group's largest value is 448 * kInputScale, so every scaling finds that scale and loses nothing.
  Drawn<View> input(std::int64_t tokens) {
    std::vector<std::uint16_t> bits;
    Values values;
    for (std::int64_t i = 0; i < tokens * kK; ++i) {
      const float stored = i % kK % 128 == 0 ? 448 : decode<DType::e4m3>(encode<DType::e4m3>(100 * normal()));
      values.push_back(stored * kInputScale);
      bits.push_back(encode<DType::bf16>(stored * kInputScale));
    }
    return {memory.upload(bits, DType::bf16, {tokens, kK}), values};
  }

  Drawn<View> floats(const Dims& shape, float size, float mean = 0) {
    std::vector<float> values(std::accumulate(shape.begin(), shape.end(), std::int64_t{1}, std::multiplies()));
    for (float& value : values) value = mean + size * normal();
    return {memory.upload(values, DType::fp32, shape), {values.begin(), values.end()}};
  }

  /// e4m3 with a bias, and a scale for each row or each group.
  Drawn<Weight> weight(const Dims& shape, Scaling scaling) {
    const std::int64_t k = shape[shape.size() - 1], groups = scaling == Scaling::group ? ceil_div(k, 128) : 1;
    const auto scale = floats(scale_shape(shape, scaling), 0.08F), bias = floats({shape.begin(), shape.size() - 1U}, 1);
    std::vector<std::uint8_t> bits;
    Values values;
    for (std::int64_t i = 0; i < std::ssize(bias.values) * k; ++i) {
      bits.push_back(encode<DType::e4m3>(normal()));
      values.push_back(decode<DType::e4m3>(bits.back()) * scale.values[i / k * groups + i % k / 128 % groups]);
    }
    return {{memory.upload(bits, DType::e4m3, shape), scale.tensor, bias.tensor}, values, bias.values};
  }

  /// Each kind, with and without its weight and bias.
  std::vector<DrawnNorm> norms() {
    const auto gain = floats({kK}, 0.3F, 1), shift = floats({kK}, 0.3F);
    return {{RmsNorm{.eps = kEps}},
            {RmsNorm{.weight = gain.tensor, .eps = kEps}, gain.values},
            {LayerNorm{.eps = kEps}},
            {LayerNorm{.bias = shift.tensor, .eps = kEps}, {}, shift.values},
            {LayerNorm{.weight = gain.tensor, .bias = shift.tensor, .eps = kEps}, gain.values, shift.values}};
  }

  MutableView output(std::int64_t tokens) {
    return {memory.poisoned(tokens * kN * 4), DType::fp32, device, {tokens, kN}};
  }

  template <class Layer>
  void expect_result(const Layer& layer, const Values& expected, double tolerance) {
    constexpr std::size_t kGuard = 256;
    const Plan planned = plan(layer);
    SCOPED_TRACE(planned.explain());
    EXPECT_TRUE(output_shape(layer) == layer.out.shape);
    const std::size_t bytes = planned.workspace_bytes();
    auto* workspace = static_cast<std::byte*>(memory.poisoned(bytes + kGuard));
    planned.run(layer, {workspace, bytes});

    EXPECT_THAT(memory.download<std::uint8_t>(workspace + bytes, kGuard), Each(kPoison));
    expect_values(layer.out, expected, tolerance);
  }

  void expect_values(const View& result, const Values& expected, double tolerance) {
    const auto out = memory.download<float>(result.data, expected.size());
    for (std::size_t first = 0; first < out.size(); first += kN) {
      double error = 0, norm = 0;
      for (std::size_t i = first; i < first + kN; ++i) {
        error += (out[i] - expected[i]) * (out[i] - expected[i]);
        norm += expected[i] * expected[i];
      }
      ASSERT_LE(std::sqrt(error), tolerance * std::sqrt(norm)) << "token " << first / kN;
    }
  }

  /// Runs the layer with each way to scale its hidden layer.
  template <class Layer>
  void expect_with_each_scaling(Layer layer, const Values& expected) {
    using enum InputScaling;
    for (const InputScaling scaling : {none, automatic, tensor, row, group}) {
      layer.input_scaling = scaling;
      layer.out = output(layer.x.shape[0]);
      expect_result(layer, expected, scaling == none ? kBf16Error : kE4m3Error);
    }
    layer.input_scale = kInputScale;
    layer.hidden_scale = 0.25F;
    layer.out = output(layer.x.shape[0]);
    expect_result(layer, expected, kE4m3Error);
  }

  Device device = GetParam() ? Device::cuda() : Device::cpu();
  Memory memory{device};
  std::mt19937 random{1};
};

INSTANTIATE_TEST_SUITE_P(On, Layers, testing::Bool(), [](const auto& test) { return test.param ? "Gpu" : "Cpu"; });

constexpr std::pair<std::int64_t, Scaling> kCases[]{{1, Scaling::group}, {5, Scaling::row}, {133, Scaling::group}};

TEST_P(Layers, LinearMatchesFloat64) {
  for (const auto& [tokens, weight_scaling] : kCases) {
    const auto x = input(tokens), residual = floats({tokens, kN}, 1);
    const auto gate = weight({kN, kK}, weight_scaling), up = weight({kN, kK}, weight_scaling);
    Values plain = residual.values, gated = residual.values;
    for (std::int64_t token = 0; token < tokens; ++token) {
      const Values first = project(&x.values[token * kK], gate, 0, kN);
      add_to(plain, token, first);
      add_to(gated, token, swiglu(first, project(&x.values[token * kK], up, 0, kN)));
    }
    using enum InputScaling;
    for (const InputScaling scaling : {automatic, none, tensor, row, group, block}) {
      Linear layer{.x = x.tensor,
                   .weight = gate.tensor,
                   .out = output(tokens),
                   .input_scaling = scaling,
                   .residual = residual.tensor};
      expect_result(layer, plain, kSumError);
      layer.second_weight = up.tensor;
      layer.activation = Activation::swiglu;
      layer.out = output(tokens);
      expect_result(layer, gated, kSumError);
    }
  }
}

TEST_P(Layers, TheGateIsClampedAsTheLayerSays) {
  constexpr GateClamp kClamp{.limit = 0.5F, .alpha = 1.702F, .up_offset = 1};
  const auto x = input(5);
  const auto w = weight({2 * kN, kK}, Scaling::row);
  Values expected;
  for (std::int64_t token = 0; token < 5; ++token) {
    const Values both = project(&x.values[token * kK], w, 0, 2 * kN);
    for (std::int64_t i = 0; i < kN; ++i) {
      const double gate = std::min<double>(both[i], kClamp.limit);
      const double up = std::clamp<double>(both[kN + i], -kClamp.limit, kClamp.limit) + kClamp.up_offset;
      expected.push_back(gate / (1 + std::exp(-kClamp.alpha * gate)) * up);
    }
  }
  expect_result(Linear{.x = x.tensor,
                       .weight = w.tensor,
                       .out = output(5),
                       .activation = Activation::clamped_swiglu,
                       .clamp = kClamp},
                expected, kBf16Error);
}

TEST_P(Layers, MlpMatchesFloat64) {
  for (const auto& [tokens, scaling] : kCases) {
    const auto x = input(tokens), residual = floats({tokens, kN}, 1);
    const auto up = weight({2 * kHidden, kK}, scaling), down = weight({kN, kHidden}, scaling);
    Values expected = residual.values;
    for (std::int64_t token = 0; token < tokens; ++token) {
      const double* row = &x.values[token * kK];
      const Values hidden = swiglu(project(row, up, 0, kHidden), project(row, up, kHidden, kHidden));
      add_to(expected, token, project(hidden.data(), down, 0, kN));
    }
    expect_with_each_scaling(Mlp{.x = x.tensor, .up = up.tensor, .down = down.tensor, .residual = residual.tensor},
                             expected);
  }
}

TEST_P(Layers, NormsMatchFloat64) {
  for (const auto& [tokens, scaling] : kCases) {
    const auto x = input(tokens), residual = floats({tokens, kN}, 1);
    const auto w = weight({kN, kK}, scaling), up = weight({2 * kHidden, kK}, scaling),
               down = weight({kN, kHidden}, scaling);
    for (const DrawnNorm& norm : norms()) {
      Values of_linear = residual.values, of_mlp = residual.values;
      for (std::int64_t token = 0; token < tokens; ++token) {
        const Values row = norm(&x.values[token * kK]);
        const Values hidden = swiglu(project(row.data(), up, 0, kHidden), project(row.data(), up, kHidden, kHidden));
        add_to(of_linear, token, project(row.data(), w, 0, kN));
        add_to(of_mlp, token, project(hidden.data(), down, 0, kN));
      }
      Linear linear{.x = x.tensor, .weight = w.tensor, .residual = residual.tensor, .norm = norm.norm};
      using enum InputScaling;
      for (const InputScaling each : {none, automatic, tensor, row, group, block}) {
        linear.input_scaling = each;
        linear.out = output(tokens);
        expect_result(linear, of_linear, each == none ? kBf16Error : kE4m3Error);
      }
      expect_result(Mlp{.x = x.tensor,
                        .up = up.tensor,
                        .down = down.tensor,
                        .out = output(tokens),
                        .input_scaling = none,
                        .residual = residual.tensor,
                        .norm = norm.norm},
                    of_mlp, 2 * kBf16Error);  // It rounds to bf16 twice.
    }
  }
}

TEST_P(Layers, QuantizeAppliesALayerNormToValuesFarFromZero) {
  constexpr std::int64_t kTokens = 5;
  const auto gain = floats({kK}, 0.3F, 1), shift = floats({kK}, 0.3F), x = floats({kTokens, kK}, 1, 1000);
  for (const bool has_residual : {false, true}) {
    const auto residual = floats({kTokens, kK}, 1);
    const MutableView stream(const_cast<void*>(residual.tensor.data), DType::fp32, device, {kTokens, kK});
    const Quantize quantization{
        .x = x.tensor,
        .out = {memory.poisoned(kTokens * kK), DType::int8, device, {kTokens, kK}},
        .scale = MutableView(memory.poisoned(kTokens * 4), DType::fp32, device, {kTokens, 1}),
        .layer_norm = LayerNorm{gain.tensor, shift.tensor, kEps, has_residual ? std::optional(stream) : std::nullopt}};
    const Plan planned = plan(quantization);
    planned.run(quantization, {memory.poisoned(planned.workspace_bytes() + 1), planned.workspace_bytes()});

    const auto stored = memory.download<std::int8_t>(quantization.out.data, kTokens * kK);
    const auto scales = memory.download<float>(quantization.scale->data, kTokens);
    Values sums = x.values;
    if (has_residual) {
      for (std::size_t i = 0; i < sums.size(); ++i) sums[i] = static_cast<float>(sums[i] + residual.values[i]);
      EXPECT_THAT(memory.download<float>(stream.data, sums.size()), testing::ElementsAreArray(sums));
    }
    for (std::int64_t token = 0; token < kTokens; ++token) {
      const Values expected = normed(&sums[token * kK], true, gain.values, shift.values, kEps);
      const double amax = std::abs(std::ranges::max(expected, {}, [](double value) { return std::abs(value); }));
      ASSERT_NEAR(scales[token], amax / 127, 1e-5 * scales[token]);
      for (std::int64_t i = 0; i < kK; ++i) ASSERT_NEAR(stored[token * kK + i], expected[i] / scales[token], 0.502);
    }
  }
}

TEST_P(Layers, QuantizeTakesOnlyOneNorm) {
  const Quantize both{.x = input(4).tensor,
                      .out = {memory.poisoned(4 * kK), DType::e4m3, device, {4, kK}},
                      .static_scale = kInputScale,
                      .norm = RmsNorm(),
                      .layer_norm = LayerNorm()};
  EXPECT_THAT([&] { plan(both); }, ThrowsMessage<Error>(HasSubstr("norm and layer_norm are both set")));
}

TEST_P(Layers, AFaultInTheNormIsRefusedBeforeAnythingRuns) {
  const View vector = floats({kK}, 1).tensor;
  const Linear good{.x = input(4).tensor,
                    .weight = weight({kN, kK}, Scaling::row).tensor,
                    .out = output(4),
                    .norm = LayerNorm{vector, vector}};
  const Plan planned = plan(good);
  EXPECT_THAT(planned.explain(), HasSubstr("layer_norm and quantize"));
  const Workspace workspace{memory.poisoned(planned.workspace_bytes()), planned.workspace_bytes()};

  const auto expect_refusal = [&](const char* words, auto spoil) {
    Linear layer = good;
    spoil(layer, std::get<LayerNorm>(layer.norm));
    EXPECT_THAT([&] { planned.run(layer, workspace); }, ThrowsMessage<Error>(HasSubstr(words)));
    EXPECT_THAT(memory.download<std::uint8_t>(workspace.data, workspace.bytes), Each(kPoison));
    EXPECT_THAT(memory.download<float>(good.out.data, 4 * kN), Each(IsNan()));
  };
  expect_refusal("norm.weight has shape [143]", [](auto&, LayerNorm& norm) { --norm.weight.shape[0]; });
  expect_refusal("norm.bias has dtype int8", [](auto&, LayerNorm& norm) { norm.bias->dtype = DType::int8; });
  expect_refusal("norm.eps is -1", [](auto&, LayerNorm& norm) { norm.eps = -1; });
  expect_refusal("norm.residual is set", [](Linear& layer, LayerNorm& norm) { norm.residual = layer.out; });
  expect_refusal("norm.weight has a null", [](auto&, LayerNorm& norm) { norm.weight.data = nullptr; });
  expect_refusal("out overlaps norm.bias", [](Linear& layer, LayerNorm& norm) { norm.bias->data = layer.out.data; });
  expect_refusal("the workspace overlaps norm.weight",
                 [&](auto&, LayerNorm& norm) { norm.weight.data = workspace.data; });
  expect_refusal("x is already quantised", [](Linear& layer, auto&) { layer.x.dtype = DType::e4m3; });
  expect_refusal("this plan was made for other", [](auto&, LayerNorm& norm) { norm.bias.reset(); });
  expect_refusal("this plan was made for other", [](auto&, LayerNorm& norm) { norm.eps *= 2; });
  expect_refusal("this plan was made for other", [](Linear& layer, auto&) { layer.norm = {}; });
}

TEST_P(Layers, MoeMatchesFloat64) {
  for (const auto& [tokens, scaling] : kCases) {
    const auto x = input(tokens), residual = floats({tokens, kN}, 0.1F), weights = floats({tokens, kChoices}, 1);
    const auto gate = weight({kExperts, kHidden, kK}, scaling), up = weight({kExperts, kHidden, kK}, scaling),
               down = weight({kExperts, kN, kHidden}, scaling);
    std::vector<int> ids;
    Values expected = residual.values;
    for (std::int64_t choice = 0; choice < tokens * kChoices; ++choice) {
      const int expert = ids.emplace_back((choice + choice / 5) % (kExperts + 1));
      if (expert == kExperts) continue;  // which names no expert
      const double* row = &x.values[choice / kChoices * kK];
      const Values hidden =
          swiglu(project(row, gate, expert * kHidden, kHidden), project(row, up, expert * kHidden, kHidden));
      add_to(expected, choice / kChoices, project(hidden.data(), down, expert * kN, kN), weights.values[choice]);
    }
    expect_with_each_scaling(Moe{.x = x.tensor,
                                 .up = gate.tensor,
                                 .second_up = up.tensor,
                                 .down = down.tensor,
                                 .expert_ids = memory.upload(ids, DType::int32, {tokens, kChoices}),
                                 .expert_weights = weights.tensor,
                                 .residual = residual.tensor},
                             expected);
  }
}

TEST_P(Layers, AFaultInTheLastStepIsRefusedBeforeTheFirstRuns) {
  const Mlp good{.x = input(4).tensor,
                 .up = weight({2 * kHidden, kK}, Scaling::row).tensor,
                 .down = weight({kN, kHidden}, Scaling::row).tensor,
                 .out = output(4)};
  const Plan planned = plan(good);
  EXPECT_THAT(planned.explain(), testing::ContainsRegex("^quantize.*N 136, K 144.*quantize.*N 72, K 136.*workspace"));
  const std::size_t bytes = planned.workspace_bytes();
  const Workspace whole{memory.poisoned(bytes), bytes};

  const auto expect_refusal = [&](const char* words, auto spoil) {
    Mlp layer = good;
    Workspace workspace = whole;
    spoil(layer, workspace);
    EXPECT_THAT([&] { planned.run(layer, workspace); }, ThrowsMessage<Error>(HasSubstr(words)));
    EXPECT_THAT(memory.download<std::uint8_t>(whole.data, bytes), Each(kPoison));
    EXPECT_THAT(memory.download<float>(good.out.data, 4 * kN), Each(IsNan()));
  };
  expect_refusal("this plan was made for other", [](Mlp& layer, auto&) { layer.down.bias.reset(); });
  expect_refusal("down.scale has a null", [](Mlp& layer, auto&) { layer.down.scale.grid->data = nullptr; });
  expect_refusal("the workspace overlaps down_bias",
                 [](Mlp& layer, Workspace& workspace) { layer.down.bias->data = workspace.data; });
  expect_refusal("out overlaps x", [](Mlp& layer, auto&) { layer.x.data = layer.out.data; });
  expect_refusal("but the plan needs", [](auto&, Workspace& workspace) { --workspace.bytes; });
  expect_refusal("the workspace has a null", [](auto&, Workspace& workspace) { workspace.data = nullptr; });
  expect_refusal("its enum does not name", [](Mlp& layer, auto&) { layer.input_scaling = InputScaling{99}; });
  expect_refusal("its enum does not name", [](Mlp& layer, auto&) { layer.activation = Activation{99}; });
}

TEST_P(Layers, TheOutputMayBeTheResidual) {
  const auto x = input(5), residual = floats({5, kN}, 1);
  const auto w = weight({kN, kK}, Scaling::row);
  Values expected = residual.values;
  for (std::int64_t token = 0; token < 5; ++token) add_to(expected, token, project(&x.values[token * kK], w, 0, kN));
  const MutableView out(const_cast<void*>(residual.tensor.data), DType::fp32, device, {5, kN});
  expect_result(Linear{.x = x.tensor, .weight = w.tensor, .out = out, .residual = out}, expected, kSumError);
}

TEST_P(Layers, APlanIsRememberedUntilTheChoiceOfKernelsMayChange) {
  const Linear layer{.x = input(5).tensor, .weight = weight({kN, kK}, Scaling::row).tensor, .out = output(5)};
  const Plan first = plan(layer);
  EXPECT_EQ(&detail::PlanState::of(plan(layer)), &detail::PlanState::of(first));
  detail::restrict_kernels("");
  EXPECT_NE(&detail::PlanState::of(plan(layer)), &detail::PlanState::of(first));
}

TEST_P(Layers, APlanRunsOnOtherTensorsAndWithOtherNumbersForScales) {
  Linear layer{.x = input(5).tensor, .weight = weight({kN, kK}, Scaling::row).tensor, .out = output(5)};
  const Plan planned = plan(layer);
  const Workspace workspace{memory.poisoned(planned.workspace_bytes()), planned.workspace_bytes()};
  for (const float out_scale : {1.F, 4.F}) {
    const auto x = input(5);
    const auto w = weight({kN, kK}, Scaling::row);
    layer = {.x = x.tensor, .weight = w.tensor, .out = output(5), .out_scale = out_scale};
    planned.run(layer, workspace);
    Values expected(5 * kN);
    for (std::int64_t token = 0; token < 5; ++token)
      add_to(expected, token, project(&x.values[token * kK], w, 0, kN), 1 / out_scale);
    expect_values(layer.out, expected, kSumError);
  }
}

}  // namespace
}  // namespace gemm8::test

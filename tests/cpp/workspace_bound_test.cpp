// `max_workspace_bytes` against the plan of every token count, on devices that need not be there.
#include <gmock/gmock.h>

#include <random>

#include "layers/chain.h"
#include "plan/kernel.h"

namespace gemm8::detail::layers {
namespace {

/// The layouts of one random layer, for any number of tokens.
struct Layouts {
  Layouts(Device device, unsigned seed) : device(device), random(seed) {}

  template <class T>
  T any_of(std::initializer_list<T> choices) {
    return choices.begin()[random() % choices.size()];
  }
  View view(DType dtype, const Dims& shape) const { return {nullptr, dtype, device, shape}; }
  MutableView out(std::int64_t tokens, std::int64_t width) const {
    return {nullptr, DType::bf16, device, {tokens, width}};
  }
  /// With the same strides for any number of tokens.
  View rows(std::int64_t tokens, std::int64_t width) const {
    return {nullptr, DType::bf16, device, {tokens, width}, by_columns ? Dims{1, 1 << 20} : Dims{width, 1}};
  }
  Weight weight(const Dims& shape) const {
    return {view(weight_type, shape),
            weight_type == DType::bf16 ? Scale() : Scale(view(scale_type, scale_shape(shape, weight_scaling)))};
  }
  Norm norm() const {
    const View vector = view(scale_type, {k});
    return std::array<Norm, 4>{Norm(), RmsNorm{vector}, LayerNorm{vector, vector}, LayerNorm()}[norm_kind];
  }

  template <class Layer>
  Layer completed(Layer layer, std::int64_t tokens) const {
    layer.x = rows(tokens, k);
    layer.out = out(tokens, n);
    layer.residual = rows(tokens, n);
    layer.input_scaling = input_scaling;
    layer.batch_invariant = batch_invariant && input_scaling != InputScaling::tensor;
    return layer;
  }
  Linear linear(std::int64_t tokens) const {
    return completed(Linear{.weight = weight({n, k}), .norm = norm()}, tokens);
  }
  Mlp mlp(std::int64_t tokens) const {
    return completed(Mlp{.up = weight({2 * hidden, k}), .down = weight({n, hidden}), .norm = norm()}, tokens);
  }
  Moe moe(std::int64_t tokens) const {
    return completed(Moe{.up = weight({experts, 2 * hidden, k}),
                         .down = weight({experts, n, hidden}),
                         .expert_ids = view(DType::int64, {tokens, 3}),
                         .expert_weights = view(DType::fp32, {tokens, 3})},
                     tokens);
  }

  Device device;
  std::mt19937 random;
  std::int64_t k = any_of({128, 1000, 4096}), hidden = any_of({72, 1408, 14336}), n = any_of({24, 1001, 4096}),
               experts = any_of({1, 8, 128});
  DType weight_type = any_of({DType::e4m3, DType::e4m3, DType::e4m3, DType::int8, DType::bf16}),
        scale_type = any_of({DType::fp32, DType::fp32, DType::bf16});
  Scaling weight_scaling = any_of({Scaling::tensor, Scaling::row, Scaling::block, Scaling::block});
  InputScaling input_scaling = any_of({InputScaling::automatic, InputScaling::automatic, InputScaling::group,
                                       InputScaling::tensor, InputScaling::none});
  bool by_columns = any_of({false, false, true}), batch_invariant = any_of({false, false, true});
  int norm_kind = any_of({0, 0, 1, 2, 3});
};

/// Calls `check(layer_of, most_tokens)` for random layers of each kind.
template <class Check>
void for_random_layers(Device device, Check check) {
  for (unsigned seed = 0; seed < 24 && !testing::Test::HasFailure(); ++seed) {
    Layouts layouts(device, seed);
    const std::int64_t most = layouts.any_of({1, 17, 130, 300});
    SCOPED_TRACE(testing::Message() << "seed " << seed);
    check([&](std::int64_t tokens) { return layouts.linear(tokens); }, most);
    check([&](std::int64_t tokens) { return layouts.mlp(tokens); }, most);
    check([&](std::int64_t tokens) { return layouts.moe(tokens); }, most);
  }
}

TEST(WorkspaceBound, HoldsForEveryTokenCountOnTheCpu) {
  for_random_layers(Device::cpu(), [](const auto& layer_of, std::int64_t most) {
    const std::size_t bound = gemm8::max_workspace_bytes(layer_of(most));
    for (std::int64_t tokens = 0; tokens <= most; ++tokens)
      ASSERT_LE(plan(layer_of(tokens)).workspace_bytes(), bound) << tokens << " tokens";
    // At worst it adds a hidden layer in fp32 to one in 8 bits.
    EXPECT_LE(bound, 5 * plan(layer_of(most)).workspace_bytes());
  });
}

TEST(WorkspaceBound, NeedsOneAxisOfTokens) {
  Linear layer = Layouts(Device::cpu(), 0).linear(4);
  layer.x = {nullptr, DType::bf16, Device::cpu(), {2, 2, layer.x.shape[1]}};
  EXPECT_THAT([&] { gemm8::max_workspace_bytes(layer); }, testing::ThrowsMessage<Error>(testing::HasSubstr("[T, K]")));
}

#ifdef GEMM8_TESTS_HAVE_CUDA
TEST(WorkspaceBound, HoldsForEveryTokenCountOnAGpu) {
  for (const DeviceInfo& device : {DeviceInfo{Device::cuda(), "H100", 90, 132}, {Device::cuda(), "A100", 80, 108}})
    for_random_layers(device.device, [&](const auto& layer_of, std::int64_t most) {
      const std::size_t bound = max_workspace_bytes(chain_of(layer_of(most)), device);
      for (std::int64_t tokens = 0; tokens <= most; ++tokens) {
        const Chain chain = chain_of(layer_of(tokens));
        for (const Step& step : chain.steps())
          ASSERT_LE(chain.temporaries_bytes() + scratch_bytes(step, device), bound) << tokens << " on " << device.name;
      }
    });
}
#endif

}  // namespace
}  // namespace gemm8::detail::layers

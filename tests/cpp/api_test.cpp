// What only C++ callers meet: plans that outlive their tensors, workspaces and raw views.
#include <gmock/gmock.h>

#include <cmath>
#include <vector>

#include "gemm8/gemm8.h"

namespace gemm8 {
namespace {

using testing::Each;
using testing::HasSubstr;
using testing::IsNan;
using testing::ThrowsMessage;

constexpr Device kCpu = Device::cpu();
constexpr std::uint8_t kOne = 0x38, kTwo = 0x40;  // in e4m3
constexpr std::int64_t kM = 3, kN = 5, kK = 32;

class Api : public testing::Test {
 protected:
  template <class Call>
  void expect_refusal(Call call, const char* words) {
    EXPECT_THAT(call, ThrowsMessage<Error>(HasSubstr(words)));
    EXPECT_THAT(out, Each(IsNan()));
  }

  std::vector<std::uint8_t> a = std::vector(kM * kK, kOne), b = std::vector(kN * kK, kOne);
  std::vector<float> out = std::vector(kM * kN, NAN);
  Matmul product{.a = {a.data(), DType::e4m3, kCpu, {kM, kK}},
                 .b = View(b.data(), DType::e4m3, kCpu, {kN, kK}).transposed(),
                 .out = {out.data(), DType::fp32, kCpu, {kM, kN}}};
};

TEST_F(Api, APlanRunsOnOtherTensorsAndNumbersOfItsLayout) {
  Matmul without_memory = product;
  without_memory.a.data = without_memory.b.data = without_memory.out.data = nullptr;
  const Plan planned = plan(without_memory);
  expect_refusal([&] { planned.run(without_memory); }, "null data pointer");

  const std::vector twos(kM * kK, kTwo);
  product.a.data = twos.data();
  product.scale_b = 3.F;
  planned.run(product);
  EXPECT_THAT(out, Each(6.F * kK));
}

TEST_F(Api, APlanRefusesAnotherLayoutOrOperation) {
  const Plan planned = plan(product);
  product.activation = Activation::relu;
  expect_refusal([&] { planned.run(product); }, "this plan was made for other");
  expect_refusal([&] { planned.run(Dequantize{.data = product.a, .out = {out.data(), DType::fp32, kCpu, {kM, kK}}}); },
                 "this plan was made for other");
}

TEST_F(Api, TheWorkspaceIsCheckedBeforeAnythingIsWritten) {
  const std::uint16_t bf16_two = 0x4000;
  product.scale_a = View(&bf16_two, DType::bf16, kCpu, {1});
  const Plan planned = plan(product);
  EXPECT_THAT(planned.explain(), HasSubstr("widen scale_a"));
  const std::size_t bytes = planned.workspace_bytes();
  ASSERT_GT(bytes, 0);
  std::vector<std::byte> workspace(bytes + 1);

  expect_refusal([&] { planned.run(product, {workspace.data(), bytes - 1}); }, "but the plan needs");
  expect_refusal([&] { planned.run(product, {workspace.data() + 1, bytes}); }, "multiple of 16");
  expect_refusal([&] { planned.run(product, {nullptr, bytes}); }, "null data pointer");
  expect_refusal([&] { planned.run(product, {out.data(), bytes}); }, "the workspace overlaps out");
  planned.run(product, {workspace.data(), bytes});
  EXPECT_THAT(out, Each(2.F * kK));
}

TEST_F(Api, AnEmptySumIsZeroWhateverItsScales) {
  const std::vector<float> infinities(kN, INFINITY), threes(kN, 3);
  const View bias(threes.data(), DType::fp32, kCpu, {kN});
  product.a.shape[1] = product.b.shape[0] = 0;
  product.scale_a = View(infinities.data(), DType::fp32, kCpu, {kN, 1});
  expect_refusal([&] { plan(product); }, "scale_a has shape");

  product.scale_a = NAN;
  product.scale_b = View(infinities.data(), DType::fp32, kCpu, {1, kN});
  product.bias = bias;
  plan(product).run(product);
  EXPECT_THAT(out, Each(3.F));

  product.activation = Activation::swiglu;
  product.up = UpProjection{.b = product.b, .scale_b = product.scale_b, .bias = bias};
  plan(product).run(product);
  EXPECT_THAT(out, Each(testing::FloatNear(9 / (1 + std::exp(-3.F)), 1e-4F)));
}

TEST_F(Api, MalformedViewsAreRefused) {
  const auto with = [&](auto change) {
    return [this, change] {
      Matmul changed = product;
      change(changed);
      plan(changed).run(changed);
    };
  };
  expect_refusal(with([](Matmul& call) { call.a.strides = {1}; }), "one stride for each axis");
  expect_refusal(with([](Matmul& call) { call.a.strides = {-kK, 1}; }), "negative");
  expect_refusal(with([](Matmul& call) { call.a.shape[0] = std::int64_t{1} << 31; }), "2^31");
  expect_refusal(with([](Matmul& call) { call.out.strides = {1, 1}; }), "overlap one another");
  expect_refusal(with([](Matmul& call) { call.b.device = Device::cuda(); }), "b is on cuda:0, but a is on cpu");
  expect_refusal(with([](Matmul& call) { call.out.data = static_cast<const char*>(call.out.data) + 1; }),
                 "not a multiple of 4 bytes");
  expect_refusal([] { return Dims{1, 1, 1, 1, 1, 1, 1, 1, 1}; }, "more than 8 axes");
}

TEST(Shapes, FollowMatmulAndTheScaling) {
  const Matmul product{.a = {nullptr, DType::e4m3, kCpu, {4, 1, 3, 32}},
                       .b = {nullptr, DType::e4m3, kCpu, {2, 32, 10}},
                       .activation = Activation::swiglu};
  EXPECT_TRUE(output_shape(product) == Dims({4, 2, 3, 5}));
  EXPECT_TRUE(scale_shape({2, 130, 300}, Scaling::tensor) == Dims({1, 1, 1}));
  EXPECT_TRUE(scale_shape({2, 130, 300}, Scaling::group) == Dims({2, 130, 3}));
  EXPECT_TRUE(scale_shape({2, 130, 300}, Scaling::block) == Dims({2, 2, 3}));
}

}  // namespace
}  // namespace gemm8

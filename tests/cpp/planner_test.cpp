// The planner and the tile schedule, for GPUs that need not be there.
#include <gmock/gmock.h>

#include <algorithm>
#include <cstdio>
#include <functional>
#include <random>
#include <set>

#include "core/describe.h"
#include "core/text.h"
#include "cuda/hopper/schedule.h"
#include "layers/chain.h"
#include "plan/choose.h"

namespace gemm8::detail {
namespace {

using testing::SizeIs;
using testing::StartsWith;

const DeviceInfo kH100{Device::cuda(), "H100", 90, 132};

Problem problem_of(std::int64_t m, std::int64_t n, std::int64_t k, DType a = DType::e4m3, DType b = DType::e4m3) {
  const Device device = Device::cuda();
  return describe(Matmul{.a = {nullptr, a, device, {m, k}},
                         .b = View(nullptr, b, device, {n, k}).transposed(),
                         .out = {nullptr, DType::bf16, device, {m, n}}});
}

std::string kernel_for(const Problem& problem, const DeviceInfo& device = kH100) {
  return std::string(choose(problem, device).config.kernel);
}

/// Calls `check(problem, device)` for each pair of narrow types in each round, until one fails.
template <class Check>
void for_random_problems(int rounds, Check check) {
  using enum DType;
  const std::pair<DType, DType> pairs[]{{e4m3, e4m3}, {e4m3, e5m2}, {e5m2, e4m3}, {e5m2, e5m2}, {int8, int8},
                                        {bf16, bf16}, {fp16, fp16}, {bf16, e4m3}, {bf16, e5m2}, {bf16, int8},
                                        {fp16, e4m3}, {fp16, e5m2}, {fp16, int8}};
  std::mt19937 random(1);
  const auto size = [&](int bits) { return static_cast<std::int64_t>(1 + random() % (2U << random() % bits)); };
  for (int round = 0; round < rounds; ++round)
    for (const auto& [a, b] : pairs) {
      Problem problem = problem_of(size(20), size(20), 16 * size(12), a, b);
      if (round % 2) problem.scale_a.col_stride = 1;
      if (round % 3 == 0) problem.activation = {.curve = Curve::swish, .gated = true};
      if (round % 5 == 0 && !is_fp8(a)) problem.accumulate = Accumulate::exact;
      if (round % 5 == 1) problem.accumulate = Accumulate::fast;
      SCOPED_TRACE(text("round ", round, ": ", problem.m, " x ", problem.n, " x ", problem.k, ", ", name_of(a), " x ",
                        name_of(b)));
      check(problem, DeviceInfo{Device::cuda(), "Hopper", 90, round % 7 ? 132 : 16});
      if (testing::Test::HasFailure()) return;
    }
}

TEST(Planner, PicksAFamilyByTheNumberOfTokens) {
  EXPECT_THAT(kernel_for(problem_of(1, 1024, 8192)), StartsWith("skinny"));
  EXPECT_THAT(kernel_for(problem_of(4096, 4096, 4096)), StartsWith("wide"));
  EXPECT_THAT(kernel_for(problem_of(520, 4096, 8192)), StartsWith("turned"));
  EXPECT_GT(choose(problem_of(16, 256, 16384), kH100).config.splits, 1);
}

TEST(Planner, ChoosesAlikeWithAndWithoutConstantWeights) {
  for_random_problems(40, [](Problem problem, const DeviceInfo& device) {
    const Config without = choose(problem, device).config;
    problem.constant_b = true;
    Config with = choose(problem, device).config;
    ASSERT_GE(with.stages, without.stages);
    with.stages = without.stages;
    ASSERT_EQ(with, without);
  });
}

TEST(Planner, StreamsFewQuantizedTokensOnlyInAChain) {
  for (const auto& [n, k] : {std::pair(6144, 4096), {3584, 18944}, {900, 1036}}) {
    Problem problem = problem_of(1, n, k);
    EXPECT_NE(kernel_for(problem), "stream");
    problem.chained = true;
    EXPECT_EQ(kernel_for(problem), "stream");
    EXPECT_EQ(choose(problem, kH100).config.blocks, std::min(132, ceil_div(n, choose(problem, kH100).config.tile_n)));
    problem.m = 32;
    EXPECT_THAT(kernel_for(problem), StartsWith("skinny"));
    problem.m = 1, problem.batch_invariant = true;
    EXPECT_NE(kernel_for(problem), "stream");
  }
}

TEST(Planner, StreamsOneSixteenBitTokenOutsideAChainToo) {
  EXPECT_EQ(kernel_for(problem_of(1, 4096, 2048, DType::bf16, DType::int8)), "stream");
  EXPECT_THAT(kernel_for(problem_of(8, 3072, 4096, DType::bf16, DType::int8)), StartsWith("skinny"));
}

TEST(Planner, LetsTheStreamingKernelDoALayersCast) {
  const Device gpu = Device::cuda();
  const auto absorbs = [&](DType x, DType norm_weight, Scaling scaling) {
    const Linear layer{.x = {nullptr, x, gpu, {2, 4096}},
                       .weight = {{nullptr, DType::e4m3, gpu, {6144, 4096}}},
                       .out = {nullptr, DType::bf16, gpu, {2, 6144}},
                       .input_scaling = scaling == Scaling::row ? InputScaling::row : InputScaling::group,
                       .norm = RmsNorm{{nullptr, norm_weight, gpu, {4096}}}};
    const layers::Chain chain = layers::chain_of(layer);
    const Problem problem = describe(std::get<Matmul>(chain.steps()[1].operation));
    const Config config = choose(problem, kH100).config;
    const auto& kernel = *std::ranges::find(kernel_table(), config.kernel, &Kernel::name);
    return kernel->absorbs(describe(std::get<Quantize>(chain.steps()[0].operation)), problem, config);
  };
  EXPECT_TRUE(absorbs(DType::bf16, DType::bf16, Scaling::row));
  EXPECT_TRUE(absorbs(DType::fp16, DType::fp16, Scaling::group));
  EXPECT_FALSE(absorbs(DType::fp32, DType::fp32, Scaling::row));
  EXPECT_FALSE(absorbs(DType::bf16, DType::fp32, Scaling::row));
}

TEST(Planner, WalksNoLongWeightInTilesOfSixteenRows) {
  Problem problem = problem_of(1, 14336, 4096);
  problem.activation = {.curve = Curve::swish, .gated = true};
  EXPECT_GE(choose(problem, kH100).config.tile_n, 32);
}

TEST(Planner, LeavesSharedMemoryForThreeBlocksWhereClustersDoNotFitInTwos) {
  // 64 clusters of four are fewer than two blocks for each multiprocessor, but the GPCs hold only 60 in that way.
  constexpr int kStageBytes = (64 + 2 * 16) * 128, kThirdOfSharedBytes = 74 * 1024;
  Problem problem = problem_of(16, 4096, 14336, DType::bf16);
  problem.constant_b = true;
  const auto plans = candidates(problem, kH100);
  const auto plan = std::ranges::find_if(plans, [](const Candidate& each) {
    return each.config.kernel == "skinny_bf16_e4m3_16x64_chained" && each.config.blocks == 256 &&
           each.config.splits == 4;
  });
  ASSERT_NE(plan, plans.end());
  EXPECT_LE(plan->config.stages * kStageBytes, kThirdOfSharedBytes);
}

TEST(Planner, SplitsKOnlyAmongClustersThatTheGpcsHoldAtOnce) {
  // A block with 128 rows fills its multiprocessor, and an H100 then holds 15 clusters of six.
  const auto splits_six_ways = [](std::int64_t tiles) {
    return std::ranges::any_of(
        candidates(problem_of(114, 128 * tiles, 9216, DType::bf16), kH100), [](const auto& plan) {
          return plan.config.kernel == "skinny_bf16_e4m3_128x128_chained" && plan.config.splits == 6;
        });
  };
  EXPECT_TRUE(splits_six_ways(15));
  EXPECT_FALSE(splits_six_ways(16));
}

TEST(Planner, GivesFewTokensNoTallTurnedTile) {
  for (const int m : {1, 16, 64})
    for (const auto& [n, k] : {std::pair(6144, 4096), {28672, 4096}, {7168, 8192}, {8192, 3584}}) {
      const Config config = choose(problem_of(m, n, k), kH100).config;
      EXPECT_FALSE(config.kernel.starts_with("turned") && config.tile_n > 64) << to_string(config);
    }
}

TEST(Planner, QuantizesASmallOutputByGroupsInTheSameLaunch) {
  for (const bool gated : {false, true})
    for (const int m : {3, 29, 150}) {
      Problem problem = problem_of(m, 300, 528);
      problem.out.dtype = DType::e4m3;
      problem.out_group_scales.present = true;
      if (gated) problem.activation = {.curve = Curve::swish, .gated = true}, problem.weights[1] = problem.weights[0];
      const Config config = choose(problem, kH100).config;
      const auto& kernel = *std::ranges::find(kernel_table(), config.kernel, &Kernel::name);
      EXPECT_TRUE(kernel->writes_group_scales(problem, config)) << to_string(config);
    }
}

TEST(Planner, LeavesRoomInATileForAnExpertThatIsChosenOften) {
  const Device device = Device::cuda();
  const auto kernel_at = [&](std::int64_t usual_rows) {
    return kernel_for(describe(Matmul{.a = {nullptr, DType::e4m3, device, {128 * usual_rows, 2048}},
                                      .b = View(nullptr, DType::e4m3, device, {128, 1536, 2048}).transposed(),
                                      .out = {nullptr, DType::bf16, device, {128 * usual_rows, 1536}},
                                      .offsets = View(nullptr, DType::int32, device, {128})}));
  };
  EXPECT_THAT(kernel_at(1), StartsWith("skinny_e4m3_8x"));
  EXPECT_THAT(kernel_at(6), StartsWith("skinny_e4m3_16x"));
}

TEST(Planner, CountsTheOutputsWork) {
  const auto estimate = [](const Problem& problem) {
    return std::ranges::min(candidates(problem, kH100), {}, &Candidate::microseconds).microseconds;
  };
  const Problem plain = problem_of(4096, 4096, 1024);
  Problem activated = plain, added = plain;
  activated.activation = {Curve::gelu};
  added.addend = plain.out;
  EXPECT_GT(estimate(activated), estimate(plain));
  EXPECT_GT(estimate(added), estimate(plain));
}

bool offers_everything(const Problem&) { return true; }

const DeviceInfo kA100{Device::cuda(), "A100", 80, 108, 163 * 1024, offers_everything},
    kL40s{Device::cuda(), "L40S", 89, 142, 99 * 1024, offers_everything},
    kRtx4090{Device::cuda(), "RTX 4090", 89, 128, 99 * 1024, offers_everything},
    kB200{Device::cuda(), "B200", 100, 148, 227 * 1024, offers_everything},
    kRtx5090{Device::cuda(), "RTX 5090", 120, 170, 99 * 1024, offers_everything};
const std::array kOtherGpus{&kA100, &kL40s, &kRtx4090, &kB200, &kRtx5090};

TEST(OtherGpus, StreamFewTokensAndGiveManyToTheFastestProductThatTheyHave) {
  using enum DType;
  for (const DeviceInfo* gpu : kOtherGpus) {
    SCOPED_TRACE(gpu->name);
    // Each of these reads the weights once, as they lie.
    EXPECT_THAT(kernel_for(problem_of(8, 14336, 4096), *gpu),
                testing::AnyOf("direct", "pipelined_16x32", "via_cublaslt"));
    EXPECT_EQ(kernel_for(problem_of(8, 14336, 4096, bf16, int8), *gpu), "pipelined_16x32");
    EXPECT_EQ(kernel_for(problem_of(2048, 4096, 14336), *gpu),
              gpu->has_fp8() ? "via_cublaslt" : "via_cublaslt_widened");
    EXPECT_EQ(kernel_for(problem_of(2048, 4096, 14336, int8, int8), *gpu), "via_cublaslt");
    EXPECT_EQ(kernel_for(problem_of(2048, 4096, 4096, fp32, fp32), *gpu), "via_cublaslt_fp32");
  }
  EXPECT_EQ(kernel_for(problem_of(2048, 4096, 4096, bf16, e4m3), kB200), "via_cublaslt_widened");
}

TEST(OtherGpus, KeepToOwnKernelsWhereCublasLtIsAbsentOrWouldBreakAPromise) {
  DeviceInfo without = kL40s;
  without.cublaslt_offers = DeviceInfo().cublaslt_offers;
  EXPECT_THAT(kernel_for(problem_of(2048, 4096, 14336), without), StartsWith("pipelined"));
  const std::function<void(Problem&)> changes[]{[](Problem& problem) { problem.backend = Backend::native; },
                                                [](Problem& problem) { problem.accumulate = Accumulate::exact; },
                                                [](Problem& problem) { problem.batch_invariant = true; },
                                                [](Problem& problem) { problem.max_blocks = 100; },
                                                [](Problem& problem) { problem.scale_a.col_stride = 1; }};
  for (const auto& change : changes) {
    Problem problem = problem_of(2048, 4096, 14336);
    change(problem);
    EXPECT_THAT(kernel_for(problem, kL40s), StartsWith("pipelined"));
  }
}

TEST(OtherGpus, GetNoPlanThatPassesTheirLimits) {
  for_random_problems(60, [](const Problem& problem, const DeviceInfo&) {
    for (const DeviceInfo* gpu : kOtherGpus)
      for (const Candidate& candidate : candidates(problem, *gpu)) {
        const std::string_view name = candidate.config.kernel;
        ASSERT_THAT(std::string(name), testing::MatchesRegex("(pipelined|via_cublaslt|direct|portable).*"));
        ASSERT_NO_THROW(legal_kernel(candidate.config, problem, *gpu)) << gpu->name << ": " << name;
        ASSERT_FALSE(name == "via_cublaslt" && is_fp8(problem.a.dtype) && !gpu->has_fp8());
        if (!name.starts_with("pipelined_")) continue;
        const int tokens = std::stoi(std::string(name.substr(name.find('_') + 1))),
                  rows = std::stoi(std::string(name.substr(name.find('x') + 1)));
        // A stage holds at least a step of both operands.
        const int step = 128 * (rows + std::min(tokens, problem.m) * size_of(problem.a.dtype));
        ASSERT_LE(candidate.config.stages * step, gpu->shared_bytes) << gpu->name << ": " << name;
      }
  });
}

TEST(Planner, HasAHopperKernelForEveryShapeAndNarrowType) {
  for_random_problems(300, [](const Problem& problem, const DeviceInfo& device) {
    ASSERT_NE(kernel_for(problem, device), "portable");
  });
}

TEST(Planner, KeepsEveryCandidateWithinTheLimitOnSms) {
  for_random_problems(40, [](Problem problem, const DeviceInfo& device) {
    for (const int limit : {1, 2, 3, 7, 100}) {
      problem.max_blocks = limit;
      ASSERT_NE(kernel_for(problem, device), "portable") << "at most " << limit;
      for (const Candidate& candidate : candidates(problem, device))
        ASSERT_LE(candidate.config.blocks, limit) << to_string(candidate.config);
    }
  });
}

TEST(Planner, GivesEveryBatchTheSameArithmeticWhenAsked) {
  for_random_problems(40, [](Problem problem, const DeviceInfo& device) {
    problem.batch_invariant = true;
    std::set<std::string> arithmetics;
    for (const int limit : {INT32_MAX, 1})
      for (const int tokens : {1, 8, 16, 17, 33, 64, 65, 129, 513, 70'000}) {
        problem.max_blocks = limit, problem.m = tokens;
        const std::vector<Candidate> found = candidates(problem, device);
        ASSERT_FALSE(found.empty()) << tokens << " tokens";
        for (const Candidate& candidate : found) {
          ASSERT_EQ(candidate.config.splits, 1) << to_string(candidate.config);
          const auto& kernel = *std::ranges::find(kernel_table(), candidate.config.kernel, &Kernel::name);
          arithmetics.insert(kernel->arithmetic());
        }
      }
    ASSERT_THAT(arithmetics, SizeIs(1));
  });
}

TEST(Schedule, DividesExactlyUpToItsLimit) {
  for (const unsigned divisor : {1U, 2U, 3U, 7U, 65537U, 1U << 30, unsigned{INT32_MAX}})
    for (const unsigned dividend : {0U, divisor - 1, divisor, unsigned{INT32_MAX} - 1, unsigned{INT32_MAX}}) {
      unsigned remainder = dividend;
      EXPECT_EQ(hopper::Divisor(divisor).divide(remainder), dividend / divisor);
      EXPECT_EQ(remainder, dividend % divisor);
    }
}

TEST(Schedule, DividesSmallNumbersExactlyUpToTheirLimit) {
  constexpr unsigned kLimit = hopper::SmallDivisor::kLimit;
  // The quotient never falls as the dividend grows, so it is enough to check both ends of each run of equal ones.
  for (unsigned divisor = 1; divisor <= kLimit; ++divisor)
    for (unsigned multiple = 0; multiple <= kLimit; multiple += divisor)
      for (const unsigned dividend : {multiple, std::min(multiple + divisor - 1, kLimit)}) {
        unsigned remainder = dividend;
        ASSERT_EQ(hopper::SmallDivisor(divisor).divide(remainder), dividend / divisor) << dividend << " / " << divisor;
        ASSERT_EQ(remainder, dividend % divisor);
      }
}

TEST(Schedule, SharesOutEveryStepOfASplitOnce) {
  for (const int splits : {1, 2, 3, 8})
    for (const int steps : {8, 9, 31}) {
      const hopper::Schedule schedule{1, 1, 1, 1, splits, steps / splits, steps % splits, 1, 1, 1, {1, 1, 1}};
      int next = 0;
      for (int rank = 0; rank < splits; ++rank) {
        const hopper::WorkItem item = schedule.item(0, rank, 1);
        EXPECT_EQ(std::tuple(item.steps.first, item.part, item.parts), std::tuple(next, rank, splits));
        EXPECT_TRUE(item.first && item.last);
        next += item.steps.count;
      }
      EXPECT_EQ(next, steps);
    }
}

TEST(Schedule, SplitsOnlyTheLastWave) {
  constexpr int kTiles = 14, kPairs = 3, kWholeEntries = 6, kSteps = 9;
  hopper::Schedule schedule{1, 1, kTiles - kWholeEntries, kPairs, 2, kSteps / 2, kSteps % 2, 1, 1, 1, {kTiles, 1, 1}};
  schedule.whole_entries = kWholeEntries;
  std::vector<int> steps_done(kTiles);
  for (int index = 0; index < schedule.entries; ++index)
    for (int rank = 0; rank < 2; ++rank) {
      const hopper::WorkItem item = schedule.item(index, rank, schedule.entries);
      EXPECT_EQ(std::exchange(steps_done.at(item.tile.row), item.steps.first + item.steps.count), item.steps.first);
      EXPECT_EQ(item.parts, item.tile.row < 2 * kWholeEntries ? 1 : 2);
      EXPECT_TRUE(item.parts == 1 || item.last);
    }
  EXPECT_THAT(steps_done, testing::Each(kSteps));
}

TEST(Schedule, VisitsEveryTileOnce) {
  for (const Share share : {Share::nothing, Share::weights, Share::tokens, Share::both})
    for (const int band : {1, 2, 5})
      for (const int entries : {1, 3}) {
        const int down = share == Share::weights || share == Share::both ? 2 : 1;
        const int across = share == Share::tokens || share == Share::both ? 2 : 1;
        const int cluster = down * across, items = entries * 5 * 7;
        const hopper::Schedule schedule{1, 1, items, 1, 1, 1, 0, down, across, down + across - 1, {5, 7, band}};
        std::set<std::tuple<int, int, int>> seen;
        for (int item = 0; item < items; ++item)
          for (int rank = 0; rank < cluster; ++rank) {
            const hopper::Tile tile = schedule.tile(item, rank);
            ASSERT_LT(tile.batch, entries);
            ASSERT_LT(tile.row, 5 * down);
            ASSERT_LT(tile.col, 7 * across);
            seen.emplace(tile.batch, tile.row, tile.col);
          }
        EXPECT_EQ(std::ssize(seen), items * cluster);
      }
}

}  // namespace
}  // namespace gemm8::detail

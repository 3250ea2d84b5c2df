// A launch takes a fixed time plus the slower of its busiest multiprocessor and the memory system. The constants, in
// microseconds where they are times, are fitted on an H100 to what `python -m gemm8._bench.sweep` measures, so as to
// rank each shape's candidates rightly.
#include "cuda/hopper/cost.h"

#include <algorithm>
#include <cmath>

#include "cuda/hopper/geometry.h"

namespace gemm8::detail::hopper {
namespace {

/// The larger of two times, and more where they are close: two limits never overlap perfectly.
double slower(double x, double y) { return std::sqrt(std::hypot(x * x, y * y)); }

/// What to expect of offsets that the host cannot see: sizes that scatter around their mean, more than by chance alone.
struct Groups {
  Groups(const Problem& problem, int tile_m) : entries(problem.batch.count), rows(problem.m), row_tiles(0) {
    if (!problem.grouped()) return;
    const double mean = rows / entries, spread = std::sqrt(2 * (mean + 0.01 * mean * mean));
    const double used = -std::expm1(-mean);
    double tiles = used;
    if (mean > 8 * tile_m)
      tiles = mean / tile_m + 0.5;
    else
      for (int full = 1; full <= 16; ++full) tiles += 0.5 * std::erfc((full * tile_m + 0.5 - mean) / spread);
    row_tiles = tiles * entries;
    rows = mean / used;
    entries *= used;
  }

  double entries, rows;  // the weights that are read, and the tokens that each meets
  double row_tiles;
};

struct Launch {
  Launch(const Variant& variant, const Problem& problem, const DeviceInfo& device, const Config& config)
      : variant(variant),
        problem(problem),
        config(config),
        items(variant, problem, config),
        multiprocessors(device.multiprocessors),
        steps(ceil_div(ceil_div(problem.k, variant.step_k()), config.splits)),
        groups(problem, variant.tile_m),
        all_tiles(
            (problem.grouped() ? std::max(1.0, groups.row_tiles) * items.along_n : static_cast<double>(items.count)) *
            items.cluster),
        tiles(std::ceil(all_tiles / config.blocks)),
        tokens(std::min<double>(groups.rows, variant.tile_m)),
        token_rows(std::min(problem.m, variant.tile_m) * (variant.widens() ? 2 : 1)) {}

  double memory() const {
    constexpr double kMemoryMBPerUs = 3.28, kL2MBPerUs = 14.6, kL2WeightCost = 1.07;
    constexpr double kSharedWeightsSave = 0.121, kSharedTokensSave = 0.116;
    constexpr double kRereadCost = 0.11;  // of weights that several clusters load
    const double m = groups.rows, n = problem.n, k = problem.k;
    const double bytes =
        groups.entries * (m * k * size_of(variant.a) + n * k * problem.projections() * size_of(variant.b) +
                          m * n * size_of(problem.out.dtype));
    const double rows_from_l2 =
        kL2WeightCost * config.tile_n * (config.share == Share::weights ? 1 - kSharedWeightsSave : 1) +
        token_rows * (config.share == Share::tokens ? 1 - kSharedTokensSave : 1);
    return slower(bytes / kMemoryMBPerUs * (groups.rows > variant.tile_m * items.down ? 1 + kRereadCost : 1),
                  all_tiles * steps * rows_from_l2 * kRowBytes / kL2MBPerUs) /
           1e6;
  }

  /// TMA's time for the rows of a step that straddle 32-byte sectors, which it loads several times as slowly.
  double straddling() const {
    constexpr double kStraddlingRow = 0.0025;
    const auto straddles = [](const Matrix& operand) {
      return std::max(operand.row_stride, operand.col_stride) * size_of(operand.dtype) % 32 != 0 &&
             operand.row_stride != 0;
    };
    return kStraddlingRow *
           ((straddles(problem.a) ? token_rows : 0) + (straddles(problem.weights[0].b) ? config.tile_n : 0));
  }

  double wide() const {
    constexpr double kWideStart = 1.73, kPairStart = 0.395, kDrainPerColumn = 0.00606;
    constexpr double kWideStep = 0.0286, kHalvesStep = 0.0308, kWideStepPerColumn = 0.00177,
                     kScalingPerColumn = 0.000501;
    constexpr double kWideTile = 1.15, kWideTilePerColumn = 0.000804;
    constexpr double kPowerSlowdown = 0.23;  // with every multiprocessor busy, the clock falls
    const double width = variant.tile_n, busy = std::min(1.0, all_tiles / tiles / multiprocessors);
    const int scaling = variant.sum == Sum::group_scaled ? 3 : variant.sum == Sum::block_scaled ? 1 : 0;
    const double step = (kWideStep + (variant.parts() > 1 && variant.sum != Sum::chained ? kHalvesStep : 0) +
                         (kWideStepPerColumn + kScalingPerColumn * scaling) * width) *
                        (1 + kPowerSlowdown * busy);
    return kWideStart + (items.cluster > 1 ? kPairStart : 0) + kDrainPerColumn * width +
           slower(tiles * (steps * slower(step, straddling()) + kWideTile + kWideTilePerColumn * width), memory());
  }

  double skinny() const {
    constexpr double kSkinnyStart = 2.68, kRampSteps = 0.000132;
    constexpr double kLoneStart = 1.23;  // a block that fills its multiprocessor cannot start beside the last kernel's
    constexpr double kStepLatency = 0.00858, kStepLatencyPerToken = 0.00208, kWideningLatency = 0.275;
    constexpr double kStepWork = 0.0603, kWideningWork = 0.147, kScalingPerToken = 0.00138, kLoadPerRow = 0.00136;
    constexpr double kSkinnyTile = 0.88, kSkinnyTilePerToken = 0.0123, kEpilogueNotHidden = 0.296;
    constexpr double kExchange = 0.037, kExchangePerToken = 0.00321;
    constexpr double kClusterWaste = 0.0155, kSecondWave = 0.28;  // a cluster must fit in one GPC
    constexpr double kDoublingUp = 0.224;  // blocks placed while the last kernel runs spread unevenly
    constexpr double kStaggerGain = 0.5;   // many small blocks end at different times, which keeps memory busy
    constexpr double kEarlyWeightsGain = 0.453;

    const int resident = variant.resident_blocks(), warpgroups = variant.tile_n / kWgmmaRows;
    const double fill =
        config.blocks / (multiprocessors * (1 - kClusterWaste * (items.cluster > 2 ? items.cluster + 4 : 0)));
    constexpr int kGpcMultiprocessors = 16;
    const bool overflows = resident == 1 && items.cluster > 2 &&
                           config.blocks > multiprocessors / kGpcMultiprocessors *
                                               round_up(kGpcMultiprocessors + 1 - items.cluster, items.cluster);
    double together = std::ceil(fill);  // on the busiest multiprocessor
    if (together < resident) together += kDoublingUp * std::pow(fill / together, 4);

    const double latency =
        kStepLatency + kStepLatencyPerToken * variant.tile_m + (variant.widens() ? kWideningLatency : 0);
    const double work = slower(warpgroups * (kStepWork + (variant.widens() ? kWideningWork : 0) +
                                             (variant.scales_steps() ? kScalingPerToken * variant.tile_m : 0)),
                               std::max(straddling(), kLoadPerRow * (config.tile_n + token_rows)));
    const double epilogue = kSkinnyTile + kSkinnyTilePerToken * tokens;
    const double busiest =
        tiles * slower(steps * latency + epilogue, together * (steps * work + kEpilogueNotHidden * epilogue));

    double time = kSkinnyStart + kRampSteps * latency +
                  slower(busiest, memory()) * (fill > resident || overflows ? 1 + kSecondWave : 1);
    if (resident == 1) time += kLoneStart;
    if (items.cluster > 1) time += kExchange + kExchangePerToken * tokens * warpgroups * together;
    if (config.blocks > 2 * multiprocessors && fill <= resident) time -= kStaggerGain;
    if (problem.constant_b) time -= kEarlyWeightsGain * std::clamp((resident - fill) / fill, 0.0, 1.0);
    return time;
  }

  /// Of the launch that quantises an fp32 output by groups, where the epilogue cannot.
  double second_pass() const {
    constexpr double kLaunch = 2.5, kBytesEach = 9, kBytesPerUs = 3e6;
    if (!problem.out_group_scales.present || holds_whole_groups(variant, problem, config)) return 0;
    return kLaunch + kBytesEach * groups.entries * groups.rows * problem.n / kBytesPerUs;
  }

  const Variant& variant;
  const Problem& problem;
  const Config& config;
  Items items;
  double multiprocessors;
  double steps;  // for each tile
  Groups groups;
  double all_tiles, tiles;  // in all, and for each block
  double tokens, token_rows;
};

}  // namespace

double estimate_microseconds(const Variant& variant, const Problem& problem, const DeviceInfo& device,
                             const Config& config) {
  const Launch launch(variant, problem, device, config);
  return (variant.skinny() ? launch.skinny() : launch.wide()) + launch.second_pass();
}

}  // namespace gemm8::detail::hopper

#include "cuda/hopper/cost.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "cuda/hopper/geometry.h"

namespace gemm8::detail::hopper {
namespace {

constexpr double kMemoryBytesPerUs = 3.05e6;
constexpr int kPrefetchBytes = 4 << 20;       // about what memory delivers between two kernels
constexpr int kBandTokens = 2048;             // whose operands stay in L2 while the weights pass
constexpr int kHalfSharedBytes = 110 * 1024;  // leaves room for the next kernel's block, and a small one between

double soft_max(double x, double y) {
  const double x3 = x * x * x, y3 = y * y * y;
  return std::cbrt(std::sqrt(x3 * x3 + y3 * y3));
}

double memory_us(const Problem& problem) {
  const double m = problem.m, n = problem.n, k = problem.k;
  return problem.batch.count *
         (m * k * size_of(problem.a.dtype) + n * k * problem.projections() * size_of(problem.weights[0].b.dtype) +
          m * n * size_of(problem.out.dtype)) /
         kMemoryBytesPerUs;
}

double estimate(const Variant& variant, const Problem& problem, const DeviceInfo& device, const Config& config) {
  const Items items(variant, problem, config);
  const int steps = ceil_div(ceil_div(problem.k, variant.step_k()), config.splits);
  const double tiles = ceil_div<std::int64_t>(items.count, device.multiprocessors / items.cluster);
  const double scaled = variant.sum == Sum::group_scaled ? 1.3 : variant.sum == Sum::block_scaled ? 1.06 : 1;
  if (!variant.skinny()) {
    const double step = std::max(0.06 + 0.0029 * variant.tile_n, 0.1 + 0.0028 * variant.tile_n) * scaled;
    return 1.5 + soft_max(tiles * (steps * step + 0.3 + 0.005 * variant.tile_n), memory_us(problem)) +
           (config.share == Share::nothing ? 0 : 0.1);
  }
  const int tokens = std::min(problem.m, variant.tile_m), groups = variant.tile_n / kWgmmaRows;
  const double load = (config.tile_n + tokens * (variant.widens() ? 2 : 1)) * kRowBytes / 75e3;
  const double math =
      variant.widens() ? 0.2 + 0.003 * variant.tile_m * groups : (0.07 + 0.0015 * variant.tile_m * groups) * scaled;
  return 1 + soft_max(tiles * (steps * std::max(load, math) + 0.1), memory_us(problem)) +
         0.012 * tokens / std::min(config.splits, 2) + (config.splits > 1 ? 0.3 + 0.03 * config.splits : 0);
}

struct Proposer {
  /// Completes a choice of tile, splits and sharing with its grid and pipeline.
  void offer(Config config, int blocks_per_multiprocessor) const {
    const Items items(variant, problem, config);
    const int room = blocks_per_multiprocessor * device.multiprocessors / items.cluster;
    if (config.splits > 1 && items.count > room) return;
    config.blocks = static_cast<int>(std::min<std::int64_t>(items.count, room)) * items.cluster;
    config.band = std::clamp(kBandTokens / variant.tile_m / (config.share == Share::weights ? 2 : 1), 1, items.along_m);
    const std::int64_t steps = ceil_div(ceil_div(problem.k, variant.step_k()), config.splits);
    const int fitting =
        stages_that_fit(variant, problem, config, variant.resident_blocks() > 1 ? kHalfSharedBytes : kSharedBytesLimit);
    config.stages = static_cast<int>(
        std::min<std::int64_t>(fitting, std::max<std::int64_t>(2, steps * ceil_div(items.count, room))));
    const int step_bytes = std::max(1, config.blocks / config.band) * config.tile_n * kRowBytes;
    config.prefetch_steps = std::min(kPrefetchBytes / step_bytes, variant.skinny() ? 32 : 4);
    if (is_legal(variant, problem, config)) found.push_back({config, estimate(variant, problem, device, config)});
  }

  void offer_wide() const {
    for (const Share share : {Share::nothing, Share::weights, Share::tokens}) {
      if (share == Share::weights && problem.m <= variant.tile_m) continue;
      if (share == Share::tokens && problem.n * std::int64_t{problem.projections()} <= variant.tile_n) continue;
      offer({.kernel = name, .tile_n = variant.tile_n, .share = share}, 1);
    }
  }

  void offer_skinny() const {
    const bool has_smaller_twin = variant.tile_m > 16 && !(size_of(variant.b) == 2 && variant.scales_steps());
    if (has_smaller_twin && variant.tile_m / 4 >= problem.m) return;
    if (variant.tile_m <= 32 && problem.m > 4 * variant.tile_m) return;
    const int unit = 8 * problem.projections(), steps = ceil_div(problem.k, variant.step_k());
    int last_tiles = 0;
    // Fewer rows than wgmma has let every multiprocessor take an equal share of the weight.
    for (int rows = variant.tile_n - kWgmmaRows + 16; rows <= variant.tile_n; rows += unit) {
      const int tiles = ceil_div(problem.n, rows / problem.projections());
      if (std::exchange(last_tiles, tiles) == tiles) continue;
      for (const int splits : {1, 2, 3, 4, 6, 8})
        if (splits == 1 || 2 * splits <= steps)
          offer({.kernel = name, .tile_n = rows, .splits = splits},
                splits > 1 ? std::min(variant.resident_blocks(), 2) : 1);
      if (variant.resident_blocks() > 1 &&
          Items(variant, problem, {.kernel = name, .tile_n = rows}).count > device.multiprocessors)
        offer({.kernel = name, .tile_n = rows}, 2);
    }
  }

  std::string_view name;
  const Variant& variant;
  const Problem& problem;
  const DeviceInfo& device;
  std::vector<Candidate>& found;
};

}  // namespace

void propose(std::string_view name, const Variant& variant, const Problem& problem, const DeviceInfo& device,
             std::vector<Candidate>& found) {
  const Proposer proposer{name, variant, problem, device, found};
  variant.skinny() ? proposer.offer_skinny() : proposer.offer_wide();
}

}  // namespace gemm8::detail::hopper

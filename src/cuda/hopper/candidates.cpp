#include "cuda/hopper/candidates.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "cuda/hopper/cost.h"
#include "cuda/hopper/geometry.h"

namespace gemm8::detail::hopper {
namespace {

constexpr int kPrefetchBytes = 8 << 20;  // about what memory delivers while one kernel ends and the next starts
// Enough loads in flight to cover memory's latency. More only make the first stage queue behind later ones, unless
// they can start while the previous kernel runs.
constexpr int kBytesInFlight = 9 << 20, kEarlyBytesInFlight = 14 << 20;
constexpr int kBandTokens = 2048;  // which stay in L2 while the weights pass
// Shared memory for one of two or three blocks on a multiprocessor, with room for a small kernel between two products.
constexpr int kHalfSharedBytes = 110 * 1024, kThirdSharedBytes = 74 * 1024;

struct Proposer {
  /// Completes a choice of tile, splits and sharing with its grid and pipeline.
  void offer(Config config, int blocks_per_multiprocessor) const {
    const Items items(variant, problem, config);
    const int room = std::min(blocks_per_multiprocessor * device.multiprocessors, problem.max_blocks) / items.cluster;
    // A cluster must fit in one GPC, which leaves up to a sixth of the multiprocessors out.
    if (!variant.skinny() && items.cluster > 2 && items.count * items.cluster > device.multiprocessors * 5 / 6) return;
    if (room == 0 || ((variant.skinny() ? items.cluster : config.splits) > 1 && items.count > room)) return;
    config.blocks = static_cast<int>(std::min<std::int64_t>(items.count, room)) * items.cluster;
    config.band =
        problem.segmented()
            ? 1
            : std::clamp(kBandTokens / variant.tile_m / (config.share == Share::weights ? 2 : 1), 1, items.along_m);

    const int steps = ceil_div(ceil_div(problem.k, variant.step_k()), config.splits);
    const int step_bytes = std::max(1, config.blocks / config.band) * config.tile_n * kRowBytes;  // of distinct weights
    int budget = kSharedBytesLimit, wanted = steps <= 8 ? 4 : kMaxStages;
    config.prefetch_steps = (problem.m > variant.tile_m ? 4 : 8) / (variant.columns() > 128 ? 2 : 1);
    if (variant.skinny()) {
      if (variant.resident_blocks() > 1)
        budget = config.blocks > 2 * device.multiprocessors ? kThirdSharedBytes : kHalfSharedBytes;
      wanted =
          std::max(variant.widens() ? 3 : 4, (problem.constant_b ? kEarlyBytesInFlight : kBytesInFlight) / step_bytes);
      config.prefetch_steps =
          variant.widens() || problem.constant_b ? 2 : std::clamp(kPrefetchBytes / step_bytes, 2, 4);
    }
    if (problem.segmented()) config.prefetch_steps = 0;  // which weights is not known until the kernel before has ended
    const auto all_steps = std::clamp<std::int64_t>(steps * ceil_div(items.count, room), 2, kMaxStages);
    config.stages = std::min({wanted, static_cast<int>(all_steps), stages_that_fit(variant, problem, config, budget)});
    if (is_legal(variant, problem, config))
      found.push_back({config, estimate_microseconds(variant, problem, device, config)});
  }

  void offer_wide() const {
    Config config{.kernel = name, .tile_n = variant.tile_n};
    offer(config, 1);
    for (const int splits : {2, 3, 4, 6})
      if (4 * splits * variant.step_k() <= problem.k && splits * variant.tile_n <= 512)
        offer({.kernel = name, .tile_n = variant.tile_n, .splits = splits}, 1);
    config.share = Share::weights;
    if (problem.m > variant.tile_m) offer(config, 1);
    if (problem.m <= variant.tile_m && variant.tile_n <= 32) return;  // too little work to hide a pair's start
    // Shared tokens cannot take the smaller box of a ragged last tile, which is slow without it.
    config.share = Share::tokens;
    if (problem.n > variant.tile_n / problem.projections() && (problem.m % variant.tile_m == 0 || problem.segmented()))
      offer(config, 1);
  }

  void offer_skinny() const {
    const bool has_smaller_twin =
        variant.tile_m > 16 && !variant.row_major && !(size_of(variant.b) == 2 && variant.scales_steps());
    const int usual_tokens = problem.segmented() ? problem.m / problem.batch.count : problem.m;
    if (has_smaller_twin && variant.tile_m / 4 >= problem.m) return;
    if (variant.tile_m <= 32 && usual_tokens > 4 * variant.tile_m) return;
    const int steps = ceil_div(problem.k, variant.step_k());
    std::int64_t last_tiles = 0;
    // Fewer rows than wgmma has let every multiprocessor take an equal share of the weight.
    for (int rows = variant.tile_n - kWgmmaRows + 16; rows <= variant.tile_n; rows += 8 * problem.projections()) {
      Config config{.kernel = name, .tile_n = rows};
      const std::int64_t tiles = Items(variant, problem, config).count;
      // Whether such clusters fit depends on the number of tokens.
      if (problem.out_group_scales.present && !problem.batch_invariant &&
          std::has_single_bit(static_cast<unsigned>(rows)))
        offer({.kernel = name, .tile_n = rows, .share = Share::scales}, variant.resident_blocks());
      if (std::exchange(last_tiles, tiles) == tiles) continue;
      for (int each = 1; each <= variant.resident_blocks() && tiles > (each - 1L) * device.multiprocessors; ++each)
        offer(config, each);
      for (const int splits : {2, 3, 4, 6, 8}) {
        config.splits = splits;
        if (2 * splits <= steps) offer(config, variant.resident_blocks());
      }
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

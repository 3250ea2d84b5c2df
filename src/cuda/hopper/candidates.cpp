#include "cuda/hopper/candidates.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "cuda/hopper/cost.h"
#include "cuda/hopper/geometry.h"

namespace gemm8::detail::hopper {
namespace {

constexpr int kPrefetchBytes = 8 << 20;  // about what memory delivers while one kernel ends and the next starts
// Promised weights can start while the previous kernel runs, and are then worth a deeper ring.
constexpr int kEarlyBytesInFlight = 14 << 20;
constexpr int kBandTokens = 2048;  // which stay in L2 while the weights pass
// Shared memory for one of two or three blocks on a multiprocessor, with room for a small kernel between two products.
constexpr int kHalfSharedBytes = 110 * 1024, kThirdSharedBytes = 74 * 1024;

struct Proposer {
  /// Completes a choice of tile, splits and sharing with its grid and pipeline.
  void offer(Config config, int blocks_per_multiprocessor) const {
    const Items items(variant, problem, config);
    const int fit = clusters_that_fit(device, items.cluster, blocks_per_multiprocessor);
    const int room = std::min(fit, problem.max_blocks / items.cluster);
    if (room == 0) return;
    config.blocks = static_cast<int>(std::min<std::int64_t>(items.count, room)) * items.cluster;
    const bool exchanges = (variant.skinny() ? items.cluster : config.splits) > 1;
    if (exchanges && items.count - whole_tiles(variant, items, config) > room) return;
    config.band = problem.segmented() ? 1 : std::clamp(kBandTokens / variant.tile_m / items.down, 1, items.along_m);

    const int steps = ceil_div(ceil_div(problem.usual_k(), variant.step_k()), config.splits);
    const int step_bytes = weight_bytes_in_step(variant, config);
    int budget = kSharedBytesLimit, wanted = kMaxStages;
    config.prefetch_steps = (problem.m > variant.tile_m ? 4 : 8) / (variant.columns() > 128 ? 2 : 1);
    if (variant.skinny()) {
      // Clusters that find no room beside the others would run in a second wave.
      const bool needs_three = config.blocks > items.cluster * clusters_that_fit(device, items.cluster, 2);
      if (variant.resident_blocks() > 1)
        budget = needs_three && variant.resident_blocks() > 2 ? kThirdSharedBytes : kHalfSharedBytes;
      wanted =
          std::max(variant.widens() ? 3 : 4, (problem.constant_b ? kEarlyBytesInFlight : kBytesInFlight) / step_bytes);
      config.prefetch_steps = variant.widens() ? 2 : std::clamp(kPrefetchBytes / step_bytes, 2, 4);
    }
    if (problem.bounded()) config.prefetch_steps = 0;  // which weights is not known until the kernel before has ended
    const auto all_steps = std::clamp<std::int64_t>(steps * ceil_div(items.count, room), 2, kMaxStages);
    config.stages = std::min({wanted, static_cast<int>(all_steps), stages_that_fit(variant, problem, config, budget)});
    if (!is_legal(variant, problem, config)) return;
    // Only `skinny` reads ahead, and leaves room for the next kernel to do so. A product timed alone does not show it.
    constexpr double kGapMicroseconds = 3;
    const double gap = decodes_in_a_chain(problem) && !variant.skinny() ? kGapMicroseconds : 0;
    found.push_back({config, estimate_microseconds(variant, problem, device, config) + gap});
  }

  void offer_tiled() const {
    const auto offer_sharing = [&](Share share) {
      offer({.kernel = name, .tile_n = variant.tile_n, .share = share}, 1);
    };
    offer_sharing(Share::nothing);
    for (const int splits : {2, 3, 4, 6})
      if (4 * splits * variant.step_k() <= problem.k && splits * variant.tile_n <= 512)
        offer({.kernel = name, .tile_n = variant.tile_n, .splits = splits}, 1);
    const bool has_rows = problem.m > variant.tile_m, has_columns = problem.n > variant.tile_n / problem.projections();
    if (has_rows) offer_sharing(Share::weights);
    // Shared tokens cannot take the smaller box of a ragged last tile, and TMA is slow to fill many rows with zeros.
    const int missing = has_rows && !problem.segmented() ? round_up(problem.m, variant.tile_m) - problem.m : 0;
    if (!has_columns || 4 * missing > variant.tile_m) return;
    offer_sharing(Share::tokens);
    if (variant.tile_m >= 64 && problem.m >= 64 && problem.n > 3 * variant.tile_n / problem.projections() &&
        !problem.segmented())
      offer_sharing(Share::tokens_by_four);
    if (has_rows && ceil_div(problem.m, variant.tile_m) % 2 == 0) offer_sharing(Share::both);
  }

  void offer_skinny() const {
    const bool has_smaller_twin =
        variant.tile_m > 16 && !variant.row_major && !(size_of(variant.b) == 2 && variant.scales_steps());
    if (has_smaller_twin && variant.tile_m / 4 >= problem.m) return;
    // Widening 4 bits bounds the smallest tiles, and takes as long for unused tokens and rows as for others.
    const bool bound_by_widening = variant.four_bits() && variant.tile_m <= 32;
    if (bound_by_widening && has_smaller_twin && variant.tile_m / 2 >= problem.m) return;
    if (variant.tile_m <= 32 && problem.usual_rows() > 4 * variant.tile_m) return;
    const int steps = ceil_div(problem.k, variant.step_k());
    std::int64_t last_tiles = 0;
    // Fewer rows than wgmma has let every multiprocessor take an equal share of the weight.
    const int granule = row_granule(variant) * problem.projections();
    for (int rows = round_up(variant.tile_n - kWgmmaRows + 16, granule); rows <= variant.tile_n; rows += granule) {
      Config config{.kernel = name, .tile_n = rows};
      const std::int64_t tiles = Items(variant, problem, config).count;
      // Whether such clusters fit depends on the number of tokens.
      if (problem.out_group_scales.present && !problem.batch_invariant &&
          std::has_single_bit(static_cast<unsigned>(rows)))
        offer({.kernel = name, .tile_n = rows, .share = Share::scales}, variant.resident_blocks());
      // A step takes as long with few rows as with many. A long walk over such steps falls behind memory as soon as the
      // next kernel's blocks share the multiprocessor.
      if (rows < kWgmmaRows / 2 && tiles > 3L * device.multiprocessors) continue;
      if (bound_by_widening && rows < variant.tile_n) continue;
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
  variant.skinny() ? proposer.offer_skinny() : proposer.offer_tiled();
}

}  // namespace gemm8::detail::hopper

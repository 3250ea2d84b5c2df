#include "cuda/hopper/geometry.h"

#include <algorithm>
#include <numeric>
#include <utility>

namespace gemm8::detail::hopper {
namespace {

constexpr int kBarrierPairBytes = 16;
constexpr int kFirstBarrierBytes =
    round_up(8 * (kExchangeBarriers + 1), 16);  // the exchange's, and a word that nothing reads

int steps_of(const Variant& variant, const Problem& problem) { return ceil_div(problem.usual_k(), variant.step_k()); }

bool may_share_scales(const Problem& problem, const Config& config) {
  const int columns = config.tile_n / problem.projections();
  return config.share == Share::scales && problem.out_group_scales.present && config.splits == 1 &&
         columns * kMaxSplits >= kGroup && kGroup % columns == 0;
}

Shortcut shortcut_for(const Variant& variant, const Problem& problem, const Output& output) {
  if (!output.aligned || problem.out_before_bias.present || problem.amax.present || problem.out_group_scales.present ||
      problem.activation.clamped)
    return Shortcut::none;
  const bool activated = problem.activation != Nonlinearity{} || problem.round_before_bias;
  const bool usual = problem.out.dtype == variant.usual_output() && !output.scaled;
  const bool reads_addend = variant.skinny() ? output.addend_alike : output.holds_addend;
  if (problem.addend.present) return usual && !activated && reads_addend ? Shortcut::residual : Shortcut::none;
  if (problem.gated()) return usual && problem.accumulate != Accumulate::exact ? Shortcut::gated : Shortcut::none;
  if (variant.skinny()) return usual && !activated ? Shortcut::plain : Shortcut::none;
  if (problem.out.dtype == DType::e4m3) return Shortcut::activated_to_e4m3;
  return !usual ? Shortcut::none : activated ? Shortcut::activated : Shortcut::plain;
}

}  // namespace

Items::Items(const Variant& variant, const Problem& problem, const Config& config)
    : down(config.share == Share::weights || config.share == Share::both ? 2 : 1),
      across(config.share == Share::tokens || config.share == Share::both ? 2
             : config.share == Share::tokens_by_four                      ? 4
             : config.share == Share::scales ? kGroup * problem.projections() / config.tile_n
                                             : 1),
      along_m(problem.segmented() ? cuda::longest_list(problem, variant.tile_m)
                                  : ceil_div(problem.m, variant.tile_m * down)),
      along_n(ceil_div(problem.n, config.tile_n / problem.projections() * across)),
      count(std::int64_t{along_m} * along_n * (problem.segmented() ? 1 : problem.batch.count)),
      cluster(down * across * config.splits) {}

std::int64_t whole_tiles(const Variant& variant, const Items& items, const Config& config) {
  return variant.wide() && config.splits == 2 && config.blocks > 0 ? items.count / config.blocks * config.blocks : 0;
}

bool holds_whole_groups(const Variant& variant, const Problem& problem, const Config& config) {
  return variant.skinny() ? config.share == Share::scales
                          : variant.wide() && variant.tile_n / problem.projections() % kGroup == 0;
}

Output describe_output(const Variant& variant, const Problem& problem, const Config& config) {
  // A kernel that cannot quantise by groups writes fp32 to the workspace, for a second launch.
  const bool deferred = problem.out_group_scales.present && !holds_whole_groups(variant, problem, config);
  const Matrix &out = deferred ? Matrix{.col_stride = 1, .dtype = DType::fp32} : problem.out, &addend = problem.addend;
  const int size = size_of(out.dtype), row_bytes = config.tile_n / problem.projections() * size;
  const auto has_aligned_rows = [&](const Matrix& matrix) {
    const auto aligned = [&](std::int64_t stride) { return stride * size % 16 == 0; };
    return matrix.col_stride == 1 && row_bytes % 16 == 0 && aligned(matrix.row_stride) &&
           std::ranges::all_of(matrix.batch_strides, aligned) && within_tma_limits(matrix, problem.batch);
  };
  Output output{};
  output.aligned = has_aligned_rows(out);
  output.scaled = problem.out_scale.present || problem.out_scale.value != 1;
  output.element_bytes = size;
  output.box_columns = kRowBytes / size;
  output.whole_boxes = row_bytes / kRowBytes;
  output.reuses_slots = row_bytes > kOutboxSlots * kRowBytes;
  output.addend_alike = addend.present && addend.dtype == out.dtype && has_aligned_rows(addend);
  output.holds_addend = !variant.skinny() && output.addend_alike &&
                        (problem.m == 1 || addend.row_stride >= problem.n) && !output.reuses_slots;
  output.shortcut = shortcut_for(variant, problem, output);
  return output;
}

Schedule make_schedule(const Variant& variant, const Problem& problem, const Config& config) {
  const Items items(variant, problem, config);
  const int steps = steps_of(variant, problem);
  const std::int64_t whole_entries = whole_tiles(variant, items, config) / 2;
  return {.tile_m = variant.tile_m,
          .tile_n = config.tile_n / problem.projections(),
          .entries = static_cast<int>(items.count - whole_entries),
          .clusters = config.blocks / items.cluster,
          .splits = config.splits,
          .steps_each = steps / config.splits,
          .longer_splits = steps % config.splits,
          .down = items.down,
          .across = items.across,
          .sharers = config.share == Share::scales ? 1 : items.down + items.across - 1,
          .order = {items.along_m, items.along_n, std::min(config.band, items.along_m)},
          .rows = problem.m,
          .entries_in_listed = items.along_n * (problem.cuts_k() ? items.along_m : 1),
          .whole_entries = static_cast<unsigned>(whole_entries),
          .by_splits = SmallDivisor(config.splits),
          .steps_in_group = problem.cuts_k() ? variant.steps_per_group() : 0};
}

GroupLayout make_group_layout(const Variant& variant, const Problem& problem) {
  const GroupScales& groups = problem.groups[0];
  const Codes codes = codes_of(problem);
  const int runs = runs_in_step(codes), size = size_of(groups.scales.dtype), count = runs * variant.tile_n;
  return {.codes = codes,
          .scales_are_fp16 = groups.scales.dtype == DType::fp16,
          .runs = runs,
          .run_k = variant.step_k() / runs,
          .shift = groups.shift,
          .scale_bytes = size,
          .zeros = groups.zeros.present ? count * size : 0,
          .bytes = count * (size + groups.zeros.present)};
}

SharedLayout make_shared_layout(const Variant& variant, const Problem& problem, const Config& config) {
  const Items items(variant, problem, config);
  const bool one_tile_each = items.count * items.cluster <= config.blocks;
  SharedLayout layout{};
  int end = 0;
  const auto take = [&](int bytes) { return std::exchange(end, end + round_up(bytes, 16)); };

  const int token_scales = 4 * variant.tile_m, weight_vector = 4 * config.tile_n;
  take(sizeof(TileHeader));
  if (!variant.scales_steps()) layout.token_scales = take(token_scales), layout.weight_scales = take(weight_vector);
  // `turned` always adds a bias, which may be -0. So do `wide`'s shortcuts, which the plain rows at a segment's end
  // take.
  const Output output = describe_output(variant, problem, config);
  const bool takes_shortcut = output.shortcut > Shortcut::plain || (output.plain() && problem.segmented());
  if (problem.biased() || variant.turned() || (variant.wide() && takes_shortcut)) layout.bias = take(weight_vector);
  if (variant.wide() && variant.tile_n % kGroup != 0) take(4 * kChunk);  // a last chunk reads past its vectors
  layout.header_bytes = std::exchange(end, 0);

  layout.stages = config.stages;
  layout.tokens_in_stage = config.tile_n * variant.weight_row_bytes();
  layout.stage_bytes = layout.tokens_in_stage + variant.tile_m * kRowBytes * variant.token_boxes();
  take(layout.stages * layout.stage_bytes);
  // wgmma reads all of its rows, also where a tile uses fewer.
  const int read_by_wgmma = end - layout.stage_bytes + variant.tile_n * variant.weight_row_bytes();

  if (variant.skinny()) {
    const int octets = ceil_div(std::min(problem.m, variant.tile_m), kOctet),
              octet_bytes = kOctet * exchange_pitch(variant) * 4;
    const int own = octets * octet_bytes,
              received = config.splits > 1 ? round_up(octets, config.splits) * octet_bytes : 0;
    // Idle stages can serve, but then a split must wait for the whole cluster before it sends.
    if (one_tile_each && own + received > layout.stage_bytes && variant.tile_m > 16)
      end = std::max(end, own + received);
    else
      layout.epilogue = take(own + received);
    layout.received = layout.epilogue + (received > 0 ? own : 0);
    if (config.share == Share::scales) layout.maxima = take(items.across * token_scales);
  } else if (variant.turned()) {
    layout.outbox_pitch = variant.tile_m * kRowBytes;
    const int bytes = output.whole_boxes * layout.outbox_pitch;
    layout.outboxes_in_stages = one_tile_each && bytes <= end && !output.holds_addend;
    layout.epilogue = layout.outboxes_in_stages ? 0 : take(bytes);
  } else {
    const int warps = variant.consumer_threads() / 32;
    const int received = ceil_div(warps, config.splits) * (config.splits - 1) * kWarpRows * 4 * variant.tile_n;
    if (one_tile_each) layout.received = take(received);
    // The epilogue writes whole chunks, and parks one in two more slots until its group's amax is known.
    const int columns = round_up(config.tile_n / problem.projections(), std::min(variant.tile_n, kChunk));
    const bool parks = problem.out_group_scales.present && holds_whole_groups(variant, problem, config);
    const int boxes = std::min(ceil_div(columns, output.box_columns), kOutboxSlots) + (parks ? 2 : 0);
    layout.outboxes_in_stages = one_tile_each && layout.stages >= boxes && !output.holds_addend;
    layout.outbox_pitch = layout.outboxes_in_stages ? layout.stage_bytes : variant.tile_m * kRowBytes;
    layout.epilogue = layout.outboxes_in_stages ? layout.tokens_in_stage : take(boxes * layout.outbox_pitch);
  }
  if (variant.stages_scales()) {
    layout.step_scales_bytes = variant.four_bits() ? make_group_layout(variant, problem).bytes
                                                   : round_up(4 * (variant.row_scales() + variant.column_scales()), 8);
    layout.step_scales = take(layout.stages * layout.step_scales_bytes);
  }
  // A second header lets a short tile's reads overlap the tile before, where there is room.
  const auto barrier_bytes = [&](int headers) {
    return kFirstBarrierBytes + (layout.stages + headers) * kBarrierPairBytes;
  };
  layout.header_slots = one_tile_each || end + 2 * layout.header_bytes + barrier_bytes(2) > kSharedBytesLimit ? 1 : 2;
  layout.headers = take(layout.header_slots * layout.header_bytes);
  layout.barriers = take(barrier_bytes(layout.header_slots)) + kFirstBarrierBytes;
  layout.bytes = std::max(end, read_by_wgmma);
  return layout;
}

int stages_that_fit(const Variant& variant, const Problem& problem, Config config, int budget) {
  const int least_stage_bytes =
      config.tile_n * variant.weight_row_bytes() + variant.tile_m * variant.token_boxes() * kRowBytes;
  config.stages = std::min(kMaxStages, budget / least_stage_bytes);
  while (config.stages > 0 && make_shared_layout(variant, problem, config).bytes > budget) --config.stages;
  return config.stages;
}

bool is_legal(const Variant& variant, const Problem& problem, const Config& config) {
  const auto within = [](std::int64_t value, std::int64_t low, std::int64_t high) {
    return low <= value && value <= high;
  };
  const bool tile_fits = variant.skinny()
                             ? within(config.tile_n, variant.tile_n - kWgmmaRows + 1, variant.tile_n) &&
                                   (config.share == Share::nothing || may_share_scales(problem, config)) &&
                                   config.tile_n % (row_granule(variant) * problem.projections()) == 0
                             : config.tile_n == variant.tile_n && config.share != Share::scales &&
                                   (config.splits == 1 || (variant.wide() && config.share == Share::nothing));
  if (!tile_fits || !within(config.splits, 1, std::min(kMaxSplits, steps_of(variant, problem)))) return false;
  const Items items(variant, problem, config);
  if (variant.row_major && config.tile_n % (items.down > 1 ? 2 * kStrip : kStrip) != 0) return false;
  // A list of row tiles is walked in its order, and its neighbours may be in different segments.
  if (problem.segmented() && (config.band != 1 || items.down > 1)) return false;
  if (problem.cuts_k() && config.splits > 1) return false;
  // Only TMA can multicast, and it cannot gather.
  if (problem.gathered.present && !variant.skinny() && items.across > 1) return false;
  const int clusters = config.blocks / items.cluster;
  const std::int64_t whole = whole_tiles(variant, items, config), split = items.count - whole;
  // A block can exchange sums only once, so a cluster has at most one split tile.
  const bool exchanges = (variant.skinny() ? items.cluster : config.splits) > 1;
  if (whole > 0 && (split == 0 || problem.segmented())) return false;
  return items.count <= INT32_MAX && config.blocks <= problem.max_blocks && config.blocks % items.cluster == 0 &&
         within(clusters, exchanges ? split : 1, std::min<std::int64_t>(items.count, kMaxClusters)) &&
         config.band >= 1 && within(config.prefetch_steps, 0, 1024) && config.algorithm == 0 &&
         within(config.stages, 2, kMaxStages) &&
         make_shared_layout(variant, problem, config).bytes <= kSharedBytesLimit;
}

int clusters_that_fit(const DeviceInfo& device, int size, int resident) {
  constexpr int kGpc = 16;
  if (size <= 2) return resident * device.multiprocessors / size;
  const int gpcs = std::max(device.multiprocessors / kGpc, 1);
  return (gpcs - 1) * (resident * kGpc / size) + resident * kGpc / 2 / size;
}

bool within_tma_limits(const Matrix& matrix, const Batch& batch) {
  constexpr std::int64_t kStrideLimit = std::int64_t{1} << 40;  // bytes
  const BatchAxis entries(matrix, batch);
  return entries.last < INT32_MAX &&
         std::max({entries.stride, matrix.row_stride, matrix.col_stride}) * size_of(matrix.dtype) < kStrideLimit;
}

BatchAxis::BatchAxis(const Matrix& matrix, const Batch& batch) {
  for (int axis = 0; axis < batch.rank; ++axis) stride = std::gcd(stride, matrix.batch_strides[axis]);
  if (stride != 0) last = batch.offset(batch.count - 1, matrix.batch_strides) / stride;
}

}  // namespace gemm8::detail::hopper
